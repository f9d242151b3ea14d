"""Reads the sizes that a config.json leaves out from the shapes of the tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.models.decoder_config import MAX_LAYERS


@dataclass(frozen=True)
class StoredSizes:
    """A tower's tensors. Where one is absent the published size stands in, and loading reports it."""

    tensors: Mapping[str, StoredTensor]
    prefix: str

    def size(self, name: str, published: int, axis: int = 0) -> int:
        """Returns the length of one axis of a tensor."""
        tensor = self.tensors.get(f"{self.prefix}.{name}")
        if tensor is None or len(tensor.shape) <= axis:
            return published
        return tensor.shape[axis] or published

    def depth(self, name: str, published: int) -> int:
        """Counts the blocks by a tensor that each has. `name` has {} in place of the block's number."""
        numbers = range(MAX_LAYERS)
        stored = [number for number in numbers if f"{self.prefix}.{name.format(number)}" in self.tensors]
        return stored[-1] + 1 if stored else published
