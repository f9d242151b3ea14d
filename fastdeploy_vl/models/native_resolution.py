"""Holds what the encoders of whole, untiled images share. `inputs.patches` makes their inputs."""

from collections.abc import Iterator, Sequence

import numpy as np
import paddle
from paddle import Tensor, nn

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.inputs.patches import AreaOptions
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.layers.dense import Linear, Norm
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.encoder import ImageEncoder, Inputs
from fastdeploy_vl.models.vit import gpu_values_per_patch
from fastdeploy_vl.ops.dense import Activation

_PAGE_PATCHES = 20_000  # An A4 page at 200 dpi has about this many. Smaller images share a pass up to this.


class PatchMerger(nn.Layer):
    """Applies a LayerNorm to [patches, width], and an MLP that turns each `merged` patches into one row."""

    def __init__(
        self, placement: Placement, names: Sequence[str], width: int, merged: int, hidden: int, epsilon: float
    ) -> None:
        super().__init__()
        norm, up, down = names
        self.inner = width * merged
        self.norm = Norm(placement, norm, width, epsilon, centred=True)
        self.up = Linear(placement, self.inner, {up: self.inner}, bias=True, activation=Activation.GELU)
        self.down = Linear(placement, self.inner, {down: hidden}, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)[0].reshape([-1, self.inner])
        x = self.up(x)
        return self.down(x)


class PackingEncoder(ImageEncoder):
    """Packs several images into a pass. `cu_seqlens` divides them, and other inputs have a row per patch."""

    fixed_inputs = ("scaling", "cu_seqlens")  # An exported graph takes one image.
    patch_size: int  # A subclass sets it, in pixels.

    def __init__(self, placement: Placement, width: int, inner: int, merged: int) -> None:
        super().__init__()
        self.device = placement.device
        self.activations = placement.activations.name
        self.merged = merged  # This many patches become one token.
        self.working_bytes = _PAGE_PATCHES * (8 * width + inner) * placement.activations.itemsize
        self._gpu_bytes_per_patch = gpu_values_per_patch(width, inner) * placement.activations.itemsize

    def gpu_working_bytes(self, options: Options, context: int) -> int:
        assert isinstance(options, AreaOptions)
        largest_image = min(options.max_pixels // self.patch_size**2, context * self.merged)
        return max(largest_image, _PAGE_PATCHES) * self._gpu_bytes_per_patch

    def _encode_whole(self, images: Sequence[Inputs]) -> list[Tensor]:
        encoded = []
        for pack in _split_into_packs(images, _pack_limit(self.device)):
            encoded += self._encode_pack(pack)
        return encoded

    def images_per_pass(self, inputs: Inputs) -> int:
        return max(_PAGE_PATCHES // int(inputs["patches"].shape[0]), 1)

    def _encode_pack(self, pack: list[Inputs]) -> list[Tensor]:
        """Encodes images in one pass, and returns the features of each."""
        patch_counts = [image["patches"].shape[0] for image in pack]
        cu_seqlens = np.cumsum([0, *patch_counts], dtype=np.int32)
        inputs = dict(pack[0], cu_seqlens=to_tensor(cu_seqlens, self.device))
        for name in inputs.keys() - set(self.fixed_inputs):
            inputs[name] = paddle.concat([image[name] for image in pack])
        token_counts = [count // self.merged for count in patch_counts]
        return list(self(**inputs).split(token_counts))


def _pack_limit(device: str) -> int:
    """Returns how many patches may share a pass. One image keeps a CPU busy, and stays in its cache."""
    return 0 if device == "cpu" else _PAGE_PATCHES


def _split_into_packs(images: Sequence[Inputs], max_patches: int) -> Iterator[list[Inputs]]:
    """Groups consecutive images, which have the same `scaling`. One that is over the limit goes alone."""
    pack: list[Inputs] = []
    packed_patches = 0
    for image in images:
        patches = image["patches"].shape[0]
        if pack and packed_patches + patches > max_patches:
            yield pack
            pack = []
            packed_patches = 0
        pack.append(image)
        packed_patches += patches
    if pack:
        yield pack
