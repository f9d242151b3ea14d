"""The tensors of files that `torch.save` wrote, read without torch and without running their code.

Such a file is a pickle that describes each tensor as a view of a storage, and the storages' raw bytes,
as entries of a zip archive.
"""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastdeploy_vl.checkpoint.files import read_bytes
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core.dtypes import Array, DType
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.validation import brief

_ZIP_ENTRY = struct.Struct("<4s22xHH")  # the signature, and the lengths of the two fields before the data


class _Element(NamedTuple):
    type_name: str  # as safetensors spells it
    size: int


_ELEMENTS = {
    "DoubleStorage": _Element("F64", 8),
    "FloatStorage": _Element("F32", 4),
    "HalfStorage": _Element("F16", 2),
    "BFloat16Storage": _Element("BF16", 2),
    "LongStorage": _Element("I64", 8),
    "IntStorage": _Element("I32", 4),
    "ShortStorage": _Element("I16", 2),
    "CharStorage": _Element("I8", 1),
    "ByteStorage": _Element("U8", 1),
    "BoolStorage": _Element("BOOL", 1),
}


@dataclass(frozen=True, kw_only=True)
class PickledTensor(StoredTensor):
    strides: tuple[int, ...]  # in elements

    def _map(self, dtype: DType) -> Array:
        """Maps this tensor alone. One that is not stored row by row is copied."""
        if not (span := _span(self.shape, self.strides)):
            return np.zeros(self.shape, dtype)
        mapped = StoredTensor(self.name, (span,), self.type_name, self.path, self.offset).elements()
        steps = [step * mapped.itemsize for step in self.strides]
        return np.require(
            np.ndarray(self.shape, dtype, mapped.view(np.uint8), 0, steps), requirements=["C", "A"]
        )


def read_pickled(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a state dict. Reads the pickle only, and checks that the file is whole."""
    if read_bytes(path, 64).startswith(pickle.PROTO):
        raise CheckpointError(f"{path} is from torch before 1.6: load it in torch, and save it again")
    try:
        state, extents = _zip_layout(path)
        if not isinstance(state, dict):
            raise _Unsupported("holds no dictionary of tensors")
        return {name: _located(name, view, path, extents) for name, view in dict.items(state)}
    except _Unsupported as error:
        raise CheckpointError(f"{path} {error}") from None
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        cause = brief(str(error) or type(error).__name__)
        raise CheckpointError(f"{path} is truncated or damaged ({cause}): download it again") from None


class _Unsupported(Exception):
    """The file may be whole, but is not one that we read."""


class _Storage(NamedTuple):
    key: str
    element: _Element


class _View(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StateDict(dict[Any, Any]):
    def __setstate__(self, state: object) -> None:
        """Drops the versions that torch notes for each module."""


def _view(
    storage: _Storage,
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool = False,
    hooks: object = None,
    flags: Mapping[str, bool] | None = None,
) -> _View:
    if flags and any(flags.values()):
        raise _Unsupported(f"has a tensor with the unsupported flags {brief(flags)}")
    return _View(storage, start, shape, strides)


_BUILDERS: dict[tuple[str, str], Callable[..., object]] = {
    ("collections", "OrderedDict"): _StateDict,
    ("torch._utils", "_rebuild_tensor_v2"): _view,
    ("torch._utils", "_rebuild_parameter"): lambda view, *_: view,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda view, *_: view,
}


class _Unpickler(pickle._Unpickler):
    """Imports nothing. In Python, since the C class allocates whatever a damaged memo index asks for."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.elements: dict[str, _Element] = {}  # by storage key

    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and name in _ELEMENTS:
            return _ELEMENTS[name]
        if builder := _BUILDERS.get((module, name)):
            return lambda *args: builder(*args)  # a new object, since a pickle can set attributes on it
        raise _Unsupported(
            f"refers to {brief(f'{module}.{name}')}, but only plain tensors are read and no code is run"
        )

    def persistent_load(self, pid: Any) -> _Storage:
        kind, element, key, _device, _count = pid
        if kind != "storage" or not isinstance(element, _Element):
            raise _Unsupported("has a storage of an unsupported kind")
        self.elements[key] = element
        return _Storage(key, element)


def _zip_layout(path: Path) -> tuple[object, dict[str, range]]:
    """The pickled object, and where each storage's bytes lie in the file."""
    length = path.stat().st_size
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise _Unsupported("is compressed, which torch.save never does: use the file that it wrote")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise _Unsupported("is big-endian, which is unsupported")
        unpickler = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])))
        state, extents = unpickler.load(), {}
        for key in unpickler.elements:
            entry = entries[f"data/{key}"]
            file.seek(entry.header_offset)
            signature, *skipped = _ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))
            start = file.tell() + sum(skipped)
            if signature != b"PK\3\4" or start + entry.file_size > length:
                raise ValueError(f"storage {key} is not where the archive says")
            extents[key] = range(start, start + entry.file_size)
    return state, extents


def _located(name: object, view: object, path: Path, extents: Mapping[str, range]) -> PickledTensor:
    if not isinstance(name, str) or not isinstance(view, _View):
        raise _Unsupported(f"must map names to tensors, but its entry {brief(name)} is something else")
    (key, element), start, shape, strides = view.storage, view.start, tuple(view.shape), tuple(view.strides)
    if not all(type(number) is int and 0 <= number < 2**48 for number in (start, *shape, *strides)):
        raise ValueError(f"{name} has an invalid shape")
    span = _span(shape, strides)
    if span and (start + span) * element.size > len(extents[key]):
        raise ValueError(f"{name} reaches past its storage")
    offset = extents[key].start + start * element.size
    return PickledTensor(name, shape, element.type_name, path, offset, strides=strides)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from a view's first to its last."""
    last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return last + 1 if math.prod(shape) else 0
