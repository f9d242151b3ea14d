"""Adapts SAM to DeepSeek-VL, with a second neck on an early block, and a map resized to SigLIP's grid."""

from dataclasses import dataclass

from paddle import Tensor

from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import table_parameter
from fastdeploy_vl.models.resizing import linear_weights, resize_square
from fastdeploy_vl.models.sam import DOWNSAMPLING, MAX_GRID, SamConfig, SamNames, SamNeck, SamTower


@dataclass(frozen=True, kw_only=True)
class HybridSamNames(SamNames):
    early_neck: str
    early_weight: str


AUTHORS_NAMES = HybridSamNames(
    downsamples=("downsamples.0", "downsamples.1"), early_neck="neck_hd", early_weight="hd_alpha_downsamples"
)
TRANSFORMERS_NAMES = HybridSamNames(
    patches="high_res_vision_model.vision_encoder.patch_embed.projection",
    positions="high_res_vision_model.vision_encoder.pos_embed",
    blocks="high_res_vision_model.vision_encoder.layers",
    norms=("layer_norm1", "layer_norm2"),
    neck="high_res_vision_model.vision_encoder.neck",
    early_neck="high_res_vision_neck",
    neck_layers=("conv1", "layer_norm1", "conv2", "layer_norm2"),
    early_weight="high_res_vision_alpha",
    downsamples=("high_res_vision_proj.conv1", "high_res_vision_proj.conv2"),
)


@dataclass(frozen=True, kw_only=True)
class HybridSamConfig(SamConfig):
    names: HybridSamNames
    output_grid: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_grid > MAX_GRID:
            raise CheckpointError(f"with SAM, a grid or a window has at most {MAX_GRID} patches a side")


class HybridSamTower(SamTower):
    """Turns scaled pixels [1, size, size, 3] into features [output_grid * output_grid, channels[-1]]."""

    def __init__(self, placement: Placement, config: HybridSamConfig) -> None:
        super().__init__(placement, config)
        self.early_block = min(config.global_layers)
        self.early_neck = SamNeck(placement, config, config.names.early_neck)
        self.early_weight = table_parameter(placement, f"{config.prefix}.{config.names.early_weight}", [1])
        self.resized_side = DOWNSAMPLING * config.output_grid

    def forward(self, pixels: Tensor) -> Tensor:
        side = self.config.grid
        x = self.embed(pixels)
        for index, block in enumerate(self.blocks):
            x = block(x, side)
            if index == self.early_block:
                early = self.early_neck(x, side)
        # All that follows is linear, so the two branches go through it as their sum.
        both = self.neck(x, side).astype("float32") + early.astype("float32") * self.early_weight
        resized = resize_square(both, linear_weights(side, self.resized_side))
        return self.downsample(resized.astype(x.dtype), self.resized_side)
