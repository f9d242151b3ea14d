"""Defines SAM's vision tower, with the two downsampling convolutions that DeepSeek adds to it.

SAM is the Segment Anything Model. The tower takes views, which are square images of any size. Feature maps
are packed as [views * side * side, width], row by row, where `side` counts the patches along an edge.
"""

from dataclasses import dataclass

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor, nn

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.layers.dense import Linear, Norm, PatchProjection
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import MatrixWeight, Part, table_parameter
from fastdeploy_vl.models.resizing import bicubic_weights, linear_weights, resize_rows, resize_square
from fastdeploy_vl.models.vit import patchify
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.constants import first_axis, indices
from fastdeploy_vl.ops.dense import Activation, linear
from fastdeploy_vl.ops.window_attention import window_attention

MAX_GRID = 128  # A grid or a window has at most this many patches along a side.
DOWNSAMPLING = 4  # Two convolutions of stride 2 divide a map's side by this.
_NECK_EPSILON = 1e-6


@dataclass(frozen=True)
class SamNames:
    """The names of SAM's tensors, under the tower's prefix."""

    downsamples: tuple[str, str]
    patches: str = "patch_embed.proj"
    positions: str = "pos_embed"
    blocks: str = "blocks"
    norms: tuple[str, str] = ("norm1", "norm2")
    neck: str = "neck"
    neck_layers: tuple[str, str, str, str] = ("0", "1", "2", "3")  # convolution, norm, convolution, norm


@dataclass(frozen=True)
class SamConfig:
    prefix: str
    names: SamNames
    image_size: int  # The position tables are stored for this size, and resized for any other.
    patch_size: int
    width: int
    inner: int  # This is the width of an MLP's hidden layer.
    layers: int
    heads: int
    window: int  # This is an attention window's side, in patches.
    global_layers: frozenset[int]  # The other blocks attend within windows.
    channels: tuple[int, int, int]  # These are the widths after the neck, and after each downsampling.
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        if self.width % self.heads or self.image_size % self.patch_size:
            raise CheckpointError(
                "SAM's width must be a multiple of its heads, and its image a multiple of its patch"
            )
        if max(self.grid, self.window) > MAX_GRID:
            raise CheckpointError(f"with SAM, a grid or a window has at most {MAX_GRID} patches a side")
        if not self.global_layers or not self.global_layers <= set(range(self.layers)):
            raise CheckpointError(f"SAM needs global attention in some of its {self.layers} blocks")

    @property
    def grid(self) -> int:
        """The number of patches along a side of an image of `image_size`."""
        return self.image_size // self.patch_size


def _padded_rows(side: int, before: int, after: int) -> Array:
    """Returns a padded square of indices, with which `_take_rows` gathers a zero-padded feature map.

    The padding has the index side * side, which is the row that `_with_zero_rows` appends.
    """
    return np.pad(np.arange(side * side).reshape(side, side), (before, after), constant_values=side * side)


def _with_zero_rows(x: Tensor, rows_per_view: int) -> Tensor:
    """Appends a row of zeros to each view."""
    width = x.shape[1]
    views = x.reshape([-1, rows_per_view, width])
    return paddle.concat([views, paddle.zeros_like(views[:, :1])], axis=1).reshape([-1, width])


def _take_rows(x: Tensor, rows_per_view: int, rows: Array) -> Tensor:
    """Takes the same rows from each view."""
    width = x.shape[1]
    if native.in_graph(x):
        views = x.reshape([-1, rows_per_view, width])
        return paddle.gather(views, indices(rows, x), axis=1).reshape([-1, width])
    # Along the first axis, Paddle copies whole rows instead of single values.
    starts = np.arange(0, x.shape[0], rows_per_view)
    return paddle.gather(x, indices(starts[:, None] + rows.ravel(), x))


