"""Defines the `Family` of DeepSeek-OCR and that of DeepSeek-OCR-2."""

from fastdeploy_vl.checkpoint.identity import encoder_identity
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.deepseek_ocr.config import Settings
from fastdeploy_vl.models.deepseek_ocr.encoder import DeepseekOcr2Encoder, DeepseekOcrEncoder, ViewsEncoder
from fastdeploy_vl.models.deepseek_ocr.processor import DeepseekOcr2Processor, DeepseekOcrProcessor
from fastdeploy_vl.models.family import Family

_DECODER_PREFIXES = ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")


class DeepseekOcr(Family):
    unused = ("model.vision_model.embeddings.patch_embedding.",)  # SAM's features take the patches' place.

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = checkpoint.settings(Settings)
        self.towers = settings.vision_config.towers
        self.decoder = settings.language_config.decoder("model", "lm_head", checkpoint.tensors)

    def processor(self) -> DeepseekOcrProcessor:
        return DeepseekOcrProcessor(self.checkpoint)

    def image_encoder(self, placement: Placement) -> ViewsEncoder:
        clip = self.towers.clip.tower()
        sam = self.towers.sam.tower(self.checkpoint.tensors, output_width=clip.width)
        return DeepseekOcrEncoder(placement, sam, clip, self.decoder.hidden)

    def encoder_identity(self) -> bytes:
        """The towers' names share the decoder's prefix, so the decoder is told by its parts."""
        own = {
            name: tensor for name, tensor in self.tensors().items() if not name.startswith(_DECODER_PREFIXES)
        }
        return encoder_identity(self.checkpoint, own)


class DeepseekOcr2(DeepseekOcr):
    def processor(self) -> DeepseekOcr2Processor:
        return DeepseekOcr2Processor(self.checkpoint)

    def image_encoder(self, placement: Placement) -> ViewsEncoder:
        qwen2 = self.towers.qwen2.tower(self.checkpoint.tensors)
        sam = self.towers.sam.tower(self.checkpoint.tensors, output_width=qwen2.width)
        return DeepseekOcr2Encoder(placement, sam, qwen2, self.decoder.hidden)
