"""Reads DeepSeek-VL's config.json in transformers' layout, with its defaults."""

from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from fastdeploy_vl.models.decoder_config import MAX_LAYERS, LlamaSettings
from fastdeploy_vl.models.deepseek_vl.sam import TRANSFORMERS_NAMES, HybridSamConfig
from fastdeploy_vl.models.deepseek_vl.towers import Towers
from fastdeploy_vl.models.projector import AlignerConfig
from fastdeploy_vl.models.siglip import SiglipSettings

SIGLIP_PREFIX = "model.vision_model.vision_model"


class SamSettings(BaseModel):
    hidden_size: PositiveInt = 768
    output_channels: PositiveInt = 256
    num_hidden_layers: int = Field(default=12, gt=0, le=MAX_LAYERS)
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    image_size: int = Field(default=1024, gt=0, le=4096)
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu"] = "gelu"
    layer_norm_eps: PositiveFloat = 1e-6
    qkv_bias: Literal[True] = True
    use_abs_pos: Literal[True] = True
    use_rel_pos: Literal[True] = True
    window_size: PositiveInt = 14
    global_attn_indexes: list[int] = [2, 5, 8, 11]
    mlp_ratio: PositiveFloat = 4
    mlp_dim: PositiveInt | None = None

    def tower(self, output_grid: int) -> HybridSamConfig:
        return HybridSamConfig(
            prefix="model",
            names=TRANSFORMERS_NAMES,
            image_size=self.image_size,
            patch_size=self.patch_size,
            width=self.hidden_size,
            inner=self.mlp_dim or int(self.hidden_size * self.mlp_ratio),
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            window=self.window_size,
            global_layers=frozenset(self.global_attn_indexes),
            channels=(self.output_channels, 2 * self.output_channels, 4 * self.output_channels),
            output_grid=output_grid,
            epsilon=self.layer_norm_eps,
        )


class TransformersSettings(BaseModel):
    model_type: Literal["deepseek_vl", "deepseek_vl_hybrid"]
    text_config: LlamaSettings = LlamaSettings()
    vision_config: SiglipSettings = SiglipSettings()
    high_res_vision_config: SamSettings = SamSettings()
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _check_hidden_size(self) -> "TransformersSettings":
        if self.model_type == "deepseek_vl_hybrid" and self.text_config.hidden_size % 2:
            raise ValueError("the decoder's hidden_size must be even, as each tower fills half of it")
        return self

    def towers(self) -> Towers:
        siglip = self.vision_config.tower(SIGLIP_PREFIX)
        hidden = self.text_config.hidden_size
        if self.model_type == "deepseek_vl":
            aligner = AlignerConfig(hidden, layers=("model.aligner.linear1", "model.aligner.linear2"))
            return Towers(siglip, sam=None, aligner=aligner)
        halves = "model.aligner.high_res_vision_proj", "model.aligner.vision_proj"
        aligner = AlignerConfig(hidden, layers=("model.aligner.proj",), halves=halves)
        sam = self.high_res_vision_config.tower(siglip.grid)
        return Towers(siglip, sam, aligner)
