"""Runs the image encoder, and remembers its results."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.layers.dense import Norm
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.encoder import ImageEncoder, Share, alone

FEATURE_CACHE_BYTES = 128 << 20


class ImageFeatures:
    """A request holds its own features, so eviction from the cache never makes it encode twice."""

    def __init__(self, encoder: ImageEncoder, placement: Placement, share: Share = alone) -> None:
        self._encoder, self._placement, self._share = encoder, placement, share
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()  # oldest first
        self._bytes = 0

    def provide(
        self, held: dict[bytes, Tensor], images: Sequence[PromptImage], cancelled: Callable[[], bool] = bool
    ) -> None:
        """Adds the images' features to those that a request holds, by key."""
        device, missing = self._placement.device, {}
        for image in images:
            if image.key in held:
                continue
            if image.features is not None:
                held[image.key] = to_tensor(image.features, device).astype(self._placement.activations.name)
            elif image.key in self._recent:
                self._recent.move_to_end(image.key)
                held[image.key] = self._recent[image.key]
            else:
                missing[image.key] = {name: to_tensor(array, device) for name, array in image.inputs.items()}
        if missing:
            with self._until(cancelled):
                encoded = self._encoder.encode(list(missing.values()), self._share)
            for key, features in zip(missing, encoded, strict=True):
                held[key] = features
                self._remember(key, features)

    def _remember(self, key: bytes, features: Tensor) -> None:
        self._recent[key] = features = features.clone()  # a view would keep its whole pass alive
        self._bytes += _size(features)
        while self._bytes > FEATURE_CACHE_BYTES:
            self._bytes -= _size(self._recent.popitem(last=False)[1])

    @contextlib.contextmanager
    def _until(self, cancelled: Callable[[], bool]) -> Iterator[None]:
        """A tower can run for minutes on a CPU, so it looks for a cancellation before each norm."""

        def check(*_arguments: object) -> None:
            if cancelled():
                raise FastDeployVLError("the request was cancelled")

        with contextlib.ExitStack() as hooks:
            for layer in self._encoder.sublayers():
                if isinstance(layer, Norm):
                    hooks.callback(layer.register_forward_pre_hook(check).remove)
            yield


def _size(tensor: Tensor) -> int:
    return int(tensor.size * tensor.element_size())
