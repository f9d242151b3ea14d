"""Multi-head latent attention (MLA), over a cache of latents.

The cache has one row for each token: a latent of `rank` values, and `rope_dim` values of key that RoPE has
rotated and all heads share. `kv_b_proj` projects a latent up to each head's value and the rest of its key,
which has no position embedding ("nope"). There are two equivalent ways to apply it:

    absorbed: it multiplies the queries and the outputs, so attention reads the cached rows as they are
    expanded: it multiplies the cached rows, so attention reads ordinary keys and values

`expansion.py` chooses between them for each sequence of a step.
"""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.layers.attention import StepContext
from fastdeploy_vl.layers.dense import Norm
from fastdeploy_vl.layers.expansion import Expansion, StepPart
from fastdeploy_vl.layers.kit import LatentHeads, Projections
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import MatrixWeight, Part, table_parameter
from fastdeploy_vl.ops import attention, dense, rope

LATENT_EPSILON = 1e-6  # The authors' two inner norms ignore rms_norm_eps.


@dataclass(frozen=True)
class _UpProjection:
    """Cuts `kv_b_proj` into the matrices that this process's heads need.

    A matrix that multiplies a query or a cached row has rows of zeros for its rotary part, so that the input
    need not be sliced. A part's `view` cuts the weight, and its `factors` cuts a LoRA adapter's A and B.
    """

    name: str
    shape: LatentHeads
    own_heads: range

    def key_part(self) -> Part:
        """Returns the part that is absorbed into the queries: [heads, nope + rope, rank]."""
        nope_dim = self.shape.nope_dim

        def view(weight: Array) -> Array:
            return self._pad_rows(self._by_head(weight)[self.own_heads, :nope_dim])

        def factors(a: Array, b: Array) -> list[tuple[Array, Array]]:
            return [(self._pad_rows(head[:nope_dim]).T, a) for head in np.split(b, self.shape.heads)]

        return Part(self.name, self._stored_shape, view=view, factors=factors)

    def value_part(self) -> Part:
        """Returns the part that is absorbed into the outputs: [heads, rank, value]."""
        nope_dim = self.shape.nope_dim

        def view(weight: Array) -> Array:
            return self._by_head(weight)[self.own_heads, nope_dim:].transpose(0, 2, 1)

        def factors(a: Array, b: Array) -> list[tuple[Array, Array]]:
            return [(a, head[nope_dim:].T) for head in np.split(b, self.shape.heads)]

        return Part(self.name, self._stored_shape, view=view, factors=factors)

    def expanding_part(self) -> Part:
        """Returns the part that expands cached rows: [rank + rope, heads * (nope + value)]."""

        def view(weight: Array) -> Array:
            return self._pad_rows(self._by_head(weight)[self.own_heads].reshape(-1, self.shape.rank).T)

        # It takes no factors, since a step with adapters is never expanded.
        return Part(self.name, self._stored_shape, view=view, factors=lambda _a, _b: [])

    @property
    def _stored_shape(self) -> tuple[int, int]:
        return self.shape.heads * (self.shape.nope_dim + self.shape.value_dim), self.shape.rank

    def _by_head(self, weight: Array) -> Array:
        return weight.reshape(self.shape.heads, -1, self.shape.rank)

    def _pad_rows(self, matrices: Array) -> Array:
        """Appends `rope_dim` rows of zeros to a matrix, or to each matrix of a stack."""
        padding = [(0, 0)] * matrices.ndim
        padding[-2] = (0, self.shape.rope_dim)
        return np.pad(matrices, padding)


class LatentAttention(nn.Layer):
    """`kv_b_proj` is absorbed into queries and outputs, except for the slots that a step expands."""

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
        rank = shape.rank
        query_dim = shape.nope_dim + shape.rope_dim
        self.index = index
        self.rank = rank
        self.scale = query_dim**-0.5

        self.query_down = None
        if shape.query_rank is not None:
            self.query_down = linears.replicated_linear(f"{prefix}.q_a_proj", hidden, shape.query_rank, bias)
            self.query_norm = Norm(placement, f"{prefix}.q_a_layernorm", shape.query_rank, LATENT_EPSILON)
        query = f"{prefix}.q_b_proj" if shape.query_rank else f"{prefix}.q_proj"
        self.query = linears.column_linear(query, shape.query_rank or hidden, shape.heads * query_dim)
        self.latent = linears.replicated_linear(
            f"{prefix}.kv_a_proj_with_mqa", hidden, rank + shape.rope_dim, bias
        )
        self.latent_norm = table_parameter(placement, f"{prefix}.kv_a_layernorm.weight", [rank])

        own_heads = linears.own_heads(shape.heads)
        self.heads = len(own_heads)
        self.value_dim = shape.value_dim
        up = _UpProjection(f"{prefix}.kv_b_proj.weight", shape, own_heads)
        self.key_up = MatrixWeight(placement, [up.key_part()], query_dim, rank, groups=self.heads)
        self.value_up = MatrixWeight(placement, [up.value_part()], rank, shape.value_dim, groups=self.heads)
        if placement.on_gpu:
            outputs = self.heads * (shape.nope_dim + shape.value_dim)
            self.key_value_up = MatrixWeight(placement, [up.expanding_part()], rank + shape.rope_dim, outputs)
        self.out = linears.row_linear(f"{prefix}.o_proj", shape.heads * shape.value_dim, hidden, bias)

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        (cache,) = context.caches[self.index]
        expansion = context.expansion
        projected = self._project_queries(x)
        inputs = projected, self.latent(x), cache
        if expansion is None:
            return self.out(self._absorbed(*inputs, StepPart(context.step, context.cos_sin)))
        attended = self._expanded(*inputs, expansion)
        if expansion.rest:  # The other sequences are absorbed, and all rows return to the step's order.
            attended = paddle.gather(
                paddle.concat([attended, self._absorbed(*inputs, expansion.rest)]), expansion.order
            )
        return self.out(attended)

    def _project_queries(self, x: Tensor) -> Tensor:
        if self.query_down is not None:
            x = self.query_norm(self.query_down(x))[0]
        return self.query(x)

    def _absorbed(self, projected: Tensor, latent: Tensor, cache: Tensor, part: StepPart) -> Tensor:
        projected = part.of(projected)
        query = self._append(projected, dense.linear(projected, self.key_up.matrix), latent, cache, part)
        attended = attention.mla_attention(query, cache, part.step, self.rank, self.scale)
        return dense.linear(attended, self.value_up.matrix)

    def _expanded(self, projected: Tensor, latent: Tensor, cache: Tensor, expansion: Expansion) -> Tensor:
        part = expansion.part
        query = self._append(part.of(projected), None, latent, cache, part)
        rows = dense.embed(expansion.key_rows, cache.reshape([-1, cache.shape[-1]]))
        keys_values = dense.linear(rows, self.key_value_up.matrix)
        tensors = query, keys_values, rows, part.step.cu_seqlens_q, expansion.cu_seqlens_k
        is_causal = True  # `native.Op` passes only positional arguments to a kernel.
        return attention.shared_key_attention(*tensors, self.heads, self.value_dim, self.scale, is_causal)

    def _append(
        self, projected: Tensor, absorbed: Tensor | None, latent: Tensor, cache: Tensor, part: StepPart
    ) -> Tensor:
        """Appends the part's latents to the cache, and returns its rotated queries."""
        inputs = projected, absorbed, part.of(latent), self.latent_norm, part.cos_sin
        return rope.mla_rope_cache(*inputs, cache, part.step, self.heads, LATENT_EPSILON)
