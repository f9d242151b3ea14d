"""All that distinguishes one decoder from another, and the config.json keys that say it."""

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
    width: int
    base: float
    stretch: float = 1.0
    sections: tuple[int, ...] = ()  # 3D RoPE: how many frequencies follow time, rows and columns

    @cached_property
    def _frequencies(self) -> Array:
        return frequencies(self.width, self.base) / self.stretch

    def cos_sin(self, positions: Array) -> Array:
        """[3, tokens] -> [tokens, width]. Without sections the first axis alone counts."""
        each = positions.T.repeat(self.sections, axis=1) if self.sections else positions[0, :, None]
        return cos_sin(each.astype(FLOAT32) * self._frequencies)


@dataclass(frozen=True)
class Mixture:
    experts: Experts
    shared_inner: int  # 0 without shared experts
    layers: frozenset[int]


@dataclass(frozen=True)
class DecoderConfig:
    prefix: str  # of embed_tokens, layers and norm in the checkpoint
    head: str  # the prefix of the output layer; that of embed_tokens if they are tied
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
    def _older_spelling(cls, values: Any) -> Any:
        return (
            {"rope_type": values["type"], **values}
            if isinstance(values, dict) and "type" in values
            else values
        )


class LlamaSettings(BaseModel):
    """Llama's keys with transformers' defaults. Other decoders subclass it."""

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
    rope_parameters: RopeSettings | None = None  # transformers 5's place for the two above
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @model_validator(mode="after")
    def _heads_fit(self) -> "LlamaSettings":
        shape = self.attention()
        if not isinstance(shape, Heads):
            return self
        if shape.heads % shape.kv_heads or shape.head_dim % 2 or not shape.head_dim:
            raise ValueError(
                "num_attention_heads must be a multiple of num_key_value_heads, and the head size even"
            )
        if (sections := self.rope_sections()) and 2 * sum(sections) != shape.head_dim:
            raise ValueError("mrope_section must add up to half of the head size")
        return self

    def rope_settings(self) -> RopeSettings:
        return self.rope_parameters or self.rope_scaling or RopeSettings()

    def rope_sections(self) -> tuple[int, ...]:
        return ()

    def attention(self) -> Heads | LatentHeads:
        heads = self.num_attention_heads
        return Heads(heads, self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads)

    def mixture(self) -> Mixture | None:
        return None

    def decoder(self, prefix: str, head: str, stored: Container[str], *, tied: bool = False) -> DecoderConfig:
        """A stored head is used even where a config, often by default, calls it tied."""
        attention = self.attention()
        tied = (tied or self.tie_word_embeddings) and f"{head}.weight" not in stored
        rope = self.rope_settings()
        return DecoderConfig(
            prefix=prefix,
            head=f"{prefix}.embed_tokens" if tied else head,
            vocab_size=self.vocab_size,
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            layers=self.num_hidden_layers,
            attention=attention,
            rope=Rope(
                attention.rope_dim if isinstance(attention, LatentHeads) else attention.head_dim,
                rope.rope_theta or self.rope_theta,
                rope.factor if rope.rope_type == "linear" else 1.0,
                self.rope_sections(),
            ),
            epsilon=self.rms_norm_eps,
            context=self.max_position_embeddings,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
            mixture=self.mixture(),
        )
