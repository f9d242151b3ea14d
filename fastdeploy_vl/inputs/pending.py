"""Images that wait as their files, and the bounds on the pixels of all of them together."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from PIL import Image

from fastdeploy_vl.core import host
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.inputs.images import MAX_IMAGE_PIXELS, ImageFile
from fastdeploy_vl.inputs.processor import ImagePlan

DECODING_PIXELS = MAX_IMAGE_PIXELS + (32 << 20)  # at once: ordinary images pass beside the largest
READY_PIXELS = 32 << 20  # resized ahead of their turn
_LEAST_PIXELS = 1 << 18  # that an image counts for, which also bounds their number

Result = TypeVar("Result")


class PendingImage:
    def __init__(self, file: ImageFile, plan: ImagePlan) -> None:
        self._file, self._plan, self._checked = file, plan, False
        self.pixels = max(plan.pixels, _LEAST_PIXELS)

    def check(self, cancelled: Callable[[], bool] = bool, *, keep: bool = True, passed: bool = False) -> None:
        """Decodes it, so that a damaged file is refused at once, unless an equal one has `passed`.

        The result is kept only if there is room.
        """
        shared = _shared(os.getpid())
        with shared.changed:
            room = self.pixels + sum(image.pixels for image in shared.ready) <= READY_PIXELS
            if room := room and keep and self not in shared.ready:
                shared.ready[self] = None
            elif passed or self._checked:
                self._checked = True
                return
        self._checked = True
        inputs = shared.decode(self._file, self._plan.inputs if room else lambda _image: None, cancelled)
        with shared.changed:
            if self in shared.ready:
                shared.ready[self] = inputs

    def take_inputs(self) -> dict[str, Array]:
        shared = _shared(os.getpid())
        with shared.changed:
            inputs = shared.ready.pop(self, None)
        return inputs or shared.decode(self._file, self._plan.inputs) or {}


class _Shared:
    """The C allocator keeps a thread's freed memory for that thread, so only one for each core decodes."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.ready = weakref.WeakKeyDictionary[PendingImage, dict[str, Array] | None]()
        self._threads, self._decoding = ThreadPoolExecutor(host.usable_cores(), "images"), 0

    def decode(
        self, file: ImageFile, use: Callable[[Image.Image], Result], cancelled: Callable[[], bool] = bool
    ) -> Result | None:
        """None if it is cancelled before its turn."""

        def work() -> Result | None:
            return None if cancelled() else use(file.decode())

        pixels = file.size[0] * file.size[1]
        with self.changed:
            self.changed.wait_for(lambda: self._decoding + pixels <= DECODING_PIXELS)
            self._decoding += pixels
        try:
            try:
                result = self._threads.submit(work).result
            except RuntimeError:  # the main thread has ended, or the system allows no more threads
                return work()
            return result()
        finally:
            with self.changed:
                self._decoding -= pixels
                self.changed.notify_all()


@functools.cache
def _shared(_process: int) -> _Shared:
    """One for each process, as threads do not survive a fork."""
    return _Shared()
