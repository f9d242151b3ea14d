"""SAM's tower with DeepSeek-VL's second neck and downsampling. A feature map is [side * side, width]."""

from dataclasses import dataclass

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor, nn

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.layers.dense import Linear, Norm, PatchProjection
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import MatrixWeight, Part, table_parameter
from fastdeploy_vl.models.vit import squares
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.attention import shared_key_attention, varlen_attention
from fastdeploy_vl.ops.dense import Activation, linear
from fastdeploy_vl.ops.strides import contiguous

_MAX_GRID = 128
_NECK_EPSILON = 1e-6
_HEAD_MULTIPLE = 8  # of a widened head, as fused attention kernels want


@dataclass(frozen=True)
class SamNames:
    """Under the tower's prefix."""

    patches: str
    positions: str
    blocks: str
    norms: tuple[str, str]
    neck: str
    early_neck: str
    neck_layers: tuple[str, str, str, str]  # convolution, norm, convolution, norm
    early_weight: str
    downsamples: tuple[str, str]


AUTHORS_NAMES = SamNames(
    patches="patch_embed.proj",
    positions="pos_embed",
    blocks="blocks",
    norms=("norm1", "norm2"),
    neck="neck",
    early_neck="neck_hd",
    neck_layers=("0", "1", "2", "3"),
    early_weight="hd_alpha_downsamples",
    downsamples=("downsamples.0", "downsamples.1"),
)
TRANSFORMERS_NAMES = SamNames(
    patches="high_res_vision_model.vision_encoder.patch_embed.projection",
    positions="high_res_vision_model.vision_encoder.pos_embed",
    blocks="high_res_vision_model.vision_encoder.layers",
    norms=("layer_norm1", "layer_norm2"),
    neck="high_res_vision_model.vision_encoder.neck",
    early_neck="high_res_vision_neck",
    neck_layers=("conv1", "layer_norm1", "conv2", "layer_norm2"),
    early_weight="high_res_vision_alpha",
    downsamples=("high_res_vision_proj.conv1", "high_res_vision_proj.conv2"),
)


@dataclass(frozen=True)
class SamConfig:
    prefix: str
    names: SamNames
    image_size: int
    patch_size: int
    width: int
    inner: int
    layers: int
    heads: int
    window: int
    global_layers: frozenset[int]  # the others attend within windows
    channels: tuple[int, int, int]  # after the neck, and after each downsampling
    output_grid: int
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        if self.width % self.heads or self.image_size % self.patch_size:
            raise CheckpointError(
                "SAM's width must be a multiple of its heads, and its image a multiple of its patch"
            )
        if max(self.grid, self.window, self.output_grid) > _MAX_GRID:
            raise CheckpointError(f"with SAM, a grid or a window has at most {_MAX_GRID} patches a side")
        if not self.global_layers or not self.global_layers <= set(range(self.layers)):
            raise CheckpointError(f"SAM needs global attention in some of its {self.layers} blocks")

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size


def _indices(placement: Placement, values: Array) -> Tensor:
    return to_tensor(values.astype(np.int32).ravel(), placement.device)


def _padded_rows(side: int, before: int, after: int) -> Array:
    """The row of each place of a padded map. Padding points one past the last row."""
    return np.pad(np.arange(side * side).reshape(side, side), (before, after), constant_values=side * side)


def _with_zero_row(x: Tensor) -> Tensor:
    return paddle.concat([x, paddle.zeros_like(x[:1])])


