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
    """Encodes images, and keeps their features in an LRU cache.

    A request also holds its own features by key, so eviction from the cache never makes it encode twice.
    """

    def __init__(self, encoder: ImageEncoder, placement: Placement, split: WorkSplit = unsplit) -> None:
        self._encoder = encoder
        self._placement = placement
        self._split = split
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()  # The oldest comes first.
        self._bytes = 0
        self.cached_keys = self._recent.keys()

    def take_cached(self, held: dict[bytes, Tensor], images: Sequence[PromptImage]) -> list[PromptImage]:
        """Adds the features that take no encoding to `held`, and returns the other images, each once."""
        for image in images:
            if image.key in held:
                continue
            if image.features is not None:
                features = image.features.astype(self._placement.activations)
                held[image.key] = to_tensor(features, self._placement.device)
            elif image.key in self._recent:
                self._recent.move_to_end(image.key)
                held[image.key] = self._recent[image.key]
        missing = {image.key: image for image in images if image.key not in held}
        return list(missing.values())

    def encode(self, images: Sequence[PromptImage]) -> dict[bytes, Tensor]:
        """Returns the images' features by key. It leaves the cache alone, so another thread may call it."""
        # Only images with the same adapter and scaling can share a pass.
        groups: dict[tuple[int, bytes], list[PromptImage]] = {}
        for image in images:
            decoded = image.decoded()
            group_key = decoded.adapter, decoded.inputs["scaling"].tobytes()
            groups.setdefault(group_key, []).append(decoded)

        device = self._placement.device
        encoded: dict[bytes, Tensor] = {}
        with devices.using(device), native.int16_gemm(self._placement.use_int16):
            for (adapter, _), group in groups.items():
                inputs = [inputs_on_device(image, device) for image in group]
                selection = Selection(to_tensor(np.array([adapter], np.int32), device), [adapter])
                with selecting(selection if adapter >= 0 else None):
                    results = self._encoder.encode(inputs, self._split)
                for image, features in zip(group, results, strict=True):
                    encoded[image.key] = features.clone()  # A view would keep its whole pass alive.
        return encoded

    def keep(self, held: dict[bytes, Tensor], encoded: dict[bytes, Tensor]) -> None:
        """Adds new features to `held` and to the cache, and evicts the oldest beyond the cache's size."""
        held.update(encoded)
        self._recent.update(encoded)
        self._bytes += sum(map(_byte_size, encoded.values()))
        while self._bytes > FEATURE_CACHE_BYTES:
            _, oldest = self._recent.popitem(last=False)
            self._bytes -= _byte_size(oldest)


def inputs_on_device(image: PromptImage, device: str) -> dict[str, Tensor]:
    """Returns a decoded image's inputs as tensors."""
    return {name: to_tensor(array, device) for name, array in image.inputs.items()}


def _byte_size(tensor: Tensor) -> int:
    return int(tensor.size * tensor.element_size())
