"""The threads that resize images.

The C allocator keeps a thread's freed memory for that thread. If every caller resized its own images,
each would go on holding the largest that it ever had.
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastdeploy_vl.core import host

Result = TypeVar("Result")


def on_image_thread(work: Callable[[], Result]) -> Result:
    """Waits for `work`, which may wait only in `share_out`: there is only a thread per core."""
    try:
        future = _pool(os.getpid()).submit(work)
    except RuntimeError:  # the main thread has ended, or the system allows no more threads
        return work()
    return future.result()


def share_out(jobs: Iterable[Callable[[], None]]) -> None:
    """Runs the jobs here and on idle image threads. It never waits for a job that has not begun."""
    left = deque(jobs)

    def work() -> None:
        while True:
            try:
                job = left.popleft()
            except IndexError:
                return
            job()

    helpers = []
    with contextlib.suppress(RuntimeError):  # as above
        for _ in range(min(len(left), host.usable_cores()) - 1):
            helpers.append(_pool(os.getpid()).submit(work))
    try:
        work()
    finally:
        left.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(host.usable_cores(), thread_name_prefix="images")
