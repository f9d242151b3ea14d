"""Attention inside FastDeploy: its own layers, and the step as our kernels want it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from fastdeploy.model_executor.layers.attention.attention import Attention
from paddle import Tensor, nn

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.layers.attention import StepContext, cache_block_shapes
from fastdeploy_vl.layers.expansion import Expansion, plan_expansion
from fastdeploy_vl.layers.kit import LatentHeads, Projections
from fastdeploy_vl.layers.latent import LATENT_EPSILON
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step
from fastdeploy_vl.plugin.overrides import overridden
from fastdeploy_vl.plugin.worker.sources import Source


@dataclass(frozen=True)
class PluginStep:
    forward_meta: Any
    own: StepContext | None  # if our attention runs


class StepBuffers:
    """Describes all slots in arrays of fixed size and place, so that a captured graph fits any batch."""

    def __init__(self, config: DecoderConfig, slots: int, context: int) -> None:
        self._table = to_tensor(config.rope.cos_sin(np.arange(context)[None]), paddle.get_device())
        self._cos_sin = self._graph_cos_sin = paddle.zeros([slots, self._table.shape[1]], "float32")
        shapes = [slots + 1], [slots], [slots], [slots], [slots, context // BLOCK_SIZE]
        self._step = Step(*(paddle.zeros(shape, "int32") for shape in shapes))
        self._shape = config.attention
        self._expansion: Expansion | None = None

    def update(self, forward_meta: Any) -> None:
        """Outside the graph: FastDeploy cuts its arrays to the running requests, and the rest goes stale.

        All index arithmetic is here. Some of Paddle's, such as `cumsum`, waits for the device.
        """
        starts, lengths, prefilling, cached, tables = self._step
        running, tokens = forward_meta.seq_lens_this_time.shape[0], forward_meta.ids_remove_padding.shape[0]
        starts[:] = forward_meta.cu_seqlens_q[running]
        starts[:running] = forward_meta.cu_seqlens_q[:running]
        lengths.zero_()
        lengths[:running] = forward_meta.seq_lens_this_time.flatten()
        prefilling[:running] = forward_meta.seq_lens_encoder.flatten()
        cached[:running] = forward_meta.seq_lens_decoder.flatten()
        tables[:running] = forward_meta.block_tables[:, : tables.shape[1]]

        slots = forward_meta.batch_id_per_token.flatten().clip(min=0)  # a padding row has -1
        positions = paddle.gather(cached - starts[:-1], slots) + paddle.arange(tokens, dtype="int32")
        self._cos_sin = paddle.gather(self._table, positions.clip(0, self._table.shape[0] - 1))
        if forward_meta.step_use_cudagraph:
            self._graph_cos_sin[:tokens] = self._cos_sin
            self._cos_sin, self._expansion = self._graph_cos_sin, None
        else:
            self._expansion = plan_expansion(self._shape, self._step, self._cos_sin)

    def context(self, forward_meta: Any, tokens: int) -> StepContext:
        """Inside the graph, where it only names the buffers."""
        caches, each = forward_meta.caches, len(cache_block_shapes(self._shape))
        by_layer = [caches[first : first + each] for first in range(0, len(caches), each)]
        return StepContext(self._step, self._cos_sin[:tokens], by_layer, self._expansion)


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
