"""Reads PaddleOCR-VL's config.json, which has ERNIE 4.5's keys, and the tower's under `vision_config`."""

from typing import Any

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from fastdeploy_vl.inputs.patches import Patching
from fastdeploy_vl.models.decoder_config import MAX_LAYERS, LlamaSettings
from fastdeploy_vl.models.siglip import SiglipSettings


class _VisionRope(BaseModel):
    rope_theta: PositiveFloat = 10000.0


class VisionSettings(SiglipSettings):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_hidden_layers: int = Field(default=27, gt=0, le=MAX_LAYERS)
    num_attention_heads: PositiveInt = 16
    image_size: PositiveInt = 384
    patch_size: PositiveInt = 14
    spatial_merge_size: PositiveInt = 2
    rope_parameters: _VisionRope | None = None

    @model_validator(mode="after")
    def _heads_fit(self) -> "VisionSettings":
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("hidden_size must be a multiple of 4 times num_attention_heads")
        return self

    def patching(self) -> Patching:
        head_dim = self.hidden_size // self.num_attention_heads
        base = (self.rope_parameters or _VisionRope()).rope_theta
        return Patching(self.patch_size, self.spatial_merge_size, head_dim, base, enlarge_short_side=True)


class Settings(LlamaSettings):
    vocab_size: PositiveInt = 103424
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: int = Field(default=18, gt=0, le=MAX_LAYERS)
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 2
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: NonNegativeFloat = 1e-5
    rope_theta: PositiveFloat = 500000.0
    tie_word_embeddings: bool = True
    use_bias: bool | None = False
    vision_config: VisionSettings = VisionSettings()

    @model_validator(mode="before")
    @classmethod
    def _flatten_text_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 saves the decoder's keys under `text_config`."""
        nested = values.get("text_config")
        if isinstance(nested, dict):
            return values | nested
        return values

    def rope_sections(self) -> tuple[int, ...]:
        return self.rope_settings().mrope_section or (16, 24, 24)
