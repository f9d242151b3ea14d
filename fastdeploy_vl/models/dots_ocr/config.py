"""Reads dots.ocr's config.json, which has Qwen2's keys, and the tower's under `vision_config`."""

from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from fastdeploy_vl.inputs.patches import Patching
from fastdeploy_vl.models.decoder_config import MAX_LAYERS, LlamaSettings


class VisionSettings(BaseModel):
    embed_dim: PositiveInt = 1536
    intermediate_size: PositiveInt = 4224
    num_hidden_layers: int = Field(default=42, gt=0, le=MAX_LAYERS)
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    patch_size: PositiveInt = 14
    temporal_patch_size: Literal[1] = 1
    spatial_merge_size: PositiveInt = 2
    rms_norm_eps: PositiveFloat = 1e-5
    use_bias: bool = False
    post_norm: bool = True
    is_causal: Literal[False] = False

    @model_validator(mode="after")
    def _check_heads(self) -> "VisionSettings":
        if self.embed_dim % (4 * self.num_attention_heads):
            raise ValueError("embed_dim must be a multiple of 4 times num_attention_heads")
        return self

    def patching(self) -> Patching:
        head_dim = self.embed_dim // self.num_attention_heads
        return Patching(self.patch_size, self.spatial_merge_size, head_dim)


class Settings(LlamaSettings):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    attention_bias: bool = True
    use_sliding_window: Literal[False] = False
    vision_config: VisionSettings = VisionSettings()
