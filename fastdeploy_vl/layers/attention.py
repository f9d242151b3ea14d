"""The embedded kit's attention layers, over the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from paddle import Tensor, nn

from fastdeploy_vl.layers.dense import Norm
from fastdeploy_vl.layers.kit import Heads, LatentHeads, Projections
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import MatrixWeight, Part, table_parameter
from fastdeploy_vl.ops import attention, dense, rope
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step

LATENT_EPSILON = 1e-6  # the authors' two inner norms ignore rms_norm_eps


@dataclass(frozen=True)
class StepContext:
    step: Step
    cos_sin: Tensor
    caches: Sequence[Sequence[Tensor]]  # for each layer, as `cache_block_shapes` lists them


def cache_block_shapes(shape: Heads | LatentHeads) -> list[tuple[int, int, int]]:
    """One block of each of a layer's caches: keys and values, or the latent alone."""
    if isinstance(shape, LatentHeads):
        return [(1, BLOCK_SIZE, shape.rank + shape.rope_dim)]
    return [(shape.kv_heads, BLOCK_SIZE, shape.head_dim)] * 2


class PagedAttention(nn.Layer):
    def __init__(self, index: int, shape: Heads) -> None:
        super().__init__()
        self.index, self.scale = index, shape.head_dim**-0.5

    def forward(self, qkv: Tensor, context: StepContext) -> Tensor:
        keys, values = context.caches[self.index]
        query = rope.rope_cache(qkv, context.cos_sin, keys, values, context.step)
        return attention.paged_attention(query, keys, values, context.step, self.scale)


class LatentAttention(nn.Layer):
    """MLA without ever expanding the latent: `kv_b_proj` is applied to queries and outputs instead."""

    def __init__(
        self,
        linears: Projections,
        placement: Placement,
        prefix: str,
        index: int,
        hidden: int,
        shape: LatentHeads,
        bias: bool,
    ) -> None:
        super().__init__()
        heads, rank, nope, value = shape.heads, shape.rank, shape.nope_dim, shape.value_dim
        self.index, self.rank, self.scale = index, rank, (nope + shape.rope_dim) ** -0.5
        self.query_down = None
        if shape.query_rank is not None:
            self.query_down = linears.replicated_linear(f"{prefix}.q_a_proj", hidden, shape.query_rank, bias)
            self.query_norm = Norm(placement, f"{prefix}.q_a_layernorm", shape.query_rank, LATENT_EPSILON)
        query = f"{prefix}.q_b_proj" if shape.query_rank else f"{prefix}.q_proj"
        self.query = linears.column_linear(query, shape.query_rank or hidden, heads * (nope + shape.rope_dim))
        self.latent = linears.replicated_linear(
            f"{prefix}.kv_a_proj_with_mqa", hidden, rank + shape.rope_dim, bias
        )
        self.latent_norm = table_parameter(placement, f"{prefix}.kv_a_layernorm.weight", [rank])

        up, own = (f"{prefix}.kv_b_proj.weight", (heads * (nope + value), rank)), linears.own_heads(heads)
        spare = (
            (0, 0),
            (0, shape.rope_dim),
            (0, 0),
        )  # zeros for a query's rotary part, which then needs no cut
        keys = Part(*up, view=lambda weight: np.pad(weight.reshape(heads, -1, rank)[own, :nope], spare))
        values = Part(*up, view=lambda weight: weight.reshape(heads, -1, rank)[own, nope:].transpose(0, 2, 1))
        self.key_up = MatrixWeight(placement, [keys], nope + shape.rope_dim, rank, groups=len(own))
        self.value_up = MatrixWeight(placement, [values], rank, value, groups=len(own))
        self.out = linears.row_linear(f"{prefix}.o_proj", heads * value, hidden, bias)

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        (cache,) = context.caches[self.index]
        projected = self.query(x if self.query_down is None else self.query_norm(self.query_down(x))[0])
        absorbed = dense.linear(projected, self.key_up.matrix)
        inputs = projected, absorbed, self.latent(x), self.latent_norm, context.cos_sin
        query = rope.mla_rope_cache(*inputs, cache, context.step, LATENT_EPSILON)
        mixed = attention.mla_attention(query, cache, context.step, self.rank, self.scale)
        return self.out(dense.linear(mixed, self.value_up.matrix))
