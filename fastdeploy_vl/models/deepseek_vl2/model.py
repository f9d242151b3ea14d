"""Builds DeepSeek-VL2's image encoder, and joins it with the processor and the decoder."""

import paddle
from paddle import Tensor

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import table_parameter
from fastdeploy_vl.models.deepseek_vl2.config import Settings
from fastdeploy_vl.models.deepseek_vl2.processor import DeepseekVl2Processor
from fastdeploy_vl.models.encoder import TiledEncoder
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.projector import Projector
from fastdeploy_vl.models.siglip import SiglipTower


class DeepseekVl2Encoder(TiledEncoder):
    """Encodes each tile with SigLIP and the projector, and lays the features out as the image's tokens."""

    def __init__(self, placement: Placement, settings: Settings) -> None:
        super().__init__()
        tower = settings.vision_config.tower()
        self.tower = SiglipTower(placement, tower)
        self.projector = Projector(placement, "projector", settings.projector_config, tower.grid)

        # One learned embedding ends each row of a view, and another stands between the two views.
        hidden = settings.language_config.hidden_size
        self.newline = table_parameter(placement, "image_newline", [hidden], placement.activations)
        self.separator = table_parameter(placement, "view_seperator", [hidden], placement.activations)  # sic

    def arrange(self, features: Tensor, **others: Tensor) -> Tensor:
        """Gathers a row for each of the image's tokens, in the `order` that the processor has worked out."""
        # The table's layout must match the processor's NEWLINE_ROW, SEPARATOR_ROW and FIRST_FEATURE_ROW.
        markers = paddle.stack([self.newline, self.separator])
        table = paddle.concat([markers, features])
        return paddle.gather(table, others["order"])


class DeepseekVl2(Family):
    """Supplies the processor, the image encoder and the decoder's config of a DeepSeek-VL2 checkpoint."""

    unused = ("vision.attn_pool.",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.settings = checkpoint.settings(Settings)
        language = self.settings.language_config
        self.decoder = language.decoder("language.model", "language.lm_head", checkpoint.tensors)

    def processor(self) -> DeepseekVl2Processor:
        return DeepseekVl2Processor(self.checkpoint, self.settings)

    def image_encoder(self, placement: Placement) -> DeepseekVl2Encoder:
        return DeepseekVl2Encoder(placement, self.settings)
