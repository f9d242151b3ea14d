"""Runs CLIP's vision transformer as DeepSeek-OCR does: over another tower's features instead of pixels."""

from dataclasses import dataclass

import paddle
from paddle import Tensor, nn

from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.layers.dense import Linear, Norm
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import table_parameter
from fastdeploy_vl.models.resizing import bicubic_weights, resize_square
from fastdeploy_vl.models.vit import VitBlock
from fastdeploy_vl.ops.constants import equal_sequences, first_axis
from fastdeploy_vl.ops.dense import Activation

_EPSILON = 1e-5


@dataclass(frozen=True)
class ClipConfig:
    prefix: str
    grid: int  # The position table is stored for this side, and resized for any other.
    width: int
    inner: int
    layers: int
    heads: int

    def __post_init__(self) -> None:
        if self.width % self.heads or not self.grid:
            raise CheckpointError("CLIP's width must be a multiple of its heads, and its patch fit its image")


class ClipBlock(VitBlock):
    def __init__(self, placement: Placement, config: ClipConfig, index: int) -> None:
        super().__init__(config.width, config.heads)
        prefix = f"{config.prefix}.transformer.layers.{index}"
        width = config.width
        inner = config.inner
        self.attention_norm = Norm(placement, f"{prefix}.layer_norm1", width, _EPSILON, centred=True)
        self.qkv = Linear(placement, width, {f"{prefix}.self_attn.qkv_proj": 3 * width}, bias=True)
        self.out = Linear(placement, width, {f"{prefix}.self_attn.out_proj": width}, bias=True)
        self.mlp_norm = Norm(placement, f"{prefix}.layer_norm2", width, _EPSILON, centred=True)
        self.up = Linear(
            placement, width, {f"{prefix}.mlp.fc1": inner}, bias=True, activation=Activation.QUICK_GELU
        )
        self.down = Linear(placement, inner, {f"{prefix}.mlp.fc2": width}, bias=True)


class ClipTower(nn.Layer):
    """Transforms features [views * side * side, width]. It drops the class token, and has no last norm."""

    def __init__(self, placement: Placement, config: ClipConfig) -> None:
        super().__init__()
        self.config = config
        embeddings = f"{config.prefix}.embeddings"
        width = config.width
        dtype = placement.activations
        self.class_token = table_parameter(placement, f"{embeddings}.class_embedding", [width], dtype)
        self.positions = table_parameter(
            placement, f"{embeddings}.position_embedding.weight", [1 + config.grid**2, width], dtype
        )
        first_norm = f"{config.prefix}.pre_layrnorm"  # sic
        self.first_norm = Norm(placement, first_norm, width, _EPSILON, centred=True)
        self.blocks = nn.LayerList([ClipBlock(placement, config, index) for index in range(config.layers)])

    def forward(self, features: Tensor, side: int) -> Tensor:
        width = self.config.width
        length = 1 + side**2
        views = features.reshape([-1, side**2, width])
        count = first_axis(views)
        class_tokens = self.class_token.reshape([1, 1, width]).tile([count, 1, 1])
        tokens = paddle.concat([class_tokens, views], axis=1).reshape([-1, width])
        x = self.first_norm(tokens, self._positions(side).tile([count, 1]))[0]
        cu_seqlens = equal_sequences(x, length)
        for block in self.blocks:
            x = block(x, cu_seqlens)
        return x.reshape([-1, length, width])[:, 1:].reshape([-1, width])

    def _positions(self, side: int) -> Tensor:
        """Returns [1 + side * side, width]. The first row is the class token's."""
        if side == self.config.grid:
            return self.positions
        resized = resize_square(self.positions[1:], bicubic_weights(self.config.grid, side))
        return paddle.concat([self.positions[:1], resized])
