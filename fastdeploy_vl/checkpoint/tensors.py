"""Describes the tensors in a safetensors file, and maps each into memory when it is read.

A quantized matrix stores each weight as a small integer, its code. In our own format, which
`core.quantization` describes, the codes and their scales are packed into int32 words.
"""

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
LAYOUT_KEY = "fastdeploy_vl"  # A file that we converted has its `Layout` under this key of its metadata.
_LENGTH_BYTES = 8  # A safetensors file begins with its header's length, in this many bytes.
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
    """Says how a matrix that we quantized is packed into int32 words."""

    bits: Literal[4, 8]
    in_features: PositiveInt


class Layout(BaseModel):
    """Names the tensors of one file that are not stored as Hugging Face stores them."""

    transposed: list[str] = []
    quantized: dict[str, Packing] = {}
    source_bits: dict[str, Literal[4, 8]] = {}  # This keeps each tensor's `StoredTensor.source_bits`.


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place and layout in a file. It holds no values."""

    name: str
    shape: tuple[int, ...]  # This is the shape that Hugging Face stores, whatever the file's layout.
    type_name: str  # This is safetensors' name of the type, such as "BF16".
    path: Path
    offset: int
    # This is set if we quantized the matrix. `shape` is still [out, in], but `read` gives the packed words.
    bits: int | None = None
    # If this is set, the file holds [in, out], and `read` gives a view that is [out, in].
    transposed: bool = False
    # If another tool, such as GPTQ, quantized these values, it kept this many bits. They may now be floats.
    source_bits: int | None = None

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
        """Tells whether `words(4)` keeps the stored codes, and so rounds no weight again."""
        return self.bits == 4

    @property
    def members(self) -> tuple["StoredTensor", ...]:
        """The tensors in files that its values are made from, such as codes and scales."""
        return (self,)

    @property
    def encoding(self) -> str:
        """A name for how the bytes of `members` are decoded, which goes into a checkpoint's hash."""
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
        """Quantizes some of the matrix's rows, and returns their packed words."""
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
        except (OSError, ValueError) as error:  # The file has changed since its header was read.
            raise CheckpointError(f"cannot read {self.name} from {self.path}: {error}") from None
        values = data.view(dtype).reshape(shape)
        return values.T if self.transposed else values


def stored_shape(shape: tuple[int, ...], transposed: bool, bits: int | None) -> tuple[int, ...]:
    """Returns the shape in a file of a tensor that has `shape` at Hugging Face."""
    if bits:
        return word_rows(shape[1], bits), shape[0]
    return shape[::-1] if transposed else shape


def read_header(path: Path) -> list[StoredTensor]:
    """Returns the tensors of a safetensors file, and checks that the file is whole."""
    first_bytes = read_bytes(path, 64)  # These are enough to recognize a Git LFS pointer.
    data_start = _LENGTH_BYTES + int.from_bytes(first_bytes[:_LENGTH_BYTES], "little")
    try:
        with safe_open(path, "numpy"):  # This validates the header against the file's length.
            header = json.loads(read_bytes(path, data_start)[_LENGTH_BYTES:])
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}): download it again") from None
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in header.items():
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = StoredTensor(name, tuple(entry["shape"]), entry["dtype"], path, offset)
    if LAYOUT_KEY in metadata:
        layout = _parse_layout(metadata[LAYOUT_KEY], path)
        tensors |= _apply_layout(tensors, layout, path)
    return list(tensors.values())


def _parse_layout(text: str, path: Path) -> Layout:
    try:
        values: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"the layout in {path} is not valid JSON: {error}") from None
    return parse(Layout, values, f"the layout in {path}", CheckpointError)


def _apply_layout(tensors: dict[str, StoredTensor], layout: Layout, path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors that the layout names, with Hugging Face's shapes."""
    found = {}
    for name in [*layout.transposed, *layout.quantized]:
        if name not in tensors or len(tensors[name].shape) != 2:
            raise CheckpointError(f"the layout in {path} names {name}, which is not one of its matrices")
        tensor = tensors[name]
        rows, columns = tensor.shape
        packing = layout.quantized.get(name)
        if packing is None:
            found[name] = replace(tensor, shape=(columns, rows), transposed=True)
        elif tensor.type_name == WORD_TYPE and rows == word_rows(packing.in_features, packing.bits):
            found[name] = replace(tensor, shape=(columns, packing.in_features), bits=packing.bits)
        else:
            raise CheckpointError(f"the layout in {path} does not fit the words of {name}")
    for name, source_bits in layout.source_bits.items():
        if name not in tensors:
            raise CheckpointError(f"the layout in {path} names {name}, which is not one of its tensors")
        found[name] = replace(found.get(name, tensors[name]), source_bits=source_bits)
    return found
