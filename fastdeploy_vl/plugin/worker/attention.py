"""Runs attention inside FastDeploy, on its kernels or on ours, and describes each step for ours."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from fastdeploy.model_executor.layers.attention.attention import Attention
from paddle import Tensor, nn

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.layers.attention import StepContext, cache_block_shapes
from fastdeploy_vl.layers.expansion import Expansion, plan_expansion
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step


@dataclass(frozen=True)
class PluginStep:
    """Holds what the decoder's layers are told about the step."""

    forward_meta: Any
    own: StepContext | None  # This is set if our attention runs.
    latent_positions: tuple[Tensor, ...]  # These are set if FastDeploy's MLA runs.


class StepBuffers:
    """Describes all slots in arrays of fixed size and place, so that a captured graph fits any batch."""

    def __init__(self, config: DecoderConfig, slots: int, context: int) -> None:
        positions = np.arange(context)[None]
        self._rope_table = to_tensor(config.rope.cos_sin(positions), paddle.get_device())
        self._graph_cos_sin = paddle.zeros([slots, self._rope_table.shape[1]], "float32")
        self._cos_sin = self._graph_cos_sin
        self._step = Step(
            cu_seqlens_q=paddle.zeros([slots + 1], "int32"),
            seq_lens_this_time=paddle.zeros([slots], "int32"),
            seq_lens_encoder=paddle.zeros([slots], "int32"),
            seq_lens_decoder=paddle.zeros([slots], "int32"),
            block_tables=paddle.zeros([slots, context // BLOCK_SIZE], "int32"),
        )
        self._shape = config.attention
        self._expansion: Expansion | None = None

    def update(self, forward_meta: Any) -> None:
        """Fills the buffers for the next step. This runs outside the graph.

        All index arithmetic is here, since some of Paddle's, such as `cumsum`, waits for the device.
        """
        # Beyond the running requests, FastDeploy's arrays are stale or cut off.
        starts, lengths, prefill_lengths, cached_lengths, block_tables = self._step
        running = forward_meta.seq_lens_this_time.shape[0]
        tokens = forward_meta.ids_remove_padding.shape[0]
        starts[:] = forward_meta.cu_seqlens_q[running]
        starts[:running] = forward_meta.cu_seqlens_q[:running]
        lengths.zero_()
        lengths[:running] = forward_meta.seq_lens_this_time.flatten()
        prefill_lengths[:running] = forward_meta.seq_lens_encoder.flatten()[:running]
        cached_lengths[:running] = forward_meta.seq_lens_decoder.flatten()[:running]
        block_tables[:running] = forward_meta.block_tables[:running, : block_tables.shape[1]]

        # A token's position is its slot's cached length plus its row's distance from the slot's first row.
        slots = forward_meta.batch_id_per_token.flatten().clip(min=0)  # A padding row has -1.
        positions = paddle.gather(cached_lengths - starts[:-1], slots) + paddle.arange(tokens, dtype="int32")
        max_position = self._rope_table.shape[0] - 1
        self._cos_sin = paddle.gather(self._rope_table, positions.clip(0, max_position))
        if forward_meta.step_use_cudagraph:
            self._graph_cos_sin[:tokens] = self._cos_sin
            self._cos_sin = self._graph_cos_sin
            self._expansion = None
        else:
            self._expansion = plan_expansion(self._shape, self._step, self._cos_sin)

    def context(self, forward_meta: Any, tokens: int) -> StepContext:
        """Returns the step for our attention. This runs inside the graph, so it only names the buffers."""
        caches = forward_meta.caches
        per_layer = len(cache_block_shapes(self._shape))
        layer_caches = [caches[first : first + per_layer] for first in range(0, len(caches), per_layer)]
        return StepContext(self._step, self._cos_sin[:tokens], layer_caches, self._expansion)


class OwnAttention(nn.Layer):
    """Wraps one of our attention layers, and hands it our part of the step."""

    def __init__(self, attention: nn.Layer) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, x: Tensor, step: PluginStep) -> Tensor:
        return self.attention(x, step.own)


class AppendAttention(nn.Layer):
    """Wraps FastDeploy's attention layer, and hands it FastDeploy's part of the step."""

    def __init__(self, fd_config: Any, index: int) -> None:
        super().__init__()
        self.attention = Attention(fd_config=fd_config, layer_id=index, use_neox_rotary_style=True)

    def forward(self, qkv: Tensor, step: PluginStep) -> Tensor:
        return self.attention(qkv=qkv, forward_meta=step.forward_meta)
