"""Defines the one decoder that all families use. A `Kit` supplies its layers, so any runtime can run it."""

import itertools
from collections.abc import Sequence

from paddle import Tensor, nn

from fastdeploy_vl.layers.kit import Heads, Kit
from fastdeploy_vl.models.decoder_config import DecoderConfig, Mixture


class Attention(nn.Layer):
    """Self-attention with multi-head or grouped-query heads, over the KV cache."""

    def __init__(self, kit: Kit, prefix: str, index: int, config: DecoderConfig, shape: Heads) -> None:
        super().__init__()
        self.qkv = kit.qkv(prefix, config.hidden, shape, config.qkv_bias)
        self.attend = kit.attention(index, shape)
        self.out = kit.row_linear(
            f"{prefix}.o_proj", shape.heads * shape.head_dim, config.hidden, config.out_bias
        )

    def forward(self, x: Tensor, step: object) -> Tensor:
        x = self.qkv(x)
        x = self.attend(x, step)
        return self.out(x)


class Mlp(nn.Layer):
    """A gated feed-forward block (SwiGLU)."""

    def __init__(self, kit: Kit, prefix: str, config: DecoderConfig, inner: int) -> None:
        super().__init__()
        self.gate_up = kit.gate_up(prefix, config.hidden, inner, config.mlp_bias)
        self.down = kit.row_linear(f"{prefix}.down_proj", inner, config.hidden, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up(x))


class MixtureOfExperts(nn.Layer):
    """Routed experts, whose output is added to that of the shared experts if there are any."""

    def __init__(self, kit: Kit, prefix: str, config: DecoderConfig, mixture: Mixture) -> None:
        super().__init__()
        self.router = kit.router(f"{prefix}.gate", config.hidden, mixture.experts)
        self.experts = kit.experts(f"{prefix}.experts", config.hidden, mixture.experts)
        self.shared: Mlp | None
        if mixture.shared_inner:
            self.shared = Mlp(kit, f"{prefix}.shared_experts", config, mixture.shared_inner)
        else:
            self.shared = None

    def forward(self, x: Tensor) -> Tensor:
        shared_output = None if self.shared is None else self.shared(x)
        return self.experts(x, self.router, shared_output)


class DecoderLayer(nn.Layer):
    """Pre-norm attention and MLP. Each norm first adds the previous block's output to the residual."""

    def __init__(self, kit: Kit, config: DecoderConfig, index: int) -> None:
        super().__init__()
        prefix = f"{config.prefix}.layers.{index}"
        self.attention_norm = kit.norm(f"{prefix}.input_layernorm", config.hidden, config.epsilon)
        self.attention = _build_attention(kit, f"{prefix}.self_attn", config, index)
        self.mlp_norm = kit.norm(f"{prefix}.post_attention_layernorm", config.hidden, config.epsilon)
        self.mlp = _build_mlp(kit, f"{prefix}.mlp", config, index)

    def forward(self, x: Tensor, residual: Tensor | None, step: object) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(x, residual)
        x, new_residual = self.mlp_norm(self.attention(x, step), residual)
        return self.mlp(x), new_residual


def _build_attention(kit: Kit, prefix: str, config: DecoderConfig, index: int) -> nn.Layer:
    shape = config.attention
    if isinstance(shape, Heads):
        return Attention(kit, prefix, index, config, shape)
    return kit.latent_attention(prefix, index, config.hidden, shape, config.qkv_bias)


def _build_mlp(kit: Kit, prefix: str, config: DecoderConfig, index: int) -> nn.Layer:
    if config.mixture and index in config.mixture.layers:
        return MixtureOfExperts(kit, prefix, config, config.mixture)
    return Mlp(kit, prefix, config, config.inner)


class Decoder(nn.Layer):
    """Turns embeddings [tokens, hidden] into normalised hidden states. It has no embedding or LM head."""

    def __init__(self, kit: Kit, config: DecoderConfig, layer_kits: Sequence[Kit] = ()) -> None:
        """`kit` makes the last norm, and also the layers unless `layer_kits` has one for each."""
        super().__init__()
        kits = layer_kits or [kit] * config.layers
        layers = [DecoderLayer(layer_kit, config, index) for index, layer_kit in enumerate(kits)]
        self.layers = nn.LayerList(layers)
        self.norm = kit.norm(f"{config.prefix}.norm", config.hidden, config.epsilon)

    def forward(self, x: Tensor, step: object) -> Tensor:
        x, residual = self.run_layers(range(len(self.layers)), x, None, step)
        return self.norm(x, residual)[0]

    def run_layers(
        self, indices: range, x: Tensor, residual: Tensor | None, step: object
    ) -> tuple[Tensor, Tensor]:
        """Runs some consecutive layers, and returns the `x` and `residual` that the next one takes."""
        for layer in itertools.islice(self.layers, indices.start, indices.stop):
            x, residual = layer(x, residual, step)
        return x, residual
