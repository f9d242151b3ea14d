"""Images are encoded on a thread of their own, whose kernels stand still while the decoder takes a step."""

import contextlib
import ctypes
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.engine.request import Request, failing
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.layers.dense import Norm
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.features import ImageFeatures
from fastdeploy_vl.ops import native

_PROCEED, _PAUSE, _ABANDON = range(3)  # FdvlSignal
_ROWS_AT_ONCE = 5000  # a request's images share a pass up to about a page's, which bounds the pixels held


class EncoderStage:
    """Works for one request at a time. Its methods belong to the engine's thread."""

    def __init__(self, model: EmbeddedModel, threads: int, wake: Callable[[], None]) -> None:
        self.features = ImageFeatures(model.image_encoder, model.placement)
        self.request: Request[Any] | None = None
        self._signal = signal = ctypes.c_int32(_PROCEED)
        self._work: queue.SimpleQueue[tuple[Request[Any], list[PromptImage]] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[dict[bytes, paddle.Tensor]] = queue.SimpleQueue()

        def stop_if_abandoned(*_arguments: object) -> None:
            if signal.value == _ABANDON:
                raise FastDeployVLError("the request was cancelled")

        for layer in model.image_encoder.sublayers():
            if isinstance(layer, Norm):
                layer.register_forward_pre_hook(stop_if_abandoned)
        arguments = model.placement.device, threads, wake
        self._thread = threading.Thread(None, self._serve, "engine-encoder", arguments, daemon=True)
        self._thread.start()

    def has_features(self, request: Request[Any], images: Sequence[PromptImage]) -> bool:
        """Whether the request now holds those of all these images. If not, a free encoder starts on them."""
        if request is self.request:
            return False
        missing = self.features.provide_known(request.features, images)
        if missing and self.request is None:
            rows = 0
            group = [image for image in missing if (rows := rows + len(image.rows)) <= _ROWS_AT_ONCE]
            self.request = request
            self._work.put((request, group or missing[:1]))
        return not missing

    def collect(self) -> None:
        """Hands finished features to their request, or gives up on a request that is over."""
        if self.request and not self._results.empty():
            encoded = self._results.get()
            if self._signal.value != _ABANDON:
                self.features.keep(self.request.features, encoded)
            self.request, self._signal.value = None, _PROCEED
        elif self.request and self.request.finished:
            self._signal.value = _ABANDON

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = self._signal.value
        self._signal.value = max(before, _PAUSE)
        try:
            yield
        finally:
            self._signal.value = before

    def close(self) -> None:
        self._signal.value = _ABANDON
        self._work.put(None)
        self._thread.join()

    def _serve(self, device: str, threads: int, wake: Callable[[], None]) -> None:
        paddle.set_device(device)
        native.set_threads(threads)
        if kernels := native.library():
            kernels.functions.fdvl_cpu_obey(ctypes.byref(self._signal))
        while work := self._work.get():
            self._results.put(self._encode(*work))
            del work  # it holds pixels
            wake()

    def _encode(self, request: Request[Any], images: list[PromptImage]) -> dict[bytes, paddle.Tensor]:
        encoded, start = {}, time.perf_counter()
        with failing([request], BaseException), paddle.no_grad():
            encoded = self.features.encode(images)
        request.encoding_seconds += time.perf_counter() - start
        return encoded
