"""Keeps images waiting as their files, and bounds the pixels that are resized ahead of their turn."""

import os
import threading
import weakref
from collections.abc import Callable

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.inputs.image_decoder import ImageDecoder, never
from fastdeploy_vl.inputs.images import ImageFile
from fastdeploy_vl.inputs.processor import ImagePlan

READY_PIXELS = 32 << 20  # This many resized pixels may wait for the encoder; that is about 100 MB.
_MIN_PIXELS = 1 << 18  # An image counts for at least this many, which also bounds the number of images.


class PendingImage:
    """An image that is held as its file until the encoder needs its pixels."""

    def __init__(self, file: ImageFile, plan: ImagePlan) -> None:
        self._file = file
        self._plan = plan
        self._checked = False
        self.pixels = max(plan.pixels, _MIN_PIXELS)

    def check(
        self, cancelled: Callable[[], bool] = never, *, keep: bool = True, passed: bool = False
    ) -> None:
        """Decodes the image, so that a damaged file is refused at once, unless an equal one has `passed`.

        With `keep`, the encoder's inputs are made too and kept, if there is room for them.
        """
        shared = _shared()
        known_good = passed or self._checked
        self._checked = True
        if keep and shared.reserve(self):
            inputs = shared.decoder.decode(self._file, self._plan.inputs, cancelled)
            shared.store(self, inputs)
        elif not known_good:
            shared.decoder.decode(self._file, lambda _image: None, cancelled)

    def take_inputs(self) -> dict[str, Array]:
        """Returns the encoder's inputs, and makes them now if none were kept."""
        shared = _shared()
        inputs = shared.take(self)
        if not inputs:
            inputs = shared.decoder.decode(self._file, self._plan.inputs)
        return inputs or {}


class _Shared:
    """Holds what a process's pending images share: the decoder, and the room for inputs that are ready."""

    def __init__(self) -> None:
        self.decoder = ImageDecoder()
        self._lock = threading.Lock()
        self._ready = weakref.WeakKeyDictionary[PendingImage, dict[str, Array] | None]()

    def reserve(self, image: PendingImage) -> bool:
        """Reserves room for the image's inputs. Returns False if there is none, or it has some already."""
        with self._lock:
            reserved_pixels = sum(other.pixels for other in self._ready)
            if image in self._ready or reserved_pixels + image.pixels > READY_PIXELS:
                return False
            self._ready[image] = None
            return True

    def store(self, image: PendingImage, inputs: dict[str, Array] | None) -> None:
        """Keeps the inputs, unless the image has given up its room in the meantime."""
        with self._lock:
            if image in self._ready:
                self._ready[image] = inputs

    def take(self, image: PendingImage) -> dict[str, Array] | None:
        """Returns the inputs that were kept, if any, and frees their room."""
        with self._lock:
            return self._ready.pop(image, None)


_shared_by_process: dict[int, _Shared] = {}  # Threads do not survive a fork, so a child needs its own.


def _shared() -> _Shared:
    """Returns this process's one `_Shared`, even to threads that are the first to ask at the same time."""
    process = os.getpid()
    if process not in _shared_by_process:
        # `setdefault` is atomic. `functools.cache` would give each of those threads a budget of its own.
        _shared_by_process.setdefault(process, _Shared())
    return _shared_by_process[process]
