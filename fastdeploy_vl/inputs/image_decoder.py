"""Decodes images within one budget of pixels, which all threads of a process share."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from PIL import Image

from fastdeploy_vl.core import host
from fastdeploy_vl.core.runtime import release_free_memory
from fastdeploy_vl.inputs.images import MAX_IMAGE_PIXELS, ImageFile

# The pixels that may be decoded at once. The margin lets ordinary images pass beside the largest.
DECODING_PIXELS = MAX_IMAGE_PIXELS + (32 << 20)
# The heap is trimmed after this many decoded pixels. They leave about 130 MB free in it, and take far
# longer to decode than a trim takes.
_PIXELS_BETWEEN_TRIMS = 16 << 20

Result = TypeVar("Result")


def never() -> bool:
    """Stands for `cancelled` in work that cannot be cancelled."""
    return False


class ImageDecoder:
    """Decodes images on one thread for each core, and makes callers wait while the budget is spent.

    The C allocator keeps a thread's freed memory for that thread. So the threads are few, and the heap
    is trimmed regularly; otherwise each thread would keep the memory of the largest image it ever had.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(host.usable_cores(), "images")
        self._changed = threading.Condition()
        self._pixels_in_use = 0
        self._pixels_since_trim = 0

    def decode(
        self, file: ImageFile, use: Callable[[Image.Image], Result], cancelled: Callable[[], bool] = never
    ) -> Result | None:
        """Returns what `use` makes of the decoded image, or None if it is cancelled before its turn."""
        width, height = file.size
        pixels = width * height

        def work() -> Result | None:
            if cancelled():
                return None
            try:
                return use(file.decode())
            except Exception as error:
                _clear_locals(error)
                raise
            finally:
                self._trim_if_due(pixels)

        with self._reserved(pixels):
            try:
                future = self._threads.submit(work)
            except RuntimeError:  # The main thread has ended, or the system allows no more threads.
                return work()
            return future.result()

    @contextlib.contextmanager
    def _reserved(self, pixels: int) -> Iterator[None]:
        """Waits until the budget has room for this many pixels, and holds them during the block."""
        with self._changed:
            self._changed.wait_for(lambda: self._pixels_in_use + pixels <= DECODING_PIXELS)
            self._pixels_in_use += pixels
        try:
            yield
        finally:
            with self._changed:
                self._pixels_in_use -= pixels
                self._changed.notify_all()

    def _trim_if_due(self, decoded_pixels: int) -> None:
        with self._changed:
            self._pixels_since_trim += decoded_pixels
            if self._pixels_since_trim < _PIXELS_BETWEEN_TRIMS:
                return
            self._pixels_since_trim = 0
        release_free_memory()


def _clear_locals(error: BaseException | None) -> None:
    """Frees the images in an error's tracebacks, which would otherwise outlive their share of the budget."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