class Convolution(nn.Layer):
    """A zero-padded convolution without bias, as a linear layer over gathered neighbourhoods."""

    def __init__(
        self,
        placement: Placement,
        prefix: str,
        channels: tuple[int, int],
        side: int,
        size: int,
        stride: int = 1,
    ) -> None:
        super().__init__()
        inputs, outputs = channels
        self.width = size * size * inputs
        part = Part(
            f"{prefix}.weight",
            (outputs, inputs, size, size),
            view=lambda kernel: kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel)),
        )
        self.weight = MatrixWeight(placement, [part], self.width, outputs)
        rows = np.lib.stride_tricks.sliding_window_view(
            _padded_rows(side, size // 2, size // 2), (size, size)
        )
        self.neighbours = _indices(placement, rows[::stride, ::stride]) if size * stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        if self.neighbours is not None:
            x = paddle.gather(_with_zero_row(x), self.neighbours).reshape([-1, self.width])
        return linear(x, self.weight.matrix)


class SamAttention(nn.Layer):
    """Attention within square windows; a global block has a single one.

    A score gains query . table[offset] for the key's row, and likewise for its column. So each head is
    widened: a query by these terms for every row and column, a key by its own row and column, one-hot.
    Attention then does the rest, and no matrix of scores is kept. On a GPU the heads share that part of a
    key; elsewhere each gets a copy, and a value is widened by zeros.
    """

    def __init__(self, placement: Placement, prefix: str, config: SamConfig, window: int) -> None:
        super().__init__()
        width, dtype = config.width, placement.activations
        self.heads, self.head_dim, self.window = config.heads, width // config.heads, window
        self.qkv = Linear(placement, width, {f"{prefix}.qkv": 3 * width}, bias=True)
        self.out = Linear(placement, width, {f"{prefix}.proj": width}, bias=True)
        self.row_table, self.column_table = (
            table_parameter(placement, f"{prefix}.{name}", [2 * window - 1, self.head_dim], dtype)
            for name in ("rel_pos_h", "rel_pos_w")
        )
        steps = np.arange(window)
        self.offsets = _indices(placement, steps[:, None] - steps + window - 1)

        padded = _padded_rows(config.grid, 0, -config.grid % window)
        order = rearrange(padded, "(y h) (x w) -> (y x h w)", h=window, w=window)
        self.to_windows = _indices(placement, order)
        self.from_windows = _indices(placement, np.argsort(order)[: config.grid**2])
        self.cu_seqlens = _indices(placement, np.arange(0, order.size + 1, window**2))

        self.spare = -(self.head_dim + 2 * window) % _HEAD_MULTIPLE
        rows, columns = np.divmod(np.arange(order.size) % window**2, window)
        one_hot = np.eye(2 * window + self.spare, dtype=FLOAT32)
        places = one_hot[rows] + one_hot[window + columns]
        self.places = to_tensor(places[:, None].astype(dtype), placement.device)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        # Padding is not masked: it attends, and is attended to, with the biases as its key and value.
        qkv = paddle.gather(self.qkv(_with_zero_row(x)), self.to_windows)
        query, key, value = qkv.reshape([-1, 3, self.heads, self.head_dim]).unbind(1)
        terms = [
            self._terms(query, self.row_table, "h", "w"),
            self._terms(query, self.column_table, "w", "h"),
        ]
        if self.spare:
            terms.append(paddle.zeros_like(query[:, :, :1]).tile([1, 1, self.spare]))
        query = paddle.concat([contiguous(query) * self.head_dim**-0.5, *terms], axis=2)
        mixed = paddle.gather(self._attend(query, key, value), self.from_windows)
        mixed = mixed.reshape([x.shape[0], self.heads, -1])[:, :, : self.head_dim]
        return self.out(mixed.flatten(1), residual)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not native.in_graph(query) and native.gpu_of(query):
            rows = query.flatten(1), paddle.concat([key, value], axis=2).flatten(1), self.places.flatten(1)
            return shared_key_attention(
                *rows, self.cu_seqlens, self.cu_seqlens, self.heads, self.head_dim, 1.0, False
            )
        places = self.places.tile([1, self.heads, 1])
        widened = [
            paddle.concat(parts, axis=2) for parts in ([key, places], [value, paddle.zeros_like(places)])
        ]
        return varlen_attention(
            paddle.concat([query, *widened], axis=1).flatten(1), self.cu_seqlens, self.heads, 1.0
        )

    def _terms(self, query: Tensor, table: Tensor, axis: str, other: str) -> Tensor:
        """[tokens, heads, window]: what the unscaled query adds for a key at each place along `axis`."""
        sizes = {"h": self.window, "w": self.window, "heads": self.heads}
        natural, by_place = "(n h w) heads d", f"{axis} (n {other} heads) d"
        vectors = paddle.gather(table, self.offsets).reshape([self.window, self.window, self.head_dim])
        terms = paddle.matmul(
            rearrange(query, f"{natural} -> {by_place}", **sizes), vectors, transpose_y=True
        )
        terms = rearrange(terms, f"{by_place} -> {natural}", **sizes)
        # oneDNN's passes fail on a transpose, reshape and concat in a row. This clip changes no value.
        return terms.clip() if native.in_graph(terms) else terms


class SamBlock(nn.Layer):
    def __init__(self, placement: Placement, config: SamConfig, index: int) -> None:
        super().__init__()
        prefix, width = f"{config.prefix}.{config.names.blocks}.{index}", config.width
        self.attention_norm, self.mlp_norm = (
            Norm(placement, f"{prefix}.{name}", width, config.epsilon, centred=True)
            for name in config.names.norms
        )
        window = config.grid if index in config.global_layers else config.window
        self.attention = SamAttention(placement, f"{prefix}.attn", config, window)
        self.up = Linear(
            placement, width, {f"{prefix}.mlp.lin1": config.inner}, bias=True, activation=Activation.GELU
        )
        self.down = Linear(placement, config.inner, {f"{prefix}.mlp.lin2": width}, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.attention(self.attention_norm(x)[0], x)
        return self.down(self.up(self.mlp_norm(x)[0]), x)


class SamNeck(nn.Layer):
    def __init__(self, placement: Placement, config: SamConfig, name: str) -> None:
        super().__init__()
        names = [f"{config.prefix}.{name}.{layer}" for layer in config.names.neck_layers]
        width = config.channels[0]
        self.narrow = Convolution(placement, names[0], (config.width, width), config.grid, 1)
        self.narrow_norm = Norm(placement, names[1], width, _NECK_EPSILON, centred=True)
        self.mix = Convolution(placement, names[2], (width, width), config.grid, 3)
        self.mix_norm = Norm(placement, names[3], width, _NECK_EPSILON, centred=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix_norm(self.mix(self.narrow_norm(self.narrow(x))[0]))[0]


def _bilinear(source: int, target: int) -> Array:
    """[target, source]: linear interpolation between the centres of pixels."""
    centres = ((np.arange(target) + 0.5) * source / target - 0.5).clip(0, source - 1)
    weights: Array = np.maximum(1 - np.abs(centres[:, None] - np.arange(source)), 0)
    return weights.astype(FLOAT32)


class SamTower(nn.Layer):
    """Scaled pixels [1, size, size, 3] -> [output_grid * output_grid, channels[-1]]."""

    def __init__(self, placement: Placement, config: SamConfig) -> None:
        super().__init__()
        prefix, names, grid, channels = config.prefix, config.names, config.grid, config.channels
        self.config, self.early_block = config, min(config.global_layers)
        self.patches = PatchProjection(
            placement, f"{prefix}.{names.patches}", 3, config.patch_size, config.width
        )
        self.positions = table_parameter(
            placement, f"{prefix}.{names.positions}", [1, grid, grid, config.width], placement.activations
        )
        self.blocks = nn.LayerList([SamBlock(placement, config, index) for index in range(config.layers)])
        self.neck = SamNeck(placement, config, names.neck)
        self.early_neck = SamNeck(placement, config, names.early_neck)
        self.early_weight = table_parameter(placement, f"{prefix}.{names.early_weight}", [1])
        side = 4 * config.output_grid
        self.resize = to_tensor(_bilinear(grid, side), placement.device)
        self.downsamples = nn.Sequential(
            Convolution(placement, f"{prefix}.{names.downsamples[0]}", channels[:2], side, 3, stride=2),
            Convolution(placement, f"{prefix}.{names.downsamples[1]}", channels[1:], side // 2, 3, stride=2),
        )

    def forward(self, pixels: Tensor) -> Tensor:
        grid, size, dtype = self.config.grid, self.config.patch_size, self.positions.dtype
        x = self.patches(squares(pixels.astype(dtype), size), self.positions.reshape([grid * grid, -1]))
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index == self.early_block:
                early = self.early_neck(x)
        # All that follows is linear, so the two branches go through it as their sum.
        x = self.neck(x).astype("float32") + early.astype("float32") * self.early_weight
        x = paddle.matmul(self.resize, x.reshape([grid, -1]))
        x = paddle.matmul(self.resize, x.reshape([x.shape[0], grid, -1]))
        return self.downsamples(x.flatten(0, 1).astype(dtype))
