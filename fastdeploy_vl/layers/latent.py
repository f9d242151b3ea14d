"""Multi-head latent attention, over a cache of latents."""

import numpy as np
import paddle
from paddle import Tensor, nn

from fastdeploy_vl.layers.attention import StepContext
from fastdeploy_vl.layers.dense import Norm
from fastdeploy_vl.layers.expansion import Expansion, StepPart
from fastdeploy_vl.layers.kit import LatentHeads, Projections
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import MatrixWeight, Part, table_parameter
from fastdeploy_vl.ops import attention, dense, rope

LATENT_EPSILON = 1e-6  # the authors' two inner norms ignore rms_norm_eps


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
        # Zeros meet the rotary part of a query or a cached row, which then needs no cut.
        spare = (0, 0), (0, shape.rope_dim), (0, 0)
        keys = Part(
            *up,
            view=lambda weight: np.pad(weight.reshape(heads, -1, rank)[own, :nope], spare),
            factors=lambda a, b: [(np.pad(head[:nope], spare[1:]).T, a) for head in np.split(b, heads)],
        )
        values = Part(
            *up,
            view=lambda weight: weight.reshape(heads, -1, rank)[own, nope:].transpose(0, 2, 1),
            factors=lambda a, b: [(a, head[nope:].T) for head in np.split(b, heads)],
        )
        self.key_up = MatrixWeight(placement, [keys], nope + shape.rope_dim, rank, groups=len(own))
        self.value_up = MatrixWeight(placement, [values], rank, value, groups=len(own))
        self.heads, self.value_dim = len(own), value
        if placement.on_gpu:
            both = Part(
                *up,
                view=lambda weight: np.pad(
                    weight.reshape(heads, -1, rank)[own].reshape(-1, rank).T, spare[1:]
                ),
                factors=lambda _a, _b: [],  # a step with adapters is never expanded
            )
            self.key_value_up = MatrixWeight(
                placement, [both], rank + shape.rope_dim, len(own) * (nope + value)
            )
        self.out = linears.row_linear(f"{prefix}.o_proj", heads * value, hidden, bias)

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        (cache,), expansion = context.caches[self.index], context.expansion
        projected = self.query(x if self.query_down is None else self.query_norm(self.query_down(x))[0])
        inputs = projected, self.latent(x), cache
        if expansion is None:
            return self.out(self._absorbed(*inputs, StepPart(context.step, context.cos_sin)))
        mixed = self._expanded(*inputs, expansion)
        if expansion.rest:
            mixed = paddle.gather(
                paddle.concat([mixed, self._absorbed(*inputs, expansion.rest)]), expansion.order
            )
        return self.out(mixed)

    def _absorbed(self, projected: Tensor, latent: Tensor, cache: Tensor, part: StepPart) -> Tensor:
        projected = part.of(projected)
        query = self._append(projected, dense.linear(projected, self.key_up.matrix), latent, cache, part)
        mixed = attention.mla_attention(query, cache, part.step, self.rank, self.scale)
        return dense.linear(mixed, self.value_up.matrix)

    def _expanded(self, projected: Tensor, latent: Tensor, cache: Tensor, expansion: Expansion) -> Tensor:
        part = expansion.part
        query = self._append(part.of(projected), None, latent, cache, part)
        rows = dense.embed(expansion.key_rows, cache.reshape([-1, cache.shape[-1]]))
        keys = (
            dense.linear(rows, self.key_value_up.matrix),
            rows,
            part.step.cu_seqlens_q,
            expansion.cu_seqlens_k,
        )
        return attention.shared_key_attention(query, *keys, self.heads, self.value_dim, self.scale, True)

    def _append(
        self, projected: Tensor, absorbed: Tensor | None, latent: Tensor, cache: Tensor, part: StepPart
    ) -> Tensor:
        """Returns the queries."""
        inputs = projected, absorbed, part.of(latent), self.latent_norm, part.cos_sin
        return rope.mla_rope_cache(*inputs, cache, part.step, self.heads, LATENT_EPSILON)
