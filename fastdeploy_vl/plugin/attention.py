"""Attention inside FastDeploy: its own layers, and the step as our kernels want it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from fastdeploy.model_executor.layers.attention.attention import Attention
from paddle import Tensor, nn

from fastdeploy_vl.arrays import to_tensor
from fastdeploy_vl.layers.attention import LATENT_EPSILON, StepContext
from fastdeploy_vl.layers.kit import LatentHeads, Projections
from fastdeploy_vl.models.decoder_config import Rope
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step
from fastdeploy_vl.plugin.overrides import overridden
from fastdeploy_vl.plugin.sources import Source


@dataclass(frozen=True)
class PluginStep:
    forward_meta: Any
    own: StepContext | None  # if our attention runs


class StepBuffers:
    """Describes all slots in arrays of fixed size and place, so that a captured graph fits any batch."""

    def __init__(self, rope: Rope, slots: int, context: int, caches_per_layer: int) -> None:
        self._cos_sin = to_tensor(rope.cos_sin(np.arange(context)[None]), paddle.get_device())
        self._lengths, self._prefilling, self._cached = (paddle.zeros([slots], "int32") for _ in range(3))
        self._tables = paddle.zeros([slots, context // BLOCK_SIZE], "int32")
        self._caches_per_layer = caches_per_layer

    def update(self, forward_meta: Any) -> None:
        """Outside the graph: FastDeploy cuts its arrays to the running requests, and the rest goes stale."""
        running = forward_meta.seq_lens_this_time.shape[0]
        self._lengths.zero_()
        self._lengths[:running] = forward_meta.seq_lens_this_time.flatten()
        self._prefilling[:running] = forward_meta.seq_lens_encoder.flatten()
        self._cached[:running] = forward_meta.seq_lens_decoder.flatten()
        self._tables[:running] = forward_meta.block_tables[:, : self._tables.shape[1]]

    def context(self, forward_meta: Any, tokens: int) -> StepContext:
        """Inside the graph."""
        ends, cached = self._lengths.cumsum(dtype="int32"), self._cached
        starts = paddle.concat([paddle.zeros([1], "int32"), ends])
        rows = paddle.arange(tokens, dtype="int32")
        slots = paddle.searchsorted(ends, rows, out_int32=True, right=True).clip(max=ends.shape[0] - 1)
        positions = paddle.gather(cached - starts[:-1], slots) + rows
        positions = positions.clip(0, self._cos_sin.shape[0] - 1)  # those of padding rows stray
        cos_sin = paddle.gather(self._cos_sin, positions)
        step = Step(starts, self._lengths, self._prefilling, cached, self._tables)
        caches, each = forward_meta.caches, self._caches_per_layer
        return StepContext(
            step, cos_sin, [caches[first : first + each] for first in range(0, len(caches), each)]
        )


class OnOwnStep(nn.Layer):
    def __init__(self, attention: nn.Layer) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, x: Tensor, step: PluginStep) -> Tensor:
        return self.attention(x, step.own)


class AppendAttention(nn.Layer):
    def __init__(self, fd_config: Any, index: int) -> None:
        super().__init__()
        self.attention = Attention(fd_config=fd_config, layer_id=index, use_neox_rotary_style=True)

    def forward(self, qkv: Tensor, step: PluginStep) -> Tensor:
        return self.attention(qkv=qkv, forward_meta=step.forward_meta)


class _Unchanged(nn.Layer):
    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (x,)


class _SideBySide(nn.Layer):
    def __init__(self, first: nn.Layer, second: nn.Layer) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x: Tensor) -> Tensor:
        return paddle.concat([self.first(x), self.second(x)], axis=-1)


class NativeLatentAttention(nn.Layer):
    """DeepSeek-V3's MLA. It insists on a low-rank query, so without one that step is the identity."""

    def __init__(
        self, kit: Projections, fd_config: Any, prefix: str, index: int, hidden: int, shape: LatentHeads
    ) -> None:
        # Not at the top: importing FastDeploy's models loads the plugin, and so this module.
        from fastdeploy.model_executor.models.deepseek_v3 import DeepseekV3MLAAttention

        super().__init__()
        rank, heads = shape.query_rank or hidden, shape.heads
        with overridden(fd_config.model_config, q_lora_rank=rank, rms_norm_eps=LATENT_EPSILON):
            self.mla = mla = DeepseekV3MLAAttention(fd_config, layer_id=index, prefix=prefix)
        up = f"{prefix}.kv_b_proj.weight", (heads * (shape.nope_dim + shape.value_dim), shape.rank)
        self.sources = [
            Source(f"{prefix}.kv_a_layernorm.weight", (shape.rank,), mla.kv_a_layernorm, "weight"),
            Source(
                *up,
                mla.kv_b_proj,
                "weight",
                before_quantizing=mla.kv_b_proj_bmm.process_weights_after_loading,
            ),
        ]
        if shape.query_rank:
            down = kit.replicated_linear(f"{prefix}.q_a_proj", hidden, rank, False)
            self.sources.append(
                Source(f"{prefix}.q_a_layernorm.weight", (rank,), mla.q_a_layernorm, "weight")
            )
        else:
            down, mla.q_a_layernorm = nn.Identity(), _Unchanged()
        latent = kit.replicated_linear(
            f"{prefix}.kv_a_proj_with_mqa", hidden, shape.rank + shape.rope_dim, False
        )
        mla.qkv_a_proj_with_mqa = _SideBySide(down, latent)
        query = f"{prefix}.q_b_proj" if shape.query_rank else f"{prefix}.q_proj"
        mla.q_b_proj = kit.column_linear(query, rank, heads * (shape.nope_dim + shape.rope_dim))
        mla.o_proj = kit.row_linear(f"{prefix}.o_proj", heads * shape.value_dim, hidden, False)

    def forward(self, x: Tensor, step: PluginStep) -> Tensor:
        meta = step.forward_meta
        if meta.max_len_tensor_cpu[1] <= 0 and meta.max_len_tensor_cpu[2] <= 0:
            return paddle.zeros_like(x)  # overlap scheduling makes empty steps, on which FastDeploy's fails
        return self.mla(meta, x, meta.position_ids)