class Convolution(nn.Layer):
    """A zero-padded convolution without bias, as a linear layer over gathered neighbourhoods."""

    def __init__(
        self, placement: Placement, prefix: str, channels: tuple[int, int], size: int, stride: int = 1
    ) -> None:
        super().__init__()
        inputs, outputs = channels
        self.size = size
        self.stride = stride
        self.width = size * size * inputs
        part = Part(
            f"{prefix}.weight",
            (outputs, inputs, size, size),
            view=lambda kernel: kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel)),
        )
        self.weight = MatrixWeight(placement, [part], self.width, outputs)

    def forward(self, x: Tensor, side: int) -> Tensor:
        if self.size > 1 or self.stride > 1:
            padded = _padded_rows(side, self.size // 2, self.size // 2)
            neighbourhoods = np.lib.stride_tricks.sliding_window_view(padded, (self.size, self.size))
            strided = neighbourhoods[:: self.stride, :: self.stride]
            x = _take_rows(_with_zero_rows(x, side**2), side**2 + 1, strided).reshape([-1, self.width])
        return linear(x, self.weight.matrix)


class SamAttention(nn.Layer):
    """Attention within square windows. A global block has a single one, as large as the view."""

    def __init__(self, placement: Placement, prefix: str, config: SamConfig, *, is_global: bool) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.is_global = is_global
        self.window = config.grid if is_global else config.window
        self.qkv = Linear(placement, width, {f"{prefix}.qkv": 3 * width}, bias=True)
        self.out = Linear(placement, width, {f"{prefix}.proj": width}, bias=True)
        # The tables of relative positions have a row for each offset between two patches of a window.
        shape = [2 * self.window - 1, width // config.heads]
        self.row_table = table_parameter(placement, f"{prefix}.rel_pos_h", shape, placement.activations)
        self.column_table = table_parameter(placement, f"{prefix}.rel_pos_w", shape, placement.activations)

    def forward(self, x: Tensor, residual: Tensor, side: int) -> Tensor:
        mixed = self._attend_globally(x, side) if self.is_global else self._attend_in_windows(x, side)
        return self.out(mixed, residual)

    def _attend_globally(self, x: Tensor, side: int) -> Tensor:
        row_table, column_table = self.row_table, self.column_table
        if side != self.window:
            weights = linear_weights(2 * self.window - 1, 2 * side - 1)
            row_table = resize_rows(row_table, weights)
            column_table = resize_rows(column_table, weights)
        return window_attention(self.qkv(x), row_table, column_table, self.heads)

    def _attend_in_windows(self, x: Tensor, side: int) -> Tensor:
        padded = _padded_rows(side, 0, -side % self.window)
        to_windows = rearrange(padded, "(y h) (x w) -> (y x h w)", h=self.window, w=self.window)
        from_windows = np.argsort(to_windows)[: side**2]  # This undoes the order, and drops the padding.
        # Padding is not masked: it attends, and is attended to, with the biases as its key and value.
        qkv = _take_rows(self.qkv(_with_zero_rows(x, side**2)), side**2 + 1, to_windows)
        mixed = window_attention(qkv, self.row_table, self.column_table, self.heads)
        return _take_rows(mixed, to_windows.size, from_windows)


class SamBlock(nn.Layer):
    def __init__(self, placement: Placement, config: SamConfig, index: int) -> None:
        super().__init__()
        prefix = f"{config.prefix}.{config.names.blocks}.{index}"
        width = config.width
        attention_norm, mlp_norm = config.names.norms
        self.attention_norm = Norm(
            placement, f"{prefix}.{attention_norm}", width, config.epsilon, centred=True
        )
        self.mlp_norm = Norm(placement, f"{prefix}.{mlp_norm}", width, config.epsilon, centred=True)
        is_global = index in config.global_layers
        self.attention = SamAttention(placement, f"{prefix}.attn", config, is_global=is_global)
        self.up = Linear(
            placement, width, {f"{prefix}.mlp.lin1": config.inner}, bias=True, activation=Activation.GELU
        )
        self.down = Linear(placement, config.inner, {f"{prefix}.mlp.lin2": width}, bias=True)

    def forward(self, x: Tensor, side: int) -> Tensor:
        # One name serves for each step, so that the step before it is freed.
        branch = self.attention_norm(x)[0]
        x = self.attention(branch, x, side)
        branch = self.mlp_norm(x)[0]
        branch = self.up(branch)
        return self.down(branch, x)


class SamNeck(nn.Layer):
    """Takes the blocks' features to fewer channels, and mixes those of neighbours."""

    def __init__(self, placement: Placement, config: SamConfig, name: str) -> None:
        super().__init__()
        names = [f"{config.prefix}.{name}.{layer}" for layer in config.names.neck_layers]
        width = config.channels[0]
        self.narrow = Convolution(placement, names[0], (config.width, width), size=1)
        self.narrow_norm = Norm(placement, names[1], width, _NECK_EPSILON, centred=True)
        self.mix = Convolution(placement, names[2], (width, width), size=3)
        self.mix_norm = Norm(placement, names[3], width, _NECK_EPSILON, centred=True)

    def forward(self, x: Tensor, side: int) -> Tensor:
        x = self.narrow_norm(self.narrow(x, side))[0]
        return self.mix_norm(self.mix(x, side))[0]


class SamTower(nn.Layer):
    """Turns scaled pixels [views, size, size, 3] into a row of `channels[-1]` for each 4 by 4 patches."""

    def __init__(self, placement: Placement, config: SamConfig) -> None:
        super().__init__()
        prefix = config.prefix
        names = config.names
        self.config = config
        self.patches = PatchProjection(
            placement, f"{prefix}.{names.patches}", 3, config.patch_size, config.width
        )
        shape = [1, config.grid, config.grid, config.width]
        self.positions = table_parameter(
            placement, f"{prefix}.{names.positions}", shape, placement.activations
        )
        self.blocks = nn.LayerList([SamBlock(placement, config, index) for index in range(config.layers)])
        self.neck = SamNeck(placement, config, names.neck)
        first, second = (f"{prefix}.{name}" for name in names.downsamples)
        self.first_downsample = Convolution(placement, first, config.channels[:2], size=3, stride=2)
        self.second_downsample = Convolution(placement, second, config.channels[1:], size=3, stride=2)

    def forward(self, pixels: Tensor) -> Tensor:
        side = pixels.shape[1] // self.config.patch_size
        x = self.embed(pixels)
        for block in self.blocks:
            x = block(x, side)
        return self.downsample(self.neck(x, side), side)

    def embed(self, pixels: Tensor) -> Tensor:
        """Returns the patches' embeddings, with those of their positions added."""
        config = self.config
        side = pixels.shape[1] // config.patch_size
        positions = self.positions.reshape([config.grid**2, config.width])
        if side != config.grid:
            positions = resize_square(positions, bicubic_weights(config.grid, side))
        patches = patchify(pixels.astype(positions.dtype), config.patch_size)
        return self.patches(patches, positions.tile([first_axis(pixels), 1]))

    def downsample(self, x: Tensor, side: int) -> Tensor:
        """Divides the maps' side by `DOWNSAMPLING`, of which it must be a multiple."""
        return self.second_downsample(self.first_downsample(x, side), side // 2)
