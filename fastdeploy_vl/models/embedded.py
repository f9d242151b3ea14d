"""Assembles a family's whole model from the layers of our own runtime, the embedded kit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from paddle import Tensor, nn

from fastdeploy_vl.core.quantization import SCHEMES
from fastdeploy_vl.layers.dense import Embedding, Linear
from fastdeploy_vl.layers.embedded import EmbeddedKit
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.decoder import Decoder
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.ops.head import columns


class Stage(NamedTuple):
    """A pipeline stage: consecutive layers of the decoder, on one device.

    The first also has the tower and the embedding, and the last has the final norm and the head.
    """

    placement: Placement
    layers: range
    is_last: bool

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0


class EmbeddedModel(nn.Layer):
    """Holds the image encoder, embedding, decoder and LM head. Parameters take no memory until loaded."""

    def __init__(
        self,
        family: Family,
        placement: Placement,
        quantization: str | None = None,
        stages: Sequence[Stage] = (),
    ) -> None:
        """`placement` is the first stage's. By default that stage has all layers."""
        super().__init__()
        config = family.decoder
        self.config = config
        self.placement = placement
        self.stages = tuple(stages) or (Stage(placement, range(config.layers), is_last=True),)
        self.image_encoder = family.image_encoder(replace(placement, compact=False))

        # A tied embedding is read from the LM head's panels. Only the CPU has panels, and there all stages
        # share one memory. A GPU has a table of its own.
        table = f"{config.prefix}.embed_tokens"
        head_has_table = config.head == table and bool(placement.panel_width) and not quantization
        self.table = None if head_has_table else Embedding(placement, table, config.vocab_size, config.hidden)

        scheme = SCHEMES[quantization] if quantization else None
        kits: list[EmbeddedKit] = []
        for stage in self.stages:
            stage_placement = stage.placement
            if scheme:
                stage_placement = replace(stage_placement, bits=scheme.decoder_bits)
            kits += [EmbeddedKit(stage_placement)] * len(stage.layers)
        self.decoder = Decoder(kits[-1], config, kits)

        head_placement = self.stages[-1].placement
        if scheme:
            head_placement = replace(head_placement, bits=scheme.head_bits)
        self.head = Linear(
            head_placement, config.hidden, {config.head: config.vocab_size}, bias=False, float_out=True
        )

    def parts_before_layers(self) -> list[nn.Layer]:
        return [self.image_encoder] if self.table is None else [self.image_encoder, self.table]

    def parts_after_layers(self) -> list[nn.Layer]:
        return [self.decoder.norm, self.head]

    def parts_of(self, stage: Stage) -> list[nn.Layer]:
        """Returns the parts of the model that a stage holds on its device."""
        parts = list(self.decoder.layers)[stage.layers.start : stage.layers.stop]
        if stage.is_first:
            parts += self.parts_before_layers()
        if stage.is_last:
            parts += self.parts_after_layers()
        return parts

    def embed(self, ids: Tensor) -> Tensor:
        """Returns the embeddings [tokens, hidden] of token ids."""
        if self.table is None:
            return columns(ids, self.head.weight.matrix)
        return self.table(ids)
