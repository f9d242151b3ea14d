"""The layers that a runtime supplies to the decoder.

Tokens are packed as [tokens, hidden]. `step` is the runtime's own, and the decoder only passes it on.
Each factory gets the prefix of its tensors in the checkpoint.
"""

from dataclasses import dataclass
from typing import Protocol

from paddle import nn

from fastdeploy_vl.ops.moe import Routing


@dataclass(frozen=True)
class Heads:
    """Multi-head or grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class LatentHeads:
    """Multi-head latent attention."""

    heads: int
    query_rank: int | None  # the width of the queries' low-rank projection, if they have one
    rank: int  # the width of the latent, from which each head's key and value are projected
    nope_dim: int  # the part of a head's query and key that has no position embedding
    rope_dim: int  # the part that RoPE rotates; all heads share this part of the key
    value_dim: int


@dataclass(frozen=True)
class Experts:
    count: int
    inner: int
    routing: Routing
    corrected: bool  # whether the router has noaux_tc's bias


class Projections(Protocol):
    """Plain linear layers, which a runtime may split among its tensor-parallel ranks."""

    def replicated_linear(self, prefix: str, inputs: int, outputs: int, bias: bool) -> nn.Layer:
        """Makes a layer that every rank computes in full."""

    def column_linear(self, prefix: str, inputs: int, outputs: int) -> nn.Layer:
        """Makes a layer of which a rank computes the outputs of its own heads."""

    def row_linear(self, prefix: str, inner: int, hidden: int, bias: bool) -> nn.Layer:
        """Makes the projection back to the hidden size, from a rank's own inputs and summed over ranks."""

    def own_heads(self, heads: int) -> range: ...


class Kit(Projections, Protocol):
    """Makes all the layers of a decoder."""

    def qkv(self, prefix: str, hidden: int, shape: Heads, bias: bool) -> nn.Layer:
        """Makes a layer that maps x to q_proj, k_proj and v_proj side by side."""

    def gate_up(self, prefix: str, hidden: int, inner: int, bias: bool) -> nn.Layer:
        """Makes a layer that maps x to silu(gate_proj) * up_proj."""

    def norm(self, prefix: str, hidden: int, epsilon: float) -> nn.Layer:
        """Makes a layer that maps (x, residual or None) to (RMSNorm of their sum, their sum)."""

    def attention(self, index: int, shape: Heads) -> nn.Layer:
        """Makes a layer that maps (qkv, step) to [tokens, heads * head_dim].

        It also applies RoPE, and writes to the KV cache of layer `index`.
        """

    def latent_attention(
        self, prefix: str, index: int, hidden: int, shape: LatentHeads, bias: bool
    ) -> nn.Layer:
        """Makes a layer that maps (x, step) to [tokens, hidden].

        It is all of MLA, since the kernels decide its inner structure.
        """

    def router(self, prefix: str, hidden: int, experts: Experts) -> nn.Layer:
        """Makes whatever this kit's experts need for routing."""

    def experts(self, prefix: str, hidden: int, experts: Experts) -> nn.Layer:
        """Makes a layer that maps (x, router, shared experts' output or None) to a sum [tokens, hidden]."""
