"""The threads that resize images.

The C allocator keeps a thread's freed memory for that thread. If every caller resized its own images,
each would go on holding the largest that it ever had.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastdeploy_vl import host

Result = TypeVar("Result")


def on_image_thread(work: Callable[[], Result]) -> Result:
    """Waits for `work`, which must wait for nothing itself: there is only a thread per core."""
    try:
        future = _pool(os.getpid()).submit(work)
    except RuntimeError:  # the main thread has ended, or the system allows no more threads
        return work()
    return future.result()


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(host.usable_cores(), thread_name_prefix="images")
