"""Reads the tensors of files that `torch.save` wrote, without torch and without running their code.

Such a file is a pickle that describes each tensor as a view of a storage, and the storages' raw bytes,
as entries of a zip archive. A storage is torch's flat buffer of elements, which tensors may share.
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

# A zip entry's header has a signature, and ends with the lengths of the two fields that precede the data.
_ZIP_ENTRY = struct.Struct("<4s22xHH")
_ZIP_ENTRY_SIGNATURE = b"PK\3\4"
_MAX_ELEMENTS = 2**48  # A valid offset, size or stride is below this.


class _Element(NamedTuple):
    """The type of a storage's elements."""

    type_name: str  # This is spelt as in safetensors.
    size: int  # bytes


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
    """A tensor that is a strided view of a storage in the archive."""

    strides: tuple[int, ...]  # in elements

    def _map(self, dtype: DType) -> Array:
        """Maps this tensor alone. One that is not stored row by row is copied."""
        span = _span(self.shape, self.strides)
        if not span:
            return np.zeros(self.shape, dtype)
        mapped = StoredTensor(self.name, (span,), self.type_name, self.path, self.offset).elements()
        byte_strides = [stride * mapped.itemsize for stride in self.strides]
        view: Array = np.ndarray(self.shape, dtype, buffer=mapped.view(np.uint8), strides=byte_strides)
        return np.require(view, requirements=["C_CONTIGUOUS", "ALIGNED"])


def read_pickled(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of a state dict. This reads only the pickle, and checks that the file is whole."""
    if read_bytes(path, 64).startswith(pickle.PROTO):  # The file is a bare pickle, and no zip archive.
        raise CheckpointError(f"{path} is from torch before 1.6: load it in torch, and save it again")
    try:
        state, extents = _zip_layout(path)
        if not isinstance(state, dict):
            raise _Unsupported("holds no dictionary of tensors")
        return {name: _locate_tensor(name, view, path, extents) for name, view in dict.items(state)}
    except _Unsupported as error:
        raise CheckpointError(f"{path} {error}") from None
    except Exception as error:  # A damaged pickle or archive can raise nearly anything.
        cause = brief(str(error) or type(error).__name__)
        raise CheckpointError(f"{path} is truncated or damaged ({cause}): download it again") from None


class _Unsupported(Exception):
    """The file may be whole, but is not one that we read."""


class _Storage(NamedTuple):
    key: str
    element: _Element


class _View(NamedTuple):
    """A tensor's place in its storage. `start` and `strides` count elements."""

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
    """Stands in for torch's `_rebuild_tensor_v2`, and only records where the tensor lies."""
    if flags and any(flags.values()):
        raise _Unsupported(f"has a tensor with the unsupported flags {brief(flags)}")
    return _View(storage, start, shape, strides)


# These stand in for the only callables that a pickle may name.
_BUILDERS: dict[tuple[str, str], Callable[..., object]] = {
    ("collections", "OrderedDict"): _StateDict,
    ("torch._utils", "_rebuild_tensor_v2"): _view,
    ("torch._utils", "_rebuild_parameter"): lambda view, *_: view,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda view, *_: view,
}


class _Unpickler(pickle._Unpickler):
    """An unpickler that imports nothing.

    Its base is the Python class, since the C class allocates whatever a damaged memo index asks for.
    """

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.elements: dict[str, _Element] = {}  # This has each storage's type under its key.

    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and name in _ELEMENTS:
            return _ELEMENTS[name]
        builder = _BUILDERS.get((module, name))
        if builder:
            # The pickle gets a new object, since it can set attributes on what it gets.
            return lambda *args: builder(*args)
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
    """Returns the pickled object, and where each storage's bytes lie in the file."""
    length = path.stat().st_size
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise _Unsupported("is compressed, which torch.save never does: use the file that it wrote")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise _Unsupported("is big-endian, which is unsupported")
        unpickler = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])))
        state = unpickler.load()

        extents = {}
        for key in unpickler.elements:
            entry = entries[f"data/{key}"]
            file.seek(entry.header_offset)
            signature, name_length, extra_length = _ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))
            start = file.tell() + name_length + extra_length
            if signature != _ZIP_ENTRY_SIGNATURE or start + entry.file_size > length:
                raise ValueError(f"storage {key} is not where the archive says")
            extents[key] = range(start, start + entry.file_size)
    return state, extents


def _locate_tensor(name: object, view: object, path: Path, extents: Mapping[str, range]) -> PickledTensor:
    """Checks an entry of the state dict, and returns it as a tensor at its offset in the file."""
    if not isinstance(name, str) or not isinstance(view, _View):
        raise _Unsupported(f"must map names to tensors, but its entry {brief(name)} is something else")
    key, element = view.storage
    start = view.start
    shape = tuple(view.shape)
    strides = tuple(view.strides)
    if not all(type(number) is int and 0 <= number < _MAX_ELEMENTS for number in (start, *shape, *strides)):
        raise ValueError(f"{name} has an invalid shape")
    span = _span(shape, strides)
    if span and (start + span) * element.size > len(extents[key]):
        raise ValueError(f"{name} reaches past its storage")
    offset = extents[key].start + start * element.size
    return PickledTensor(name, shape, element.type_name, path, offset, strides=strides)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Returns how many elements of the storage lie from a view's first to its last."""
    last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return last + 1 if math.prod(shape) else 0
