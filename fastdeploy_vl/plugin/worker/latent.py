"""Adapts FastDeploy's own multi-head latent attention (MLA), which it wrote for DeepSeek-V3."""

from typing import Any

import paddle
from fastdeploy.model_executor.ops import gpu as fastdeploy_ops
from paddle import Tensor, nn

from fastdeploy_vl.layers.kit import LatentHeads, Projections
from fastdeploy_vl.layers.latent import LATENT_EPSILON
from fastdeploy_vl.plugin.installation import installed_release
from fastdeploy_vl.plugin.overrides import overridden
from fastdeploy_vl.plugin.worker.attention import PluginStep
from fastdeploy_vl.plugin.worker.sources import Source


class LatentPositions:
    """Gives the arguments that tell FastDeploy's MLA where each token stands."""

    def __init__(self, max_tokens: int) -> None:
        self._from_runner = installed_release().runner_gives_positions
        self._positions = paddle.zeros([max_tokens], "int32")
        self._is_prefill = paddle.zeros([max_tokens, 1], "int32")

    def of(self, forward_meta: Any) -> tuple[Tensor, ...]:
        """Returns views of buffers that never move. This runs outside the graph."""
        if self._from_runner:
            return (forward_meta.position_ids,)
        tokens = forward_meta.ids_remove_padding.shape[0]
        positions = self._positions[:tokens]
        is_prefill = self._is_prefill[:tokens]
        fastdeploy_ops.get_position_ids_and_mask_encoder_batch(
            forward_meta.seq_lens_encoder,
            forward_meta.seq_lens_decoder,
            forward_meta.seq_lens_this_time,
            positions,
            is_prefill,
        )
        return positions, is_prefill


class _NoNorm(nn.Layer):
    """Stands in for one of FastDeploy's norms, which return a tuple."""

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (x,)


class _ConcatenatedLinears(nn.Layer):
    """Stands in for a fused projection: it joins the outputs of two layers."""

    def __init__(self, first: nn.Layer, second: nn.Layer) -> None:
        super().__init__()
        self.first = first
        self.second = second

    def forward(self, x: Tensor) -> Tensor:
        return paddle.concat([self.first(x), self.second(x)], axis=-1)


class NativeLatentAttention(nn.Layer):
    """FastDeploy's MLA layer with the projections of our kit.

    That layer insists on a low-rank query, so for a model without one that step is the identity.
    """

    def __init__(
        self, kit: Projections, fd_config: Any, prefix: str, index: int, hidden: int, shape: LatentHeads
    ) -> None:
        super().__init__()
        query_rank = shape.query_rank or hidden
        mla = _fastdeploy_layer(fd_config, prefix, index, query_rank)
        self.mla = mla
        up_shape = (shape.heads * (shape.nope_dim + shape.value_dim), shape.rank)
        self.sources = [
            Source(f"{prefix}.kv_a_layernorm.weight", (shape.rank,), mla.kv_a_layernorm, "weight"),
            Source(
                f"{prefix}.kv_b_proj.weight",
                up_shape,
                mla.kv_b_proj,
                "weight",
                before_quantizing=mla.kv_b_proj_bmm.process_weights_after_loading,
            ),
        ]
        if shape.query_rank:
            query_down = kit.replicated_linear(f"{prefix}.q_a_proj", hidden, query_rank, bias=False)
            query_up_prefix = f"{prefix}.q_b_proj"
            self.sources.append(
                Source(f"{prefix}.q_a_layernorm.weight", (query_rank,), mla.q_a_layernorm, "weight")
            )
        else:
            query_down = nn.Identity()
            query_up_prefix = f"{prefix}.q_proj"
            mla.q_a_layernorm = _NoNorm()
        latent_size = shape.rank + shape.rope_dim
        query_size = shape.heads * (shape.nope_dim + shape.rope_dim)
        value_size = shape.heads * shape.value_dim
        latent = kit.replicated_linear(f"{prefix}.kv_a_proj_with_mqa", hidden, latent_size, bias=False)
        mla.qkv_a_proj_with_mqa = _ConcatenatedLinears(query_down, latent)
        mla.q_b_proj = kit.column_linear(query_up_prefix, query_rank, query_size)
        mla.o_proj = kit.row_linear(f"{prefix}.o_proj", value_size, hidden, bias=False)

    def forward(self, x: Tensor, step: PluginStep) -> Tensor:
        max_lengths = step.forward_meta.max_len_tensor_cpu  # Entry 1 is for prefill, and entry 2 for decode.
        if max_lengths[1] <= 0 and max_lengths[2] <= 0:
            # Overlapped scheduling makes empty steps, on which FastDeploy's layer fails.
            return paddle.zeros_like(x)
        return self.mla(step.forward_meta, x, *step.latent_positions)


def _fastdeploy_layer(fd_config: Any, prefix: str, index: int, query_rank: int) -> nn.Layer:
    # This import is late because importing FastDeploy's models loads the plugin, and so this module.
    from fastdeploy.model_executor.models.deepseek_v3 import DeepseekV3MLAAttention

    model = fd_config.model_config
    # The layer may insist on RoPE scaling, and a factor of 1 changes nothing.
    unscaled = {"factor": 1.0, "original_max_position_embeddings": model.max_model_len}
    with overridden(model, q_lora_rank=query_rank, rms_norm_eps=LATENT_EPSILON, rope_scaling=unscaled):
        return DeepseekV3MLAAttention(fd_config, layer_id=index, prefix=prefix)
