"""Describes DeepSeek-VL's image encoder, in the same terms for both layouts of its config.json."""

from dataclasses import dataclass

from fastdeploy_vl.models.deepseek_vl.sam import HybridSamConfig
from fastdeploy_vl.models.projector import AlignerConfig
from fastdeploy_vl.models.siglip import SiglipConfig


@dataclass(frozen=True)
class Towers:
    siglip: SiglipConfig
    sam: HybridSamConfig | None
    aligner: AlignerConfig

    @property
    def widths(self) -> list[int]:
        """Returns the widths of the towers' outputs, in the order in which the aligner joins them."""
        if self.sam is None:
            return [self.siglip.width]
        return [self.sam.channels[-1], self.siglip.width]
