"""The kit of the embedded engine: one device, our own ops."""

from dataclasses import dataclass, replace

from paddle import nn

from fastdeploy_vl.layers.attention import PagedAttention
from fastdeploy_vl.layers.dense import Linear, Norm
from fastdeploy_vl.layers.kit import Experts, Heads, LatentHeads
from fastdeploy_vl.layers.latent import LatentAttention
from fastdeploy_vl.layers.moe import RoutedExperts, Router
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.ops.dense import Activation


@dataclass(frozen=True)
class EmbeddedKit:
    """Implements `kit.Kit`."""

    placement: Placement

    @property
    def _attention_input(self) -> Placement:
        """Returns the placement of attention's input projections, which never get fewer than 8 bits.

        Errors in queries and keys move a reply most, and these matrices have few of the weights.
        """
        return replace(self.placement, bits=8 if self.placement.bits else None)

    def qkv(self, prefix: str, hidden: int, shape: Heads, bias: bool) -> nn.Layer:
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        widths = {f"{prefix}.{name}_proj": count * shape.head_dim for name, count in heads.items()}
        return Linear(self._attention_input, hidden, widths, bias=bias)

    def gate_up(self, prefix: str, hidden: int, inner: int, bias: bool) -> nn.Layer:
        widths = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
        return Linear(self.placement, hidden, widths, bias=bias, activation=Activation.SILU, gated=True)

    def row_linear(self, prefix: str, inner: int, hidden: int, bias: bool) -> nn.Layer:
        return Linear(self.placement, inner, {prefix: hidden}, bias=bias)

    def replicated_linear(self, prefix: str, inputs: int, outputs: int, bias: bool) -> nn.Layer:
        return Linear(self._attention_input, inputs, {prefix: outputs}, bias=bias)

    def column_linear(self, prefix: str, inputs: int, outputs: int) -> nn.Layer:
        return Linear(self._attention_input, inputs, {prefix: outputs}, bias=False)

    def own_heads(self, heads: int) -> range:
        return range(heads)

    def norm(self, prefix: str, hidden: int, epsilon: float) -> nn.Layer:
        return Norm(self.placement, prefix, hidden, epsilon)

    def attention(self, index: int, shape: Heads) -> nn.Layer:
        return PagedAttention(index, shape)

    def latent_attention(
        self, prefix: str, index: int, hidden: int, shape: LatentHeads, bias: bool
    ) -> nn.Layer:
        # The up-projections are cut by head and used transposed, so they keep their 16 bits.
        return LatentAttention(self, replace(self.placement, bits=None), prefix, index, hidden, shape, bias)

    def router(self, prefix: str, hidden: int, experts: Experts) -> nn.Layer:
        return Router(replace(self.placement, bits=None), prefix, hidden, experts)

    def experts(self, prefix: str, hidden: int, experts: Experts) -> nn.Layer:
        return RoutedExperts(self.placement, prefix, hidden, experts)
