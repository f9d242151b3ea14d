"""Holds what all formats share: a matrix that is decoded block by block, and the checks of its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdeploy_vl.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from fastdeploy_vl.core import quantization
from fastdeploy_vl.core.dtypes import FLOAT32, Array, DType
from fastdeploy_vl.core.errors import CheckpointError

_BLOCK_WEIGHTS = 1 << 19  # Decoding this many at once bounds the temporaries to a few megabytes.
_BLOCK_ALIGNMENT = 8  # A block's outputs are a multiple of this, since AWQ packs this many into a word.


@dataclass(frozen=True, kw_only=True)
class PrequantizedTensor(StoredTensor, ABC):
    """An [out, in] matrix that another tool quantized. `type_name` is the float type that `read` gives."""

    @abstractmethod
    def decoded_blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yields each of `row_blocks` with its weights in float32."""

    def row_blocks(self) -> Iterator[slice]:
        outputs, inputs = self.shape
        step = max(_BLOCK_WEIGHTS // inputs // _BLOCK_ALIGNMENT, 1) * _BLOCK_ALIGNMENT
        for first in range(0, outputs, step):
            yield slice(first, min(first + step, outputs))

    def read(self) -> Array:
        return self.floats(self.dtype)

    def stored_arrays(self) -> list[Array]:
        return [member.elements() for member in self.members]

    def floats(self, dtype: DType) -> Array:
        values = np.empty(self.shape, dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            for rows, block in self.decoded_blocks():
                values[rows] = block
                if not np.isfinite(values[rows]).all():
                    raise CheckpointError(
                        f"{self.name} is damaged: it decodes to values that are not finite in {dtype.name}"
                    )
        return values

    def words(self, bits: int) -> Array:
        words = self.empty_words(bits)
        with np.errstate(over="ignore", invalid="ignore"):
            for rows, block in self.decoded_blocks():
                words[:, rows] = self.quantized(block, bits)
        return words

    def empty_words(self, bits: int) -> Array:
        outputs, inputs = self.shape
        return np.empty((quantization.word_rows(inputs, bits), outputs), quantization.WORD)


def finite_floats(tensor: StoredTensor) -> Array:
    """Reads scales or their like as float32."""
    values = tensor.read().astype(FLOAT32)
    if not np.isfinite(values).all():
        raise CheckpointError(f"{tensor.name} is damaged: it holds values that are not finite")
    return values


class Module:
    """Takes the stored tensors of one linear layer out of a checkpoint's, and checks each."""

    def __init__(self, prefix: str, tensors: dict[str, StoredTensor], float_type: str) -> None:
        self.prefix = prefix
        self._tensors = tensors
        self._float_type = float_type

    def peek(self, suffix: str) -> StoredTensor | None:
        return self._tensors.get(f"{self.prefix}.{suffix}")

    def take(
        self, suffix: str, types: Collection[str] = FLOAT_TYPES, shape: tuple[int | None, ...] | None = None
    ) -> StoredTensor:
        """Removes a tensor, checks its type and shape, and returns it. None in `shape` is any size but 0."""
        name = f"{self.prefix}.{suffix}"
        if name not in self._tensors:
            raise CheckpointError(f"the checkpoint lacks {name}, which its quantization needs")
        tensor = self._tensors.pop(name)
        if tensor.type_name not in types:
            raise CheckpointError(
                f"{name} is stored as {tensor.type_name}, but its quantization needs {' or '.join(types)}"
            )
        if shape is not None and not _fits(tensor.shape, shape):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise CheckpointError(
                f"{name} has shape {list(tensor.shape)}, but its quantization needs [{wanted}]"
            )
        return tensor

    def weight_fields(self, codes: StoredTensor, shape: tuple[int, int], source_bits: int) -> dict[str, Any]:
        """Gives the fields of `StoredTensor` for the layer's decoded weight."""
        return {
            "name": f"{self.prefix}.weight",
            "shape": shape,
            "type_name": self._float_type,
            "path": codes.path,
            "offset": codes.offset,
            "source_bits": source_bits,
        }


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    if len(shape) != len(wanted) or 0 in shape:
        return False
    return all(expected in (None, size) for size, expected in zip(shape, wanted, strict=True))
