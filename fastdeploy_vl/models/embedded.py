"""A family's whole model on the embedded kit."""

from dataclasses import replace

from paddle import nn

from fastdeploy_vl.core.quantization import SCHEMES
from fastdeploy_vl.layers.dense import Embedding, Linear
from fastdeploy_vl.layers.embedded import EmbeddedKit
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.decoder import Decoder
from fastdeploy_vl.models.family import Family


class EmbeddedModel(nn.Layer):
    """Its parameters take no memory until they are loaded."""

    def __init__(self, family: Family, placement: Placement, quantization: str | None = None) -> None:
        super().__init__()
        config = family.decoder
        self.config, self.placement = config, placement
        self.image_encoder = family.image_encoder(replace(placement, mix_rows=True, compact=False))
        self.embed = Embedding(placement, f"{config.prefix}.embed_tokens", config.vocab_size, config.hidden)
        decoder = head = placement
        if quantization:
            scheme = SCHEMES[quantization]
            decoder, head = (
                replace(placement, bits=bits) for bits in (scheme.decoder_bits, scheme.head_bits)
            )
        self.decoder = Decoder(EmbeddedKit(decoder), config)
        self.head = Linear(head, config.hidden, {config.head: config.vocab_size}, bias=False, float_out=True)
