"""Reads the authors' config.json. It only names its towers, so their sizes come from the tensors' shapes.

Where a tensor is missing, the size of the authors' published model stands in for it.
"""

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


# These are the sizes of the published towers.
_SIGLIP_LARGE = _SiglipSizes(patch=16, width=1024, inner=4096, layers=24, head_dim=64)
_SIGLIP_SO400M = _SiglipSizes(patch=14, width=1152, inner=4304, layers=27, head_dim=72)
_SAM_PATCH = 16
_SAM_WINDOW = 14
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
    select_layer: int = -2  # The features come from this block. The first is 1, and the last is -1.

    @property
    def _published(self) -> _SiglipSizes:
        return _SIGLIP_SO400M if "so400m" in self.model_name else _SIGLIP_LARGE

    @property
    def grid(self) -> int:
        return self.image_size // self._published.patch

    def tower(self, shapes: StoredSizes) -> SiglipConfig:
        published = self._published
        width = shapes.size("norm.weight", published.width)
        return SiglipConfig(
            prefix=shapes.prefix,
            names=TIMM_NAMES,
            image_size=self.image_size,
            patch_size=published.patch,
            width=width,
            inner=shapes.size("blocks.0.mlp.fc1.weight", published.inner),
            layers=self._layers_to_run(shapes, width),
            heads=max(width // published.head_dim, 1),
            activation=Activation.GELU,
        )

    def _layers_to_run(self, shapes: StoredSizes, width: int) -> int:
        """Returns the number of blocks up to `select_layer`."""
        published = self._published
        stored_depth = shapes.depth(_BLOCK_TENSOR, published.layers)
        # The authors count back from the named tower's end, and save only the blocks that they run.
        full_depth = published.layers if width == published.width else stored_depth
        selected = self.select_layer
        selected_depth = selected if selected > 0 else full_depth + selected + 1
        layers = min(stored_depth, selected_depth)
        if layers < 1:
            raise CheckpointError(f"select_layer {selected} leaves none of the tower's {full_depth} blocks")
        return layers


class SamTowerSettings(TowerSettings):
    model_name: Literal["sam_b_downsample"]
    select_feature: Literal["same", "cls_patch"] = "same"

    def tower(self, shapes: StoredSizes, output_grid: int) -> HybridSamConfig:
        width = shapes.size("patch_embed.proj.weight", published=768)
        layers = shapes.depth(_BLOCK_TENSOR, published=12)
        head_dim = shapes.size("blocks.0.attn.rel_pos_h", published=64, axis=1)
        return HybridSamConfig(
            prefix=shapes.prefix,
            names=AUTHORS_NAMES,
            image_size=self.image_size,
            patch_size=_SAM_PATCH,
            width=width,
            inner=shapes.size("blocks.0.mlp.lin1.weight", published=3072),
            layers=layers,
            heads=max(width // head_dim, 1),
            window=_SAM_WINDOW,
            global_layers=self._global_layers(shapes, layers),
            channels=(
                shapes.size("neck.0.weight", published=256),
                shapes.size("downsamples.0.weight", published=512),
                shapes.size("downsamples.1.weight", published=1024),
            ),
            output_grid=output_grid,
        )

    def _global_layers(self, shapes: StoredSizes, layers: int) -> frozenset[int]:
        """Finds the blocks with global attention, whose tables of relative positions do not fit a window."""
        # A table has a row for each offset between two patches.
        window_rows = 2 * _SAM_WINDOW - 1
        global_rows = 2 * (self.image_size // _SAM_PATCH) - 1
        global_layers = []
        for index in range(layers):
            published_rows = global_rows if index in _SAM_GLOBAL_LAYERS else window_rows
            if shapes.size(f"blocks.{index}.attn.rel_pos_h", published_rows) != window_rows:
                global_layers.append(index)
        return frozenset(global_layers)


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
            # The first layer is split into a half for each tower. `layers` then begins with an activation.
            layers = layer_names("aligner", kind, self.depth - 1, first=1)
            halves = "aligner.high_up_proj", "aligner.low_up_proj"
            return AlignerConfig(self.n_embed, tuple(layers), halves)
        depth = 0 if kind == "identity" else self.depth
        layers = layer_names("aligner", kind, depth)
        return AlignerConfig(self.n_embed, tuple(layers))


class _AlignerSettings(BaseModel):
    cls: Literal["MlpProjector"] = "MlpProjector"
    params: _AlignerParams


class Settings(BaseModel):
    """Holds the whole config.json."""

    language_config: LlamaSettings = LlamaSettings()
    vision_config: Annotated[_SingleVision | _HybridVision, Field(discriminator="cls")]
    aligner_config: _AlignerSettings

    @model_validator(mode="after")
    def _check_aligner(self) -> "Settings":
        params = self.aligner_config.params
        joins_two_towers = bool(params.aligner().halves)
        has_two_towers = self.sam is not None
        if joins_two_towers != has_two_towers:
            raise ValueError("HybridVisionTower and low_high_hybrid_split_mlp_gelu go only with each other")
        output_width = params.input_dim if params.projector_type == "identity" else params.n_embed
        if output_width != self.language_config.hidden_size or (joins_two_towers and output_width % 2):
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
        """Returns the encoder's config, with the sizes that the checkpoint's tensors have."""
        if self.sam is None:
            siglip = self.siglip.tower(StoredSizes(tensors, "vision_model.vision_tower"))
            sam = None
        else:
            siglip = self.siglip.tower(StoredSizes(tensors, "vision_model.vision_tower_low.vision_tower"))
            sam_sizes = StoredSizes(tensors, "vision_model.vision_tower_high.vision_tower")
            sam = self.sam.tower(sam_sizes, siglip.grid)
        params = self.aligner_config.params
        towers = Towers(siglip, sam, params.aligner())
        if set(towers.widths) != {params.input_dim}:
            raise CheckpointError(
                f"aligner_config has input_dim {params.input_dim}, but the towers' widths are {towers.widths}"
            )
        return towers
