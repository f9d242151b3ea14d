"""Gives the decoder a kit of FastDeploy's layers, which bring tensor parallelism and quantization."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from fastdeploy.model_executor.layers.activation import SiluAndMul
from fastdeploy.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from fastdeploy.model_executor.layers.normalization import RMSNorm
from fastdeploy.model_executor.layers.quantization import weight_only
from paddle import nn

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.layers.attention import PagedAttention
from fastdeploy_vl.layers.kit import Experts, Heads, LatentHeads
from fastdeploy_vl.layers.latent import LatentAttention
from fastdeploy_vl.layers.moe import RoutedExperts, Router
from fastdeploy_vl.plugin.choice import QUANTIZED_MULTIPLE
from fastdeploy_vl.plugin.worker.attention import AppendAttention, OwnAttention
from fastdeploy_vl.plugin.worker.experts import FusedExperts
from fastdeploy_vl.plugin.worker.latent import NativeLatentAttention
from fastdeploy_vl.plugin.worker.model_setup import ModelSetup
from fastdeploy_vl.plugin.worker.sources import Source


class FastDeployKit:
    """The `Kit` that builds the decoder from FastDeploy's layers.

    A kit is a factory of layers, and `layers.kit.Kit` says what each method makes. For each parameter of a
    FastDeploy layer, `sources` gets the checkpoint's tensor to load into it. Our own layers need no source.
    """

    def __init__(self, fd_config: Any, setup: ModelSetup) -> None:
        self.fd_config = fd_config
        self._setup = setup
        self._ranks = fd_config.parallel_config.tensor_parallel_size
        self.sources: list[Source] = []

    def qkv(self, prefix: str, hidden: int, shape: Heads, bias: bool) -> nn.Layer:
        stored = self._setup.family.decoder.attention
        assert isinstance(stored, Heads)
        layer = QKVParallelLinear(
            self.fd_config,
            f"{prefix}.qkv_proj",
            with_bias=bias,
            skip_quant=not _can_quantize(hidden, shape.head_dim),
        )

        def repeat_kv_heads(values: Array) -> Array:
            """Repeats each stored head, since the served model may have more than the checkpoint."""
            copies = shape.kv_heads // stored.kv_heads
            heads = values.reshape(stored.kv_heads, -1).repeat(copies, axis=0)
            return heads.reshape(-1, *values.shape[1:])

        query_size = shape.heads * shape.head_dim
        stored_kv_size = stored.kv_heads * shape.head_dim
        self._add_sources(layer, f"{prefix}.q_proj", hidden, query_size, ("q",))
        self._add_sources(layer, f"{prefix}.k_proj", hidden, stored_kv_size, ("k",), repeat_kv_heads)
        self._add_sources(layer, f"{prefix}.v_proj", hidden, stored_kv_size, ("v",), repeat_kv_heads)
        return layer

    def gate_up(self, prefix: str, hidden: int, inner: int, bias: bool) -> nn.Layer:
        layer = MergedColumnParallelLinear(
            self.fd_config,
            f"{prefix}.up_gate_proj",
            hidden,
            2 * inner,
            bias,
            activation="silu",
            skip_quant=not _can_quantize(hidden, inner // self._ranks),
        )
        for shard in ("gate", "up"):
            self._add_sources(layer, f"{prefix}.{shard}_proj", hidden, inner, (shard,))
        return nn.Sequential(layer, SiluAndMul(self.fd_config, act_method="silu"))

    def row_linear(self, prefix: str, inner: int, hidden: int, bias: bool) -> nn.Layer:
        skip_quant = not _can_quantize(inner // self._ranks, hidden)
        layer = RowParallelLinear(self.fd_config, prefix, inner, hidden, bias, skip_quant=skip_quant)
        self._add_sources(layer, prefix, inner, hidden)
        return layer

    def column_linear(self, prefix: str, inputs: int, outputs: int, *, quantize: bool = True) -> nn.Layer:
        skip_quant = not (quantize and _can_quantize(inputs, outputs // self._ranks))
        layer = ColumnParallelLinear(self.fd_config, prefix, inputs, outputs, skip_quant=skip_quant)
        self._add_sources(layer, prefix, inputs, outputs)
        return layer

    def replicated_linear(self, prefix: str, inputs: int, outputs: int, bias: bool) -> nn.Layer:
        skip_quant = not _can_quantize(inputs, outputs)
        layer = ReplicatedLinear(self.fd_config, prefix, inputs, outputs, bias, skip_quant=skip_quant)
        self._add_sources(layer, prefix, inputs, outputs)
        return layer

    def own_heads(self, heads: int) -> range:
        """Returns the heads that this rank computes."""
        rank = self.fd_config.parallel_config.tensor_parallel_rank
        per_rank = heads // self._ranks
        return range(rank * per_rank, (rank + 1) * per_rank)

    def norm(self, prefix: str, hidden: int, epsilon: float) -> nn.Layer:
        layer = RMSNorm(self.fd_config, hidden_size=hidden, eps=epsilon, prefix=prefix)
        self.sources.append(Source(f"{prefix}.weight", (hidden,), layer, "weight"))
        return layer

    def attention(self, index: int, shape: Heads) -> nn.Layer:
        if self._setup.choice.own_attention:
            return OwnAttention(PagedAttention(index, shape))
        return AppendAttention(self.fd_config, index)

    def latent_attention(
        self, prefix: str, index: int, hidden: int, shape: LatentHeads, bias: bool
    ) -> nn.Layer:
        if self._setup.choice.own_attention:
            attention = LatentAttention(self, self._setup.placement, prefix, index, hidden, shape, bias)
            return OwnAttention(attention)
        layer = NativeLatentAttention(self, self.fd_config, prefix, index, hidden, shape)
        self.sources += layer.sources
        return layer

    def router(self, prefix: str, hidden: int, experts: Experts) -> nn.Layer:
        return Router(self._setup.placement, prefix, hidden, experts)

    def experts(self, prefix: str, hidden: int, experts: Experts) -> nn.Layer:
        if self._setup.choice.own_experts:
            return RoutedExperts(self._setup.placement, prefix, hidden, experts)
        layer = FusedExperts(self.fd_config, prefix, hidden, experts)
        self.sources += layer.sources
        return layer

    def _add_sources(
        self,
        layer: nn.Layer,
        prefix: str,
        inputs: int,
        outputs: int,
        shard: tuple[str, ...] = (),
        adapt: Callable[[Array], Array] = np.asarray,
    ) -> None:
        """Notes that a linear layer needs the weight at `prefix`, and the bias too if it has one.

        `shard` names the part of a fused layer that they fill, such as "q". `adapt` changes them beforehand.
        """
        self.sources.append(Source(f"{prefix}.weight", (outputs, inputs), layer, "weight", shard, adapt))
        if layer.with_bias:
            self.sources.append(Source(f"{prefix}.bias", (outputs,), layer, "bias", shard, adapt))


def _can_quantize(*sizes: int) -> bool:
    """Tells whether the quantized kernels can tile a matrix of these sizes. If not, it stays in 16 bits."""
    return all(size % QUANTIZED_MULTIPLE == 0 for size in sizes)


def keep_group_sizes_apart(model: nn.Layer) -> None:
    """Gives each quantized layer a config of its own, with its own group size.

    On Hopper FastDeploy picks a group size for each layer, but keeps only the last, in a shared config.
    """
    for layer in model.sublayers():
        method = getattr(layer, "quant_method", None)
        if method and isinstance(method, weight_only.MacheteWeightOnlyLinearMethod):
            inputs = layer.weight_shape[0]
            method.quant_config = copy.copy(method.quant_config)
            method.quant_config.group_size = weight_only.query_machete_supported_group_size(inputs)
