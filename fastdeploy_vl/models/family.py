"""What a family of models supplies."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.checkpoint.tensors import StoredTensor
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

    def tensors(self) -> dict[str, StoredTensor]:
        """The tensors to load, under the names that the layers ask for."""
        return {
            name: tensor
            for name, tensor in self.checkpoint.tensors.items()
            if not name.startswith(self.unused)
            and not name.endswith((".inv_freq", ".position_ids"))  # old buffers
        }
