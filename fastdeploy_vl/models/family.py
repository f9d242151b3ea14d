"""Defines what each family of models must supply."""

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
    """Interprets one checkpoint. Constructing it reads the config, and no weights."""

    unused: ClassVar[tuple[str, ...]] = ()  # Tensors with these prefixes are stored but never run.
    decoder: DecoderConfig

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @abstractmethod
    def processor(self) -> Processor[Any]:
        """Builds the processor, which turns messages and images into the model's inputs."""

    @abstractmethod
    def image_encoder(self, placement: Placement) -> ImageEncoder:
        """Builds the image encoder, without loading its weights."""

    def canonical_name(self, name: str) -> str:
        """Returns the layers' name for a stored tensor. A family whose checkpoints vary overrides this."""
        return name

    def tensors(self) -> dict[str, StoredTensor]:
        """Returns the tensors to load, under the names that the layers ask for."""
        tensors: dict[str, StoredTensor] = {}
        for stored_name, tensor in self.checkpoint.tensors.items():
            name = self.canonical_name(stored_name)
            is_old_buffer = name.endswith((".inv_freq", ".position_ids"))
            if name.startswith(self.unused) or is_old_buffer:
                continue
            existing = tensors.setdefault(name, tensor)
            if existing is not tensor:
                raise CheckpointError(f"the checkpoint has both {existing.name} and {stored_name}")
        return tensors

    def encoder_identity(self) -> bytes:
        """Returns a digest of the config, the tower and the projector."""
        decoder_prefixes = f"{self.decoder.prefix}.", f"{self.decoder.head}."
        encoder_tensors = {
            name: tensor for name, tensor in self.tensors().items() if not name.startswith(decoder_prefixes)
        }
        return encoder_identity(self.checkpoint, encoder_tensors)
