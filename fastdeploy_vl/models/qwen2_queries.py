"""Runs Qwen2 as an image encoder, as DeepSeek-OCR-2 does.

A view's features are followed by as many learned queries. The features all see one another. A query sees
them, itself and the earlier queries. What the queries become is the result.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn

from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.layers.dense import Linear, Norm
from fastdeploy_vl.layers.kit import Heads
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import table_parameter
from fastdeploy_vl.models.decoder_config import Rope
from fastdeploy_vl.ops.attention import prefix_attention
from fastdeploy_vl.ops.constants import constant, equal_sequences, first_axis
from fastdeploy_vl.ops.dense import Activation
from fastdeploy_vl.ops.rope import rotate_qk

_EPSILON = 1e-6
_ROPE_BASE = 1e6


@dataclass(frozen=True)
class Qwen2QueriesConfig:
    prefix: str  # The checkpoint has the layers and the last norm under this name.
    queries: Mapping[int, str]  # This names the table of queries for each side that a view may have.
    width: int
    inner: int
    layers: int
    attention: Heads

    def __post_init__(self) -> None:
        shape = self.attention
        if shape.heads * shape.head_dim != self.width or not shape.kv_heads or shape.heads % shape.kv_heads:
            raise CheckpointError(
                f"the Qwen2 encoder's width must be a multiple of {shape.head_dim}, "
                "and its heads a multiple of its key heads"
            )


class Qwen2Block(nn.Layer):
    def __init__(self, placement: Placement, config: Qwen2QueriesConfig, index: int) -> None:
        super().__init__()
        prefix = f"{config.prefix}.layers.{index}"
        width = config.width
        inner = config.inner
        self.shape = config.attention
        key_width = self.shape.kv_heads * self.shape.head_dim
        projections = {
            f"{prefix}.self_attn.q_proj": width,
            f"{prefix}.self_attn.k_proj": key_width,
            f"{prefix}.self_attn.v_proj": key_width,
        }
        halves = {f"{prefix}.mlp.gate_proj": inner, f"{prefix}.mlp.up_proj": inner}
        self.attention_norm = Norm(placement, f"{prefix}.input_layernorm", width, _EPSILON)
        self.qkv = Linear(placement, width, projections, bias=True)
        self.out = Linear(placement, width, {f"{prefix}.self_attn.o_proj": width}, bias=False)
        self.mlp_norm = Norm(placement, f"{prefix}.post_attention_layernorm", width, _EPSILON)
        self.up = Linear(placement, width, halves, bias=False, activation=Activation.SILU, gated=True)
        self.down = Linear(placement, inner, {f"{prefix}.mlp.down_proj": width}, bias=False)

    def forward(self, x: Tensor, cu_seqlens: Tensor, cos_sin: Tensor, image_tokens: int) -> Tensor:
        qkv = self._with_repeated_heads(self.qkv(self.attention_norm(x)[0]))
        scale = self.shape.head_dim**-0.5
        mixed = prefix_attention(rotate_qk(qkv, cos_sin), cu_seqlens, self.shape.heads, scale, image_tokens)
        x = self.out(mixed, x)
        return self.down(self.up(self.mlp_norm(x)[0]), x)

    def _with_repeated_heads(self, qkv: Tensor) -> Tensor:
        """Gives each query head a copy of its key and its value, as the towers' attention wants."""
        shape = self.shape
        kv_widths = [shape.head_dim] * (2 * shape.kv_heads)
        queries, *keys_and_values = paddle.split(qkv, [shape.heads * shape.head_dim, *kv_widths], axis=1)
        group_size = shape.heads // shape.kv_heads
        repeated = []
        for head in keys_and_values:
            repeated += [head] * group_size
        return paddle.concat([queries, *repeated], axis=1)


class Queries(nn.Layer):
    """Appends the learned queries to views [views, count, width] of one size, which doubles the count."""

    def __init__(self, placement: Placement, name: str, count: int, width: int) -> None:
        super().__init__()
        self.table = table_parameter(placement, name, [count, width], placement.activations)

    def forward(self, views: Tensor) -> Tensor:
        queries = self.table.unsqueeze(0).tile([first_axis(views), 1, 1])
        return paddle.concat([views, queries], axis=1)


class Qwen2QueriesTower(nn.Layer):
    """Transforms features [views * side * side, width], for the sides that have queries."""

    def __init__(self, placement: Placement, config: Qwen2QueriesConfig) -> None:
        super().__init__()
        self.config = config
        self.queries = nn.LayerList(
            [Queries(placement, name, side**2, config.width) for side, name in config.queries.items()]
        )
        self.blocks = nn.LayerList([Qwen2Block(placement, config, index) for index in range(config.layers)])
        self.norm = Norm(placement, f"{config.prefix}.norm", config.width, _EPSILON)

    def forward(self, features: Tensor, side: int) -> Tensor:
        width = self.config.width
        image_tokens = side**2
        length = 2 * image_tokens
        views = features.reshape([-1, image_tokens, width])
        append_queries = dict(zip(self.config.queries, self.queries, strict=True))[side]
        x = append_queries(views).reshape([-1, width])

        angles = Rope(self.config.attention.head_dim, _ROPE_BASE).cos_sin(np.arange(length)[None])
        cos_sin = constant(angles, x).tile([first_axis(views), 1])
        cu_seqlens = equal_sequences(x, length)
        for block in self.blocks:
            x = block(x, cu_seqlens, cos_sin, image_tokens)
        queries = x.reshape([-1, length, width])[:, image_tokens:].reshape([-1, width])
        return self.norm(queries)[0]
