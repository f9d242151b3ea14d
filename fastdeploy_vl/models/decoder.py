"""The one decoder, written over a kit of layers."""

import itertools
from collections.abc import Sequence

from paddle import Tensor, nn

from fastdeploy_vl.layers.kit import Heads, Kit
from fastdeploy_vl.models.decoder_config import DecoderConfig, Mixture


class Attention(nn.Layer):
    def __init__(self, kit: Kit, prefix: str, index: int, config: DecoderConfig, shape: Heads) -> None:
        super().__init__()
        self.qkv = kit.qkv(prefix, config.hidden, shape, config.qkv_bias)
        self.attend = kit.attention(index, shape)
        self.out = kit.row_linear(
            f"{prefix}.o_proj", shape.heads * shape.head_dim, config.hidden, config.out_bias
        )

    def forward(self, x: Tensor, step: object) -> Tensor:
        return self.out(self.attend(self.qkv(x), step))


class Mlp(nn.Layer):
    def __init__(self, kit: Kit, prefix: str, config: DecoderConfig, inner: int) -> None:
        super().__init__()
        self.gate_up = kit.gate_up(prefix, config.hidden, inner, config.mlp_bias)
        self.down = kit.row_linear(f"{prefix}.down_proj", inner, config.hidden, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up(x))


class MixtureOfExperts(nn.Layer):
    def __init__(self, kit: Kit, prefix: str, config: DecoderConfig, mixture: Mixture) -> None:
        super().__init__()
        self.router = kit.router(f"{prefix}.gate", config.hidden, mixture.experts)
        self.experts = kit.experts(f"{prefix}.experts", config.hidden, mixture.experts)
        self.shared = (
            Mlp(kit, f"{prefix}.shared_experts", config, mixture.shared_inner)
            if mixture.shared_inner
            else None
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.router, None if self.shared is None else self.shared(x))


class DecoderLayer(nn.Layer):
    def __init__(self, kit: Kit, config: DecoderConfig, index: int) -> None:
        super().__init__()
        prefix, shape, mixture = f"{config.prefix}.layers.{index}", config.attention, config.mixture
        self.attention_norm = kit.norm(f"{prefix}.input_layernorm", config.hidden, config.epsilon)
        self.attention = (
            Attention(kit, f"{prefix}.self_attn", index, config, shape)
            if isinstance(shape, Heads)
            else kit.latent_attention(f"{prefix}.self_attn", index, config.hidden, shape, config.qkv_bias)
        )
        self.mlp_norm = kit.norm(f"{prefix}.post_attention_layernorm", config.hidden, config.epsilon)
        self.mlp = (
            MixtureOfExperts(kit, f"{prefix}.mlp", config, mixture)
            if mixture and index in mixture.layers
            else Mlp(kit, f"{prefix}.mlp", config, config.inner)
        )

    def forward(self, x: Tensor, residual: Tensor | None, step: object) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(x, residual)
        x, total = self.mlp_norm(self.attention(x, step), residual)
        return self.mlp(x), total


class Decoder(nn.Layer):
    """Embeddings [tokens, hidden] -> normalised hidden states. The embedding and head sit outside."""

    def __init__(self, kit: Kit, config: DecoderConfig, layer_kits: Sequence[Kit] = ()) -> None:
        """`kit` makes the last norm, and also the layers unless `layer_kits` has one for each."""
        super().__init__()
        kits = layer_kits or [kit] * config.layers
        self.layers = nn.LayerList([DecoderLayer(own, config, index) for index, own in enumerate(kits)])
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
