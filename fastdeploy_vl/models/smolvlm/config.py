"""Reads SmolVLM's config.json, with transformers' defaults for Idefics3."""

from typing import Literal

from pydantic import BaseModel, PositiveInt, model_validator

from fastdeploy_vl.models.decoder_config import LlamaSettings
from fastdeploy_vl.models.siglip import SiglipSettings


class TextSettings(LlamaSettings):
    model_type: Literal["llama"] = "llama"


class VisionSettings(SiglipSettings):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


class Settings(BaseModel):
    text_config: TextSettings = TextSettings()
    vision_config: VisionSettings = VisionSettings()
    scale_factor: PositiveInt = 2
    tie_word_embeddings: bool = False

    @property
    def _patches_per_side(self) -> int:
        return self.vision_config.image_size // self.vision_config.patch_size

    @property
    def tokens_per_tile(self) -> int:
        return (self._patches_per_side // self.scale_factor) ** 2

    @model_validator(mode="after")
    def _check_scale_factor(self) -> "Settings":
        if self._patches_per_side % self.scale_factor:
            raise ValueError("scale_factor must divide the number of patches along a tile's side")
        return self
