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
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step


@dataclass(frozen=True)
class PluginStep:
    forward_meta: Any
    own: StepContext | None  # This is set if our attention runs.
    latent_positions: tuple[Tensor, ...]  # These are set if FastDeploy's MLA runs.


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
        """Runs outside the graph. Beyond the running requests, FastDeploy's arrays are stale or cut off.

        All index arithmetic is here. Some of Paddle's, such as `cumsum`, waits for the device.
        """
        starts, lengths, prefilling, cached, tables = self._step
        running, tokens = forward_meta.seq_lens_this_time.shape[0], forward_meta.ids_remove_padding.shape[0]
        starts[:] = forward_meta.cu_seqlens_q[running]
        starts[:running] = forward_meta.cu_seqlens_q[:running]
        lengths.zero_()
        lengths[:running] = forward_meta.seq_lens_this_time.flatten()
        prefilling[:running] = forward_meta.seq_lens_encoder.flatten()[:running]
        cached[:running] = forward_meta.seq_lens_decoder.flatten()[:running]
        tables[:running] = forward_meta.block_tables[:running, : tables.shape[1]]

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
