"""The authors' config.json. It only names its towers, so their sizes are read from the tensors' shapes."""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, PositiveInt, model_validator

from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.inputs.pixels import Deviations, Means
from fastdeploy_vl.models.decoder_config import LlamaSettings
from fastdeploy_vl.models.deepseek_vl.sam import AUTHORS_NAMES, HybridSamConfig
from fastdeploy_vl.models.deepseek_vl.towers import Towers
from fastdeploy_vl.models.projector import AlignerConfig, layer_names
from fastdeploy_vl.models.siglip import TIMM_NAMES, SiglipConfig
from fastdeploy_vl.models.stored_sizes import StoredSizes
from fastdeploy_vl.ops.dense import Activation


class _SiglipSizes(NamedTuple):
    patch: int
    width: int
    inner: int
    layers: int
    head_dim: int


_LARGE, _SO400M = _SiglipSizes(16, 1024, 4096, 24, 64), _SiglipSizes(14, 1152, 4304, 27, 72)
_SAM_PATCH, _SAM_WINDOW = 16, 14
_SAM_GLOBAL_LAYERS = (2, 5, 8, 11)
_BLOCK_TENSOR = "blocks.{}.attn.qkv.weight"  # Every block of both towers has one.


class TowerSettings(BaseModel):
    image_size: int = Field(default=336, gt=0, le=4096)
    # A tower that has both normalizes its input, after whatever the processor has done.
    pixel_mean: Means | None = None
    pixel_std: Deviations | None = None


class SiglipTowerSettings(TowerSettings):
    model_name: Literal[
        "siglip_large_patch16_384", "siglip_so400m_patch14_384", "siglip_so400m_patch14_224"
    ] = "siglip_large_patch16_384"
    select_layer: int = -2

    @property
    def _published(self) -> _SiglipSizes:
        return _SO400M if "so400m" in self.model_name else _LARGE

    @property
    def grid(self) -> int:
        return self.image_size // self._published.patch

    def tower(self, shapes: StoredSizes) -> SiglipConfig:
        sizes, selected = self._published, self.select_layer
        width, stored = shapes.size("norm.weight", sizes.width), shapes.depth(_BLOCK_TENSOR, sizes.layers)
        # The authors count back from the named tower's end, and save only the blocks that they run.
        full = sizes.layers if width == sizes.width else stored
        layers = min(stored, selected if selected > 0 else full + selected + 1)
        if layers < 1:
            raise CheckpointError(f"select_layer {selected} leaves none of the tower's {full} blocks")
        return SiglipConfig(
            prefix=shapes.prefix,
            names=TIMM_NAMES,
            image_size=self.image_size,
            patch_size=sizes.patch,
            width=width,
            inner=shapes.size("blocks.0.mlp.fc1.weight", sizes.inner),
            layers=layers,
            heads=max(width // sizes.head_dim, 1),
            activation=Activation.GELU,
        )


class SamTowerSettings(TowerSettings):
    model_name: Literal["sam_b_downsample"]
    select_feature: Literal["same", "cls_patch"] = "same"

    def tower(self, shapes: StoredSizes, output_grid: int) -> HybridSamConfig:
        width, layers = shapes.size("patch_embed.proj.weight", 768), shapes.depth(_BLOCK_TENSOR, 12)
        windowed, whole = 2 * _SAM_WINDOW - 1, 2 * (self.image_size // _SAM_PATCH) - 1
        offsets = [
            shapes.size(f"blocks.{index}.attn.rel_pos_h", whole if index in _SAM_GLOBAL_LAYERS else windowed)
            for index in range(layers)
        ]
        return HybridSamConfig(
            prefix=shapes.prefix,
            names=AUTHORS_NAMES,
            image_size=self.image_size,
            patch_size=_SAM_PATCH,
            width=width,
            inner=shapes.size("blocks.0.mlp.lin1.weight", 3072),
            layers=layers,
            heads=max(width // shapes.size("blocks.0.attn.rel_pos_h", 64, axis=1), 1),
            window=_SAM_WINDOW,
            global_layers=frozenset(index for index, rows in enumerate(offsets) if rows != windowed),
            channels=(
                shapes.size("neck.0.weight", 256),
                shapes.size("downsamples.0.weight", 512),
                shapes.size("downsamples.1.weight", 1024),
            ),
            output_grid=output_grid,
        )


class _TwoTowers(BaseModel):
    high_res_cfg: SamTowerSettings
    low_res_cfg: SiglipTowerSettings
    concat_type: Literal["tuple"] = "tuple"


class _SingleVision(BaseModel):
    cls: Literal["CLIPVisionTower"]
    params: SiglipTowerSettings


class _HybridVision(BaseModel):
    cls: Literal["HybridVisionTower"]
    params: _TwoTowers


class _AlignerParams(BaseModel):
    projector_type: Literal["identity", "linear", "mlp_gelu", "low_high_hybrid_split_mlp_gelu"]
    input_dim: PositiveInt
    n_embed: PositiveInt
    depth: int = Field(default=1, gt=0, le=64)

    def aligner(self) -> AlignerConfig:
        kind = self.projector_type
        if kind == "low_high_hybrid_split_mlp_gelu":
            layers = layer_names("aligner", kind, self.depth - 1, first=1)
            return AlignerConfig(self.n_embed, tuple(layers), ("aligner.high_up_proj", "aligner.low_up_proj"))
        layers = layer_names("aligner", kind, 0 if kind == "identity" else self.depth)
        return AlignerConfig(self.n_embed, tuple(layers))


class _AlignerSettings(BaseModel):
    cls: Literal["MlpProjector"] = "MlpProjector"
    params: _AlignerParams


class Settings(BaseModel):
    language_config: LlamaSettings = LlamaSettings()
    vision_config: Annotated[_SingleVision | _HybridVision, Field(discriminator="cls")]
    aligner_config: _AlignerSettings

    @model_validator(mode="after")
    def _parts_fit(self) -> "Settings":
        params = self.aligner_config.params
        aligner = params.aligner()
        if bool(aligner.halves) != (self.sam is not None):
            raise ValueError("HybridVisionTower and low_high_hybrid_split_mlp_gelu go only with each other")
        output = params.input_dim if params.projector_type == "identity" else params.n_embed
        if output != self.language_config.hidden_size or (aligner.halves and output % 2):
            raise ValueError("aligner_config must lead to the decoder's hidden_size")
        return self

    @property
    def siglip(self) -> SiglipTowerSettings:
        params = self.vision_config.params
        return params.low_res_cfg if isinstance(params, _TwoTowers) else params

    @property
    def sam(self) -> SamTowerSettings | None:
        params = self.vision_config.params
        return params.high_res_cfg if isinstance(params, _TwoTowers) else None

    def towers(self, tensors: Mapping[str, StoredTensor]) -> Towers:
        prefix = "vision_model.vision_tower_low.vision_tower" if self.sam else "vision_model.vision_tower"
        siglip = self.siglip.tower(StoredSizes(tensors, prefix))
        high = StoredSizes(tensors, "vision_model.vision_tower_high.vision_tower")
        params = self.aligner_config.params
        towers = Towers(siglip, self.sam.tower(high, siglip.grid) if self.sam else None, params.aligner())
        if set(towers.widths) != {params.input_dim}:
            raise CheckpointError(
                f"aligner_config has input_dim {params.input_dim}, but the towers' widths are {towers.widths}"
            )
        return towers
