"""Holds all that distinguishes one decoder from another, and reads it from config.json."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.inputs.positions import cos_sin, frequencies
from fastdeploy_vl.layers.kit import Experts, Heads, LatentHeads

MAX_LAYERS = 1024


@dataclass(frozen=True)
class Rope:
    """Describes a rotary position embedding (RoPE)."""

    width: int
    base: float
    stretch: float = 1.0  # Linear RoPE scaling divides the frequencies by this.
    sections: tuple[int, ...] = ()  # In 3D RoPE, this many frequencies follow time, rows and columns.

    @cached_property
    def _frequencies(self) -> Array:
        return frequencies(self.width, self.base) / self.stretch

    def cos_sin(self, positions: Array) -> Array:
        """Turns positions [3, tokens] into cosines and sines [tokens, width]."""
        # Without sections, the first axis gives the position for every frequency.
        per_frequency = positions.T.repeat(self.sections, axis=1) if self.sections else positions[0, :, None]
        return cos_sin(per_frequency.astype(FLOAT32) * self._frequencies)


@dataclass(frozen=True)
class Mixture:
    """Describes the mixture of experts, and lists the layers that have it."""

    experts: Experts
    shared_inner: int  # It is 0 without shared experts.
    layers: frozenset[int]


@dataclass(frozen=True)
class DecoderConfig:
    """Describes a decoder, in the same terms for every family."""

    prefix: str  # The checkpoint has embed_tokens, layers and norm under this name.
    head: str  # This is the LM head's prefix, or that of embed_tokens if they are tied.
    vocab_size: int
    hidden: int
    inner: int
    layers: int
    attention: Heads | LatentHeads
    rope: Rope
    epsilon: float
    context: int
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    mixture: Mixture | None = None


class RopeSettings(BaseModel):
    rope_type: Literal["default", "linear", "mrope"] = "default"
    mrope_section: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0

    @model_validator(mode="before")
    @classmethod
    def _accept_older_spelling(cls, values: Any) -> Any:
        if isinstance(values, dict) and "type" in values:
            return {"rope_type": values["type"], **values}
        return values


class LlamaSettings(BaseModel):
    """Holds Llama's keys, with transformers' defaults. Other decoders subclass it."""

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: int = Field(default=32, gt=0, le=MAX_LAYERS)
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: NonNegativeFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: RopeSettings | None = None
    rope_parameters: RopeSettings | None = None  # transformers 5 keeps the two above here.
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @model_validator(mode="after")
    def _check_heads(self) -> "LlamaSettings":
        shape = self.attention()
        if not isinstance(shape, Heads):
            return self
        if shape.heads % shape.kv_heads or shape.head_dim % 2 or not shape.head_dim:
            raise ValueError(
                "num_attention_heads must be a multiple of num_key_value_heads, and the head size even"
            )
        sections = self.rope_sections()
        if sections and 2 * sum(sections) != shape.head_dim:
            raise ValueError("mrope_section must add up to half of the head size")
        return self

    def rope_settings(self) -> RopeSettings:
        return self.rope_parameters or self.rope_scaling or RopeSettings()

    def rope_sections(self) -> tuple[int, ...]:
        """Returns the sections of 3D RoPE. Llama has none."""
        return ()

    def attention(self) -> Heads | LatentHeads:
        """Returns the number and the sizes of the attention heads."""
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        head_dim = self.head_dim or self.hidden_size // heads
        return Heads(heads, kv_heads, head_dim)

    def mixture(self) -> Mixture | None:
        """Returns the mixture of experts, or None for a dense decoder."""
        return None

    def decoder(self, prefix: str, head: str, stored: Container[str], *, tied: bool = False) -> DecoderConfig:
        """Returns the decoder's config. `stored` has the names of the checkpoint's tensors."""
        attention = self.attention()
        # A stored LM head is used even where a config, often by default, calls it tied.
        if (tied or self.tie_word_embeddings) and f"{head}.weight" not in stored:
            head = f"{prefix}.embed_tokens"
        return DecoderConfig(
            prefix=prefix,
            head=head,
            vocab_size=self.vocab_size,
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            layers=self.num_hidden_layers,
            attention=attention,
            rope=self._rope(attention),
            epsilon=self.rms_norm_eps,
            context=self.max_position_embeddings,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
            mixture=self.mixture(),
        )

    def _rope(self, attention: Heads | LatentHeads) -> Rope:
        settings = self.rope_settings()
        return Rope(
            width=attention.rope_dim if isinstance(attention, LatentHeads) else attention.head_dim,
            base=settings.rope_theta or self.rope_theta,
            stretch=settings.factor if settings.rope_type == "linear" else 1.0,
            sections=self.rope_sections(),
        )
