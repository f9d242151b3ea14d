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
from fastdeploy_vl.engine.request import Request, fail_on_error
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.layers.dense import Norm
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.features import ImageFeatures
from fastdeploy_vl.ops import native

_PROCEED, _PAUSE, _ABANDON = range(3)  # These are the values of the kernels' `FdvlSignal`.
# Images share a pass up to this many rows of features. That is about a page's, and bounds the pixels held.
_MAX_ROWS_PER_PASS = 5000

Work: TypeAlias = dict[Request[Any], list[PromptImage]]


class EncoderStage:
    """Runs the image encoder in passes. A pass serves one request on the CPU, and several on a GPU.

    The public methods belong to the engine's thread.
    """

    def __init__(self, model: EmbeddedModel, threads: int, wake: Callable[[], None]) -> None:
        """The encoder's thread calls `wake` whenever a pass has ended."""
        self.features = ImageFeatures(model.image_encoder, model.placement)
        self.requests: Work = {}  # These have joined the current pass.
        self._started = False

        on_gpu = model.placement.on_gpu
        self._shares_passes = on_gpu
        # Beside a GPU, a CPU kernel must not pause in its middle, where the thread keeps that GPU current.
        self._pauses_in_kernels = not on_gpu
        self._device = model.placement.device
        self._has_other_gpus = on_gpu and len(model.stages) > 1

        self._signal = ctypes.c_int32(_PROCEED)
        self._between_steps = threading.Event()
        self._between_steps.set()
        _pause_before_norms(model, self._signal, self._between_steps)

        self._work: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[dict[bytes, paddle.Tensor]] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._serve, name="engine-encoder", args=(threads, wake), daemon=True
        )
        self._thread.start()

    def has_features(self, request: Request[Any], images: Sequence[PromptImage]) -> bool:
        """Tells whether the request now holds these images' features. If not, it may join the next pass."""
        if request in self.requests:
            return False
        missing = self.features.take_cached(request.features, images)
        if not missing:
            return True
        pass_is_open = not self._started and (self._shares_passes or not self.requests)
        if pass_is_open:
            self._join_pass(request, missing)
        return False

    def _join_pass(self, request: Request[Any], images: Sequence[PromptImage]) -> None:
        """Adds as many of the images as fit to the next pass. An empty pass takes one of any size."""
        rows = sum(len(image.rows) for joined in self.requests.values() for image in joined)
        fitting = []
        for image in images:
            rows += len(image.rows)
            if rows > _MAX_ROWS_PER_PASS:
                break
            fitting.append(image)
        if fitting:
            self.requests[request] = fitting
        elif not self.requests:
            self.requests[request] = [images[0]]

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
        """Hands finished features to their requests, or abandons a pass that nobody waits for."""
        if not self._started:
            return
        if self._results.empty():
            if all(request.finished for request in self.requests):
                self._signal.value = _ABANDON
            return

        encoded = self._results.get()
        if self._signal.value != _ABANDON:
            self._hand_out(encoded)
        self.requests = {}
        self._started = False
        self._signal.value = _PROCEED

    def _hand_out(self, encoded: dict[bytes, paddle.Tensor]) -> None:
        """Puts a pass's features into the cache, and gives each request its own."""
        self.features.keep({}, encoded)
        for request, images in self.requests.items():
            for image in images:
                if image.key in encoded:
                    request.features[image.key] = encoded[image.key]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Makes the encoder's thread stand still. A pass that is abandoned stays so."""
        before = self._signal.value
        self._signal.value = max(before, _PAUSE)
        self._between_steps.clear()
        try:
            yield
        finally:
            self._signal.value = before
            self._between_steps.set()

    def close(self) -> None:
        """Abandons the current pass, and waits for the thread to end."""
        self._signal.value = _ABANDON
        self._work.put(None)
        self._thread.join()

    def _serve(self, threads: int, wake: Callable[[], None]) -> None:
        """Runs passes on the encoder's thread, until `close` is called."""
        native.set_threads(threads)
        if self._pauses_in_kernels:
            kernels = native.library()
            if kernels:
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
        """Runs one pass, and returns the features by image key. A bad image fails only its own request."""
        start = time.perf_counter()
        decoded = _decode_images(work)
        encoded: dict[bytes, paddle.Tensor] = {}

        def encode_for(requests: Iterable[Request[Any]]) -> None:
            keys = [image.key for request in requests if not request.finished for image in work[request]]
            missing = [decoded[key] for key in dict.fromkeys(keys) if key not in encoded]
            with paddle.no_grad():
                encoded.update(self.features.encode(missing))

        if len(work) > 1:
            # If this fails, each request is tried alone below, so that one cannot fail another.
            with contextlib.suppress(Exception):
                encode_for(work)
        for request in work:
            with fail_on_error([request], BaseException):
                encode_for([request])
            request.encoding_seconds += time.perf_counter() - start
        return encoded


def _decode_images(work: Work) -> dict[bytes, PromptImage]:
    """Decodes each image that is still wanted, once, and returns them by key."""
    decoded = {}
    for request, images in work.items():
        with fail_on_error([request], BaseException):
            for image in images:
                if not request.finished and image.key not in decoded:
                    decoded[image.key] = image.decoded()
    return decoded


def _pause_before_norms(model: EmbeddedModel, signal: ctypes.c_int32, between_steps: threading.Event) -> None:
    """Hooks each norm of the tower, so that a pass waits there during a step, or ends if it is abandoned."""
    on_gpu = model.placement.on_gpu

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
