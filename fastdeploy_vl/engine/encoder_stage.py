"""Images are encoded on a thread of their own, which stands still during a decoder's step.

The CPU's kernels pause in their middle. A GPU's cannot, so the thread also pauses before each norm of the
tower, and never queues work beyond the next one. While it stands still it leaves the current GPU to others,
since a step's later pipeline stages need theirs.
"""

import contextlib
import ctypes
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import paddle

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.runtime import release_free_memory
from fastdeploy_vl.engine.request import Request, failing
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.layers.dense import Norm
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.features import ImageFeatures
from fastdeploy_vl.ops import native

_PROCEED, _PAUSE, _ABANDON = range(3)  # FdvlSignal
_ROWS_AT_ONCE = 5000  # images share a pass up to about a page's, which bounds the pixels held

Work: TypeAlias = dict[Request[Any], list[PromptImage]]


class EncoderStage:
    """A pass serves one request on the CPU, and several on a GPU. The methods are the engine thread's."""

    def __init__(self, model: EmbeddedModel, threads: int, wake: Callable[[], None]) -> None:
        self.features = ImageFeatures(model.image_encoder, model.placement)
        self.requests: Work = {}  # that the pass is for
        on_gpu = model.placement.on_gpu
        self._started, self._shares_passes = False, on_gpu
        # Beside a GPU, a CPU kernel must not pause in its middle, where the thread keeps that GPU current.
        self._pauses_in_kernels = not on_gpu
        self._device = model.placement.device
        self._has_other_gpus = on_gpu and len(model.stages) > 1
        self._signal = signal = ctypes.c_int32(_PROCEED)
        self._between_steps = between_steps = threading.Event()
        between_steps.set()
        self._work: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[dict[bytes, paddle.Tensor]] = queue.SimpleQueue()

        def give_way(_norm: Norm, inputs: Sequence[paddle.Tensor]) -> None:
            if on_gpu:
                # The decoder shares the GPU's stream, so its next step waits for all that is queued.
                devices.wait_for(inputs[0])
            if not between_steps.is_set():
                with devices.released():
                    between_steps.wait()
            if signal.value == _ABANDON:
                raise FastDeployVLError("the request was cancelled")

        for layer in model.image_encoder.sublayers():
            if isinstance(layer, Norm):
                layer.register_forward_pre_hook(give_way)
        self._thread = threading.Thread(None, self._serve, "engine-encoder", (threads, wake), daemon=True)
        self._thread.start()

    def has_features(self, request: Request[Any], images: Sequence[PromptImage]) -> bool:
        """Whether the request now holds those of all these images. If not, it may join the next pass."""
        if request in self.requests:
            return False
        missing = self.features.provide_known(request.features, images)
        if missing and not self._started and (self._shares_passes or not self.requests):
            rows = sum(len(image.rows) for group in self.requests.values() for image in group)
            group = [image for image in missing if (rows := rows + len(image.rows)) <= _ROWS_AT_ONCE]
            if group or not self.requests:
                self.requests[request] = group or missing[:1]
        return not missing

    def wait_for_features(self, request: Request[Any]) -> None:
        """Makes the request's features safe to read back on the engine's thread.

        Paddle's read waits only for the GPU that the thread used last. After a step that is the last stage's.
        """
        if self._has_other_gpus:
            with devices.using(self._device):
                for features in request.features.values():
                    devices.wait_for(features)

    def start(self) -> None:
        """Begins the pass that requests have joined."""
        if self.requests and not self._started:
            self._started = True
            self._work.put(self.requests)

    def collect(self) -> None:
        """Hands finished features to their requests, or gives up on a pass that nobody waits for."""
        if self._started and not self._results.empty():
            encoded = self._results.get()
            if self._signal.value != _ABANDON:
                self.features.keep({}, encoded)
                for request, images in self.requests.items():
                    request.features.update({i.key: encoded[i.key] for i in images if i.key in encoded})
            self.requests, self._started, self._signal.value = {}, False, _PROCEED
        elif self._started and all(request.finished for request in self.requests):
            self._signal.value = _ABANDON

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = self._signal.value
        self._signal.value = max(before, _PAUSE)
        self._between_steps.clear()
        try:
            yield
        finally:
            self._signal.value = before
            self._between_steps.set()

    def close(self) -> None:
        self._signal.value = _ABANDON
        self._work.put(None)
        self._thread.join()

    def _serve(self, threads: int, wake: Callable[[], None]) -> None:
        native.set_threads(threads)
        if self._pauses_in_kernels and (kernels := native.library()):
            kernels.functions.fdvl_cpu_obey(ctypes.byref(self._signal))
        while work := self._work.get():
            self._trim_heap()  # Earlier prompts have left room that the tower's thread cannot use.
            encoded = self._encode(work)
            del work  # It holds pixels.
            self._trim_heap()
            self._results.put(encoded)
            del encoded
            wake()

    def _trim_heap(self) -> None:
        """Lowers the peak of memory. Its milliseconds count for nothing beside a tower on the CPU."""
        if self._device == "cpu":
            release_free_memory()

    def _encode(self, work: Work) -> dict[bytes, paddle.Tensor]:
        start, decoded, encoded = (
            time.perf_counter(),
            dict[bytes, PromptImage](),
            dict[bytes, paddle.Tensor](),
        )
        for request, images in work.items():
            with failing([request], BaseException):
                for image in images:
                    if not request.finished and image.key not in decoded:
                        decoded[image.key] = image.decoded()

        def encode_for(requests: Iterable[Request[Any]]) -> None:
            wanted = {
                image.key: None for request in requests if not request.finished for image in work[request]
            }
            with paddle.no_grad():
                encoded.update(self.features.encode([decoded[key] for key in wanted if key not in encoded]))

        if len(work) > 1:
            with contextlib.suppress(Exception):  # then each is tried alone, so that one cannot fail another
                encode_for(work)
        for request in work:
            with failing([request], BaseException):
                encode_for([request])
            request.encoding_seconds += time.perf_counter() - start
        return encoded
