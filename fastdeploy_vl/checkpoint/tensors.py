"""A stored tensor, and the header of a safetensors file."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np
from pydantic import BaseModel, PositiveInt
from safetensors import SafetensorError, safe_open

from fastdeploy_vl.checkpoint.files import read_bytes
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.quantization import WORD, dequantize, quantize, word_rows
from fastdeploy_vl.core.validation import parse

INDEX = "model.safetensors.index.json"
LAYOUT_KEY = "fastdeploy_vl"  # in the metadata of a file that we converted
WORD_TYPE = "I32"
FP8_TYPE = "F8_E4M3"
FLOAT_TYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
# The others occur only in what another tool has quantized.
ELEMENT_TYPES: dict[str, DType] = FLOAT_TYPES | {
    FP8_TYPE: np.dtype(ml_dtypes.float8_e4m3fn),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    WORD_TYPE: WORD,
    "I64": np.dtype(np.int64),
}


class Packing(BaseModel):
    bits: Literal[4, 8]
    in_features: PositiveInt


class Layout(BaseModel):
    """The tensors of one file that are not stored as Hugging Face stores them."""

    transposed: list[str] = []
    quantized: dict[str, Packing] = {}
    source_bits: dict[str, Literal[4, 8]] = {}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]  # as Hugging Face stores it, whatever the file's layout
    type_name: str
    path: Path
    offset: int
    bits: int | None = None  # if quantized: `shape` is still [out, in], but `read` gives the words
    transposed: bool = False  # the file holds [in, out], and `read` gives a view that is [out, in]
    source_bits: int | None = None  # if another tool has quantized these values, however they are stored now

    @property
    def dtype(self) -> DType:
        if self.bits:
            return WORD
        if self.type_name not in FLOAT_TYPES:
            raise CheckpointError(
                f"{self.name} is stored as {self.type_name}; supported are {', '.join(FLOAT_TYPES)}"
            )
        return FLOAT_TYPES[self.type_name]

    @property
    def has_4_bit_codes(self) -> bool:
        """Whether `words(4)` keeps the stored codes, and so rounds no weight again."""
        return self.bits == 4

    @property
    def members(self) -> tuple["StoredTensor", ...]:
        """The tensors in files that its values are made from, such as codes and scales."""
        return (self,)

    @property
    def encoding(self) -> str:
        """Tells apart the ways in which the bytes of `members` can be read."""
        return self.type_name

    def read(self) -> Array:
        """Gives its floats, or its words if it has `bits`."""
        return self._map(self.dtype)

    def stored_arrays(self) -> list[Array]:
        """Maps each of `members`, and decodes nothing."""
        return [self.read()]

    def elements(self) -> Array:
        """Gives what the file holds, for any of `ELEMENT_TYPES`."""
        if self.type_name not in ELEMENT_TYPES:
            raise CheckpointError(f"{self.name} is stored as {self.type_name}, which is unsupported")
        return self._map(ELEMENT_TYPES[self.type_name])

    def floats(self, dtype: DType) -> Array:
        """Decodes a quantized matrix to `dtype`. Any other tensor is left in its type, which saves a copy."""
        if self.bits:
            return dequantize(self.read(), self.shape[1], self.bits, dtype)
        return self.read()

    def words(self, bits: int) -> Array:
        """Gives a matrix in the format of `core.quantization`."""
        if self.bits == bits:
            return self.read()
        return self.quantized(self.floats(FLOAT32), bits)

    def quantized(self, rows: Array, bits: int) -> Array:
        """Gives the words of some of its rows."""
        try:
            return quantize(rows, bits)
        except ValueError as error:
            raise CheckpointError(f"{self.name} cannot be quantized: {error}") from None

    def _map(self, dtype: DType) -> Array:
        """Maps this tensor alone, so that its pages leave the process when the array does."""
        shape = stored_shape(self.shape, self.transposed, self.bits)
        size = math.prod(shape) * dtype.itemsize
        try:
            data = np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, size))
        except (OSError, ValueError) as error:  # the file has changed since its header was read
            raise CheckpointError(f"cannot read {self.name} from {self.path}: {error}") from None
        values = data.view(dtype).reshape(shape)
        return values.T if self.transposed else values


def stored_shape(shape: tuple[int, ...], transposed: bool, bits: int | None) -> tuple[int, ...]:
    """From Hugging Face's shape to that in a file."""
    if bits:
        return word_rows(shape[1], bits), shape[0]
    return shape[::-1] if transposed else shape


def read_header(path: Path) -> list[StoredTensor]:
    start = 8 + int.from_bytes(read_bytes(path, 64)[:8], "little")
    try:
        with safe_open(path, "numpy"):  # validates the header against the file's length
            header = json.loads(read_bytes(path, start)[8:])
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}): download it again") from None
    metadata = header.pop("__metadata__", None) or {}
    tensors = {
        name: StoredTensor(
            name, tuple(entry["shape"]), entry["dtype"], path, start + entry["data_offsets"][0]
        )
        for name, entry in header.items()
    }
    if LAYOUT_KEY in metadata:
        tensors |= _laid_out(tensors, _parse_layout(metadata[LAYOUT_KEY], path), path)
    return list(tensors.values())


def _parse_layout(text: str, path: Path) -> Layout:
    try:
        values: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"the layout in {path} is not valid JSON: {error}") from None
    return parse(Layout, values, f"the layout in {path}", CheckpointError)


def _laid_out(tensors: dict[str, StoredTensor], layout: Layout, path: Path) -> dict[str, StoredTensor]:
    """The tensors that the layout names, with Hugging Face's shapes."""
    found = {}
    for name in [*layout.transposed, *layout.quantized]:
        if name not in tensors or len(tensors[name].shape) != 2:
            raise CheckpointError(f"the layout in {path} names {name}, which is not one of its matrices")
        tensor, (rows, columns) = tensors[name], tensors[name].shape
        if (packing := layout.quantized.get(name)) is None:
            found[name] = replace(tensor, shape=(columns, rows), transposed=True)
        elif (tensor.type_name, rows) == (WORD_TYPE, word_rows(packing.in_features, packing.bits)):
            found[name] = replace(tensor, shape=(columns, packing.in_features), bits=packing.bits)
        else:
            raise CheckpointError(f"the layout in {path} does not fit the words of {name}")
    for name, source_bits in layout.source_bits.items():
        if name not in tensors:
            raise CheckpointError(f"the layout in {path} names {name}, which is not one of its tensors")
        found[name] = replace(found.get(name, tensors[name]), source_bits=source_bits)
    return found
