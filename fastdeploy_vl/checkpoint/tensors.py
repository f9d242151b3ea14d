"""The tensors of a folder of safetensors files."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, PositiveInt
from safetensors import SafetensorError, safe_open

from fastdeploy_vl.checkpoint.files import read_bytes, read_json
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.quantization import WORD, word_rows
from fastdeploy_vl.core.validation import parse

INDEX = "model.safetensors.index.json"
LAYOUT_KEY = "fastdeploy_vl"  # in the metadata of a file that we converted
WORD_TYPE = "I32"
_DTYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}


class Packing(BaseModel):
    bits: Literal[4, 8]
    in_features: PositiveInt


class Layout(BaseModel):
    """The tensors of one file that are not stored as Hugging Face stores them."""

    transposed: list[str] = []
    quantized: dict[str, Packing] = {}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]  # as Hugging Face stores it, whatever the file's layout
    type_name: str
    path: Path
    offset: int
    bits: int | None = None  # if quantized: `shape` is still [out, in], but `read` gives the words
    transposed: bool = False  # the file holds [in, out], and `read` gives a view that is [out, in]

    @property
    def dtype(self) -> DType:
        if self.bits:
            return WORD
        if self.type_name not in _DTYPES:
            raise CheckpointError(
                f"{self.name} is stored as {self.type_name}; supported are {', '.join(_DTYPES)}"
            )
        return _DTYPES[self.type_name]

    def read(self) -> Array:
        """Maps this tensor alone, so that its pages leave the process when the array does."""
        shape = stored_shape(self.shape, self.transposed, self.bits)
        size = math.prod(shape) * self.dtype.itemsize
        try:
            data = np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, size))
        except (OSError, ValueError) as error:  # the file has changed since its header was read
            raise CheckpointError(f"cannot read {self.name} from {self.path}: {error}") from None
        values = data.view(self.dtype).reshape(shape)
        return values.T if self.transposed else values


def stored_shape(shape: tuple[int, ...], transposed: bool, bits: int | None) -> tuple[int, ...]:
    """From Hugging Face's shape to that in a file."""
    if bits:
        return word_rows(shape[1], bits), shape[0]
    return shape[::-1] if transposed else shape


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Reads the headers only, and checks that every file is whole."""
    tensors: dict[str, StoredTensor] = {}
    for tensor in _stored_tensors(folder):
        if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
            raise CheckpointError(f"{tensor.name} is in both {first.path} and {tensor.path.name}")
    return tensors


def _stored_tensors(folder: Path) -> Iterator[StoredTensor]:
    if shards := _shards(folder, "model.safetensors", INDEX, "[!.]*.safetensors"):
        for path in shards:
            yield from read_header(path)
    elif shards := _shards(folder, "pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model*.bin"):
        from fastdeploy_vl.checkpoint.pickled import read_pickled  # which imports this module

        for path in shards:
            yield from read_pickled(path).values()
    else:
        raise CheckpointError(f"{folder} has no weights in the safetensors format, nor pytorch_model.bin")


def _shards(folder: Path, single: str, index: str, pattern: str) -> list[Path]:
    """The single file, else those that the index names, else any that match."""
    if (folder / single).exists():  # wins over a stale index, as in transformers
        return [folder / single]
    if (folder / index).exists():
        files = read_json(folder / index).get("weight_map")
        if not isinstance(files, dict) or not all(
            isinstance(n, str) and Path(n).name == n for n in files.values()
        ):
            raise CheckpointError(f"{folder / index} needs a weight_map that names files of its own folder")
        return [folder / name for name in sorted(set(files.values()))]
    return sorted(folder.glob(pattern))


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
    return found
