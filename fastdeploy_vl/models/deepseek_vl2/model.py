"""DeepSeek-VL2's image encoder and its place among the families."""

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
    def __init__(self, placement: Placement, settings: Settings) -> None:
        super().__init__()
        tower, hidden = settings.vision_config.tower(), settings.language_config.hidden_size
        self.tower = SiglipTower(placement, tower)
        self.projector = Projector(placement, "projector", settings.projector_config, tower.grid)
        self.newline = table_parameter(placement, "image_newline", [hidden], placement.activations)
        self.separator = table_parameter(placement, "view_seperator", [hidden], placement.activations)  # sic

    def arrange(self, features: Tensor, **others: Tensor) -> Tensor:
        table = paddle.concat([paddle.stack([self.newline, self.separator]), features])
        return paddle.gather(table, others["order"])


class DeepseekVl2(Family):
    unused = ("vision.attn_pool.",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.settings = checkpoint.settings(Settings)
        self.decoder = self.settings.language_config.decoder(
            "language.model", "language.lm_head", checkpoint.tensors
        )

    def processor(self) -> DeepseekVl2Processor:
        return DeepseekVl2Processor(self.checkpoint, self.settings)

    def image_encoder(self, placement: Placement) -> DeepseekVl2Encoder:
        return DeepseekVl2Encoder(placement, self.settings)
