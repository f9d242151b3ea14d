"""The config.json of DeepSeek-OCR and DeepSeek-OCR-2. It omits some sizes, which the tensors' shapes give."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt, model_validator

from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.layers.kit import Heads
from fastdeploy_vl.models.clip import ClipConfig
from fastdeploy_vl.models.decoder_config import MAX_LAYERS
from fastdeploy_vl.models.deepseek_vl2.config import LanguageSettings
from fastdeploy_vl.models.qwen2_queries import Qwen2QueriesConfig
from fastdeploy_vl.models.sam import DOWNSAMPLING, SamConfig, SamNames
from fastdeploy_vl.models.stored_sizes import StoredSizes

PATCH_SIZE = 16
PIXELS_PER_TOKEN = PATCH_SIZE * DOWNSAMPLING  # This counts along one side.
QUERY_SIZES = (768, 1024)  # Version 2 has learned queries for views of these sizes alone.

# The authors' code fixes these.
_SAM_IMAGE_SIZE = 1024
_SAM_WINDOW = 14
_MLP_RATIO = 4  # SAM and CLIP have this, whatever the config's mlp_ratio says.
_QWEN2_HEAD_DIM = 64

Tensors = Mapping[str, StoredTensor]


class SamSettings(BaseModel):
    width: PositiveInt = 768
    layers: int = Field(default=12, gt=0, le=MAX_LAYERS)
    heads: PositiveInt = 12
    global_attn_indexes: list[int] = [2, 5, 8, 11]
    downsample_channels: tuple[PositiveInt, PositiveInt] = (512, 1024)

    def tower(self, tensors: Tensors, output_width: int) -> SamConfig:
        """`output_width` is the second tower's, since version 2 misstates it in downsample_channels."""
        stored = StoredSizes(tensors, "model.sam_model")
        neck_width = stored.size("neck.0.weight", published=256)
        return SamConfig(
            prefix=stored.prefix,
            names=SamNames(downsamples=("net_2", "net_3")),
            image_size=_SAM_IMAGE_SIZE,
            patch_size=PATCH_SIZE,
            width=self.width,
            inner=_MLP_RATIO * self.width,
            layers=self.layers,
            heads=self.heads,
            window=_SAM_WINDOW,
            global_layers=frozenset(self.global_attn_indexes),
            channels=(neck_width, self.downsample_channels[0], output_width),
        )


class ClipSettings(BaseModel):
    width: PositiveInt = 1024
    layers: int = Field(default=24, gt=0, le=MAX_LAYERS)
    heads: PositiveInt = 16
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 14

    def tower(self) -> ClipConfig:
        return ClipConfig(
            prefix="model.vision_model",
            grid=self.image_size // self.patch_size,
            width=self.width,
            inner=_MLP_RATIO * self.width,
            layers=self.layers,
            heads=self.heads,
        )


class Qwen2Settings(BaseModel):
    dim: PositiveInt = 896

    def tower(self, tensors: Tensors) -> Qwen2QueriesConfig:
        stored = StoredSizes(tensors, "model.qwen2_model.model.model")
        key_width = stored.size("layers.0.self_attn.k_proj.weight", published=128)
        return Qwen2QueriesConfig(
            prefix=stored.prefix,
            queries={
                size // PIXELS_PER_TOKEN: f"model.qwen2_model.query_{size}.weight" for size in QUERY_SIZES
            },
            width=self.dim,
            inner=stored.size("layers.0.mlp.gate_proj.weight", published=4864),
            layers=stored.depth("layers.{}.input_layernorm.weight", published=24),
            attention=Heads(self.dim // _QWEN2_HEAD_DIM, key_width // _QWEN2_HEAD_DIM, _QWEN2_HEAD_DIM),
        )


class TowerSettings(BaseModel):
    """Version 1 states SAM and CLIP, and version 2 SAM and Qwen2."""

    sam: SamSettings = Field(default=SamSettings(), alias="sam_vit_b")
    clip: ClipSettings = Field(default=ClipSettings(), alias="clip-l-14-224")
    qwen2: Qwen2Settings = Field(default=Qwen2Settings(), alias="qwen2-0-5b")


class VisionSettings(BaseModel):
    towers: TowerSettings = Field(default=TowerSettings(), alias="width")


class ProjectorSettings(BaseModel):
    projector_type: Literal["linear"] = "linear"


class Settings(BaseModel):
    language_config: LanguageSettings
    vision_config: VisionSettings = VisionSettings()
    projector_config: ProjectorSettings = ProjectorSettings()

    @model_validator(mode="before")
    @classmethod
    def _prefer_the_top_level(cls, config: Any) -> Any:
        """The decoder's settings are there twice. The authors read those at the top level."""
        nested = config.get("language_config") or {}
        if not isinstance(nested, Mapping):
            return config
        top_level = {key: config[key] for key in LanguageSettings.model_fields if key in config}
        return {**config, "language_config": {**nested, **top_level}}
