"""Builds DeepSeek-VL's image encoder, and joins it with the processor and the decoder."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.decoder_config import MAX_LAYERS
from fastdeploy_vl.models.deepseek_vl.config import Settings
from fastdeploy_vl.models.deepseek_vl.processor import DeepseekVlProcessor, TransformersProcessor
from fastdeploy_vl.models.deepseek_vl.sam import HybridSamTower
from fastdeploy_vl.models.deepseek_vl.towers import Towers
from fastdeploy_vl.models.deepseek_vl.transformers_config import SIGLIP_PREFIX, TransformersSettings
from fastdeploy_vl.models.encoder import TILES_PER_PASS, ImageEncoder, Inputs, scale_pixels
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.projector import Aligner
from fastdeploy_vl.models.siglip import SiglipTower
from fastdeploy_vl.ops import native

# Memory peaks at this many feature maps in SAM's global attention, whose heads `ops.window_attention` widens.
_SAM_PEAK_MAPS = 40


class DeepseekVlEncoder(ImageEncoder):
    """Encodes an image with SigLIP, and with SAM too if the model has both towers.

    Each tower's input is unscaled pixels [1, size, size, 3]. The `high_res` inputs are SAM's.
    """

    fixed_inputs = ("pixels", "scaling", "high_res_pixels", "high_res_scaling")

    def __init__(self, placement: Placement, towers: Towers) -> None:
        super().__init__()
        self.siglip = SiglipTower(placement, towers.siglip)
        self.sam = HybridSamTower(placement, towers.sam) if towers.sam else None
        self.projector = Aligner(placement, towers.aligner, towers.widths)
        self.widths = towers.widths
        if towers.sam:
            map_bytes = towers.sam.grid**2 * towers.sam.width * placement.activations.itemsize
            self.working_bytes = max(self.working_bytes, _SAM_PEAK_MAPS * map_bytes)

    def forward(
        self,
        pixels: Tensor,
        scaling: Tensor,
        high_res_pixels: Tensor | None = None,
        high_res_scaling: Tensor | None = None,
    ) -> Tensor:
        features = self.siglip(scale_pixels(pixels, scaling))
        return self._align(features, high_res_pixels, high_res_scaling)

    def run_tower(self, inputs: Inputs) -> Tensor:
        """Returns the towers' features. Those of two towers stand side by side, SAM's first."""
        features = self.siglip(scale_pixels(inputs["pixels"], inputs["scaling"]))
        if self.sam is None:
            return features
        sam_features = self.sam(scale_pixels(inputs["high_res_pixels"], inputs["high_res_scaling"]))
        return paddle.concat([sam_features, features], axis=1)

    def run_projector(self, features: Tensor, inputs: Inputs) -> Tensor:
        return self.projector(*features.split(self.widths, axis=1))

    def gpu_working_bytes(self, options: Options, context: int) -> int:
        return max(self.working_bytes, TILES_PER_PASS * self.siglip.gpu_bytes_per_tile)

    def images_per_pass(self, inputs: Inputs) -> int:
        return TILES_PER_PASS

    def _encode_whole(self, images: Sequence[Inputs]) -> list[Tensor]:
        """Returns each image's rows. On a GPU, SigLIP takes the images in batches, and SAM one at a time."""
        if not (images and native.gpu_of(images[0]["pixels"])):
            return super()._encode_whole(images)
        encoded = []
        for start in range(0, len(images), TILES_PER_PASS):
            group = images[start : start + TILES_PER_PASS]
            pixels = scale_pixels(paddle.concat([image["pixels"] for image in group]), group[0]["scaling"])
            for image, features in zip(group, self.siglip(pixels).chunk(len(group)), strict=True):
                aligned = self._align(features, image.get("high_res_pixels"), image.get("high_res_scaling"))
                encoded.append(aligned)
        return encoded

    def _align(
        self, features: Tensor, high_res_pixels: Tensor | None, high_res_scaling: Tensor | None
    ) -> Tensor:
        """Projects SigLIP's features, together with SAM's if the model has that tower."""
        if self.sam is None or high_res_pixels is None or high_res_scaling is None:
            return self.projector(features)
        sam_features = self.sam(scale_pixels(high_res_pixels, high_res_scaling))
        return self.projector(sam_features, features)


class DeepseekVl(Family):
    """Interprets a DeepSeek-VL checkpoint in the authors' layout."""

    unused = (
        "vision_model.vision_tower.attn_pool.",
        "vision_model.vision_tower_low.vision_tower.attn_pool.",
        "vision_model.high_layer_norm.",
        "vision_model.low_layer_norm.",
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.settings = checkpoint.settings(Settings)
        # The tensors give the towers' sizes. A checkpoint that is opened only for its processor has none.
        if checkpoint.tensors:
            self.settings.towers(checkpoint.tensors)  # This rejects a bad config at once.
        self.decoder = self.settings.language_config.decoder(
            "language_model.model", "language_model.lm_head", checkpoint.tensors
        )

    @property
    def towers(self) -> Towers:
        return self.settings.towers(self.checkpoint.tensors)

    def processor(self) -> DeepseekVlProcessor:
        return DeepseekVlProcessor(self.checkpoint, self.settings)

    def image_encoder(self, placement: Placement) -> DeepseekVlEncoder:
        return DeepseekVlEncoder(placement, self.towers)

    def tensors(self) -> dict[str, StoredTensor]:
        """Returns the tensors to load, without SigLIP's blocks after `select_layer`."""
        tower = self.towers.siglip
        skipped = tuple(f"{tower.prefix}.blocks.{index}." for index in range(tower.layers, MAX_LAYERS))
        return {name: tensor for name, tensor in super().tensors().items() if not name.startswith(skipped)}


class TransformersDeepseekVl(Family):
    """Interprets a DeepSeek-VL checkpoint in transformers' layout."""

    unused = ("model.vision_model.head.", f"{SIGLIP_PREFIX}.head.")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = checkpoint.settings(TransformersSettings)
        self.towers = settings.towers()
        self.decoder = settings.text_config.decoder(
            "model.language_model", "lm_head", checkpoint.tensors, tied=settings.tie_word_embeddings
        )

    def processor(self) -> TransformersProcessor:
        return TransformersProcessor(self.checkpoint, self.towers)

    def image_encoder(self, placement: Placement) -> DeepseekVlEncoder:
        return DeepseekVlEncoder(placement, self.towers)

    def tensors(self) -> dict[str, StoredTensor]:
        """Returns the tensors to load, with SigLIP's inner `vision_model` level in their names.

        Some versions of transformers save SigLIP without that level.
        """
        tensors = super().tensors()
        if any(name.startswith(SIGLIP_PREFIX) for name in tensors):
            return tensors
        return {
            name.replace("model.vision_model.", f"{SIGLIP_PREFIX}.", 1): tensor
            for name, tensor in tensors.items()
        }
