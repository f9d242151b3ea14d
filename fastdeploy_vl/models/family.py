"""What a family of models supplies."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from fastdeploy_vl.checkpoint.identity import encoder_identity
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.encoder import ImageEncoder


class Family(ABC):
    """One checkpoint, understood. Constructing it reads the config, and no weights."""

    unused: ClassVar[tuple[str, ...]] = ()  # prefixes of tensors that are stored but never run
    decoder: DecoderConfig

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @abstractmethod
    def processor(self) -> Processor[Any]: ...

    @abstractmethod
    def image_encoder(self, placement: Placement) -> ImageEncoder: ...

    def canonical_name(self, name: str) -> str:
        """What the layers call a stored tensor, for families whose checkpoints vary."""
        return name

    def tensors(self) -> dict[str, StoredTensor]:
        """The tensors to load, under the names that the layers ask for."""
        tensors: dict[str, StoredTensor] = {}
        for stored_name, tensor in self.checkpoint.tensors.items():
            name = self.canonical_name(stored_name)
            if name.startswith(self.unused) or name.endswith((".inv_freq", ".position_ids")):  # old buffers
                continue
            if tensors.setdefault(name, tensor) is not tensor:
                raise CheckpointError(f"the checkpoint has both {tensors[name].name} and {stored_name}")
        return tensors

    def encoder_identity(self) -> bytes:
        """Of the config, the tower and the projector."""
        decoder = f"{self.decoder.prefix}.", f"{self.decoder.head}."
        own = {name: tensor for name, tensor in self.tensors().items() if not name.startswith(decoder)}
        return encoder_identity(self.checkpoint, own)
