"""What the encoders of whole, untiled images share. `inputs.patches` makes their inputs."""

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

_PAGE_PATCHES = 20_000  # an A4 page at 200 dpi; smaller images share a pass up to this size


class PatchMerger(nn.Layer):
    """A LayerNorm, then an MLP over each run of `merged` patches: [patches, width] -> [runs, hidden]."""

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
        return self.down(self.up(self.norm(x)[0].reshape([-1, self.inner])))


class PackingEncoder(ImageEncoder):
    """Takes several images in one pass: `cu_seqlens` parts them, and other inputs have a row per patch."""

    fixed_inputs = ("scaling", "cu_seqlens")  # an exported graph takes one image
    patch_size: int  # in pixels; a subclass sets it

    def __init__(self, placement: Placement, width: int, inner: int, merged: int) -> None:
        super().__init__()
        self.device, self.activations, self.merged = placement.device, placement.activations.name, merged
        self.working_bytes = _PAGE_PATCHES * (8 * width + inner) * placement.activations.itemsize
        self._gpu_bytes_per_patch = gpu_values_per_patch(width, inner) * placement.activations.itemsize

    def gpu_working_bytes(self, options: Options, context: int) -> int:
        assert isinstance(options, AreaOptions)
        largest_image = min(options.max_pixels // self.patch_size**2, context * self.merged)
        return max(largest_image, _PAGE_PATCHES) * self._gpu_bytes_per_patch

    def _encode_whole(self, images: Sequence[Inputs]) -> list[Tensor]:
        return [rows for pack in _packs(images, _pack_limit(self.device)) for rows in self._encode_pack(pack)]

    def images_per_pass(self, inputs: Inputs) -> int:
        return max(_PAGE_PATCHES // int(inputs["patches"].shape[0]), 1)

    def _encode_pack(self, pack: list[Inputs]) -> list[Tensor]:
        counts = [image["patches"].shape[0] for image in pack]
        inputs = dict(pack[0], cu_seqlens=to_tensor(np.cumsum([0, *counts], dtype=np.int32), self.device))
        for name in inputs.keys() - set(self.fixed_inputs):
            inputs[name] = paddle.concat([image[name] for image in pack])
        return list(self(**inputs).split([count // self.merged for count in counts]))


def _pack_limit(device: str) -> int:
    """In patches. One image keeps a CPU busy, and in its cache."""
    return 0 if device == "cpu" else _PAGE_PATCHES


def _packs(images: Sequence[Inputs], limit: int) -> Iterator[list[Inputs]]:
    """The images have the same `scaling`."""
    pack: list[Inputs] = []
    for image in images:
        if pack and sum(inputs["patches"].shape[0] for inputs in (*pack, image)) > limit:
            yield pack
            pack = []
        pack.append(image)
    if pack:
        yield pack
