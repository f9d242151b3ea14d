"""A family's whole model on the embedded kit."""

from dataclasses import replace

from paddle import Tensor, nn

from fastdeploy_vl.core.quantization import SCHEMES
from fastdeploy_vl.layers.dense import Embedding, Linear
from fastdeploy_vl.layers.embedded import EmbeddedKit
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.decoder import Decoder
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.ops.head import Sketch, columns


class EmbeddedModel(nn.Layer):
    """Its parameters take no memory until they are loaded."""

    def __init__(self, family: Family, placement: Placement, quantization: str | None = None) -> None:
        super().__init__()
        config = family.decoder
        self.config, self.placement = config, placement
        self.image_encoder = family.image_encoder(replace(placement, compact=False))
        table, decoder, head = f"{config.prefix}.embed_tokens", placement, placement
        in_head = config.head == table and placement.panel_width and not quantization
        self.table = None if in_head else Embedding(placement, table, config.vocab_size, config.hidden)
        if quantization:
            scheme = SCHEMES[quantization]
            decoder, head = (
                replace(placement, bits=bits) for bits in (scheme.decoder_bits, scheme.head_bits)
            )
        self.decoder = Decoder(EmbeddedKit(decoder), config)
        self.head = Linear(head, config.hidden, {config.head: config.vocab_size}, bias=False, float_out=True)
        self.has_sketch = placement.narrow and not quantization

    def embed(self, ids: Tensor) -> Tensor:
        return columns(ids, self.head.weight.matrix) if self.table is None else self.table(ids)

    def sketch(self) -> Sketch | None:
        """Of the loaded head."""
        return Sketch.of(self.head.weight.matrix) if self.has_sketch else None
