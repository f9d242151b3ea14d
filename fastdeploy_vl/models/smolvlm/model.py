"""Builds SmolVLM's image encoder, and joins it with the processor and the decoder."""

from paddle import Tensor

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.layers.dense import Linear
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.encoder import TiledEncoder
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.siglip import SiglipTower
from fastdeploy_vl.models.smolvlm.config import Settings
from fastdeploy_vl.models.smolvlm.processor import SmolVlmProcessor
from fastdeploy_vl.models.vit import patchify


class SmolVlmEncoder(TiledEncoder):
    """Encodes each tile with SigLIP, joins neighbouring features (pixel shuffle), and projects them."""

    def __init__(self, placement: Placement, settings: Settings) -> None:
        super().__init__()
        tower = settings.vision_config.tower("model.vision_model")
        self.merge = settings.scale_factor
        self.map_shape = [-1, tower.grid, tower.grid, tower.width]
        self.tower = SiglipTower(placement, tower)
        widths = {"model.connector.modality_projection.proj": settings.text_config.hidden_size}
        self.projector = Linear(placement, tower.width * self.merge**2, widths, bias=False)

    def project(self, features: Tensor) -> Tensor:
        merged = patchify(features.reshape(self.map_shape), self.merge)
        return self.projector(merged)


class SmolVlm(Family):
    """Supplies the processor, the image encoder and the decoder's config of an Idefics3 checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.settings = checkpoint.settings(Settings)
        self.decoder = self.settings.text_config.decoder(
            "model.text_model", "lm_head", checkpoint.tensors, tied=self.settings.tie_word_embeddings
        )

    def processor(self) -> SmolVlmProcessor:
        return SmolVlmProcessor(self.checkpoint, self.settings)

    def image_encoder(self, placement: Placement) -> SmolVlmEncoder:
        return SmolVlmEncoder(placement, self.settings)
