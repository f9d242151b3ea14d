"""A family's whole model on the embedded kit."""

from paddle import nn

from fastdeploy_vl.layers.dense import Embedding, Linear
from fastdeploy_vl.layers.embedded import EmbeddedKit
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.decoder import Decoder
from fastdeploy_vl.models.family import Family


class EmbeddedModel(nn.Layer):
    """Its parameters take no memory until they are loaded."""

    def __init__(self, family: Family, placement: Placement) -> None:
        super().__init__()
        config = family.decoder
        self.config, self.placement = config, placement
        self.image_encoder = family.image_encoder(placement)
        self.embed = Embedding(placement, f"{config.prefix}.embed_tokens", config.vocab_size, config.hidden)
        self.decoder = Decoder(EmbeddedKit(placement), config)
        self.head = Linear(placement, config.hidden, {config.head: config.vocab_size}, bias=False)
