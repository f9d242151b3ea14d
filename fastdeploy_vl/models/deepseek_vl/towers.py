"""What both layouts of DeepSeek-VL's config.json come down to."""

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
        """Of the towers' outputs, in the order in which the aligner joins them."""
        return [self.sam.channels[-1], self.siglip.width] if self.sam else [self.siglip.width]
