"""Defines PaddleOCR-VL's image encoder and its `Family`."""

from dataclasses import replace

import paddle
from paddle import Tensor

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.encoder import Inputs, scale_pixels
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.native_resolution import PackingEncoder, PatchMerger
from fastdeploy_vl.models.paddleocr_vl.config import Settings, VisionSettings
from fastdeploy_vl.models.paddleocr_vl.processor import PaddleOcrVlProcessor
from fastdeploy_vl.models.siglip import SiglipTower
from fastdeploy_vl.ops.strides import contiguous


class PaddleOcrVlEncoder(PackingEncoder):
    def __init__(self, placement: Placement, vision: VisionSettings, hidden: int) -> None:
        super().__init__(
            placement, vision.hidden_size, vision.intermediate_size, vision.spatial_merge_size**2
        )
        self.patch_size = vision.patch_size
        self.tower = SiglipTower(placement, vision.tower("visual.vision_model"))
        names = [f"mlp_AR.{name}" for name in ("pre_norm", "linear_1", "linear_2")]
        self.projector = PatchMerger(placement, names, vision.hidden_size, self.merged, hidden, 1e-5)

    def forward(
        self,
        patches: Tensor,
        scaling: Tensor,
        cos_sin: Tensor,
        cu_seqlens: Tensor,
        corners: Tensor,
        corner_weights: Tensor,
    ) -> Tensor:
        inputs = {
            "patches": patches,
            "scaling": scaling,
            "cos_sin": cos_sin,
            "cu_seqlens": cu_seqlens,
            "corners": corners,
            "corner_weights": corner_weights,
        }
        return self.projector(self.run_tower(inputs))

    def run_tower(self, inputs: Inputs) -> Tensor:
        positions = self._interpolated_positions(inputs["corners"], inputs["corner_weights"])
        pixels = scale_pixels(inputs["patches"], inputs["scaling"]).flatten(1)
        return self.tower.encode_patches(pixels, positions, inputs["cu_seqlens"], inputs["cos_sin"])

    def _interpolated_positions(self, corners: Tensor, weights: Tensor) -> Tensor:
        """Returns each patch's position embedding: the weighted sum of four rows of the table."""
        table = self.tower.positions.astype("float32")
        return sum(
            paddle.gather(table, corners[:, corner]) * contiguous(weights[:, corner : corner + 1])
            for corner in range(4)
        )


class PaddleOcrVl(Family):
    unused = ("visual.vision_model.head.", "visual.vision_model.embeddings.packing_position_embedding.")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = checkpoint.settings(Settings)
        self.vision = settings.vision_config
        bias = bool(settings.use_bias)
        decoder = settings.decoder("model", "lm_head", checkpoint.tensors)
        self.decoder = replace(decoder, qkv_bias=bias, out_bias=bias, mlp_bias=bias)

    def processor(self) -> PaddleOcrVlProcessor:
        return PaddleOcrVlProcessor(self.checkpoint, self.vision)

    def image_encoder(self, placement: Placement) -> PaddleOcrVlEncoder:
        return PaddleOcrVlEncoder(placement, self.vision, self.decoder.hidden)
