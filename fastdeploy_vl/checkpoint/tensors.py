"""The tensors of a folder of safetensors files."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from fastdeploy_vl.checkpoint.files import read_bytes, read_json
from fastdeploy_vl.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from fastdeploy_vl.errors import CheckpointError

INDEX = "model.safetensors.index.json"
_DTYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    type_name: str
    path: Path
    offset: int
    bits: int | None = None  # if quantized: `shape` is still [out, in], but `read` gives the words

    @property
    def dtype(self) -> DType:
        if self.type_name not in _DTYPES:
            raise CheckpointError(
                f"{self.name} is stored as {self.type_name}; supported are {', '.join(_DTYPES)}"
            )
        return _DTYPES[self.type_name]

    def read(self) -> Array:
        """Maps this tensor alone, so that its pages leave the process when the array does."""
        size = math.prod(self.shape) * self.dtype.itemsize
        return (
            np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, size))
            .view(self.dtype)
            .reshape(self.shape)
        )


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Reads the headers only, and checks that every file is whole."""
    tensors: dict[str, StoredTensor] = {}
    for path in _shards(folder):
        for tensor in _read_header(path):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(f"{tensor.name} is in both {first.path} and {path.name}")
    return tensors


def _shards(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():  # wins over a stale index, as in transformers
        return [folder / "model.safetensors"]
    if (folder / INDEX).exists():
        files = read_json(folder / INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(
            isinstance(n, str) and Path(n).name == n for n in files.values()
        ):
            raise CheckpointError(f"{folder / INDEX} needs a weight_map that names files of its own folder")
        return [folder / name for name in sorted(set(files.values()))]
    if shards := sorted(folder.glob("[!.]*.safetensors")):
        return shards
    raise CheckpointError(f"{folder} has no weights in the safetensors format")


def _read_header(path: Path) -> list[StoredTensor]:
    start = 8 + int.from_bytes(read_bytes(path, 64)[:8], "little")
    try:
        with safe_open(path, "numpy"):  # validates the header against the file's length
            header = json.loads(read_bytes(path, start)[8:])
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}): download it again") from None
    header.pop("__metadata__", None)
    return [
        StoredTensor(name, tuple(entry["shape"]), entry["dtype"], path, start + entry["data_offsets"][0])
        for name, entry in header.items()
    ]
