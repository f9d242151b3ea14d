"""Runs the image encoder, and remembers its results."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.encoder import ImageEncoder, WorkSplit, unsplit
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.low_rank import Selection, selecting

FEATURE_CACHE_BYTES = 128 << 20


class ImageFeatures:
    """A request holds its own features by key, so eviction from the cache never makes it encode twice."""

    def __init__(self, encoder: ImageEncoder, placement: Placement, split: WorkSplit = unsplit) -> None:
        self._encoder, self._placement, self._split = encoder, placement, split
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()  # oldest first
        self._bytes = 0
        self.cached_keys = self._recent.keys()

    def provide_known(self, held: dict[bytes, Tensor], images: Sequence[PromptImage]) -> list[PromptImage]:
        """Adds the features that take no encoding to `held`, and returns the other images, each once."""
        for image in (image for image in images if image.key not in held):
            if image.features is not None:
                features = image.features.astype(self._placement.activations)
                held[image.key] = to_tensor(features, self._placement.device)
            elif image.key in self._recent:
                self._recent.move_to_end(image.key)
                held[image.key] = self._recent[image.key]
        return list({image.key: image for image in images if image.key not in held}.values())

    def encode(self, images: Sequence[PromptImage]) -> dict[bytes, Tensor]:
        """It leaves the cache alone, so another thread may call it."""
        passes: dict[tuple[int, bytes], list[PromptImage]] = {}  # by adapter and scaling
        for image in (image.decoded() for image in images):
            passes.setdefault((image.adapter, image.inputs["scaling"].tobytes()), []).append(image)
        device, encoded = self._placement.device, dict[bytes, Tensor]()
        with devices.using(device), native.int16_gemm(self._placement.use_int16):
            for (adapter, _), alike in passes.items():
                inputs = [
                    {name: to_tensor(array, device) for name, array in image.inputs.items()}
                    for image in alike
                ]
                selection = Selection(to_tensor(np.array([adapter], np.int32), device), [adapter])
                with selecting(selection if adapter >= 0 else None):
                    results = self._encoder.encode(inputs, self._split)
                for image, features in zip(alike, results, strict=True):
                    encoded[image.key] = features.clone()  # a view would keep its whole pass alive
        return encoded

    def keep(self, held: dict[bytes, Tensor], encoded: dict[bytes, Tensor]) -> None:
        held.update(encoded)
        self._recent.update(encoded)
        self._bytes += sum(map(_size, encoded.values()))
        while self._bytes > FEATURE_CACHE_BYTES:
            self._bytes -= _size(self._recent.popitem(last=False)[1])


def _size(tensor: Tensor) -> int:
    return int(tensor.size * tensor.element_size())
