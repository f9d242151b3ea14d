"""Digests that tell models apart. Weights are hashed once, and then known by their files' sizes and times."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fastdeploy_vl.checkpoint import checksums
from fastdeploy_vl.checkpoint.prequantized.base import PrequantizedTensor
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.progress import progress_bar

_ABOUT_THE_SAVING = ("_name_or_path", "transformers_version")  # keys of config.json


def model_identity(checkpoint: Checkpoint, quantization: str | None) -> str:
    """Covers the config, the tokenizer and its like, every byte of the weights, and their quantization."""
    tensors = checkpoint.tensors.values()
    weights = _remembered("files", _files_of(tensors), _hash_files)
    others = [checksums.digest_of(path) for path in checkpoint.processor_files()]
    # Another tool's settings may lie in a file of their own, so the config does not cover them.
    encodings = sorted({tensor.encoding for tensor in tensors if isinstance(tensor, PrequantizedTensor)})
    return _digest(_config(checkpoint), others, weights, quantization, *encodings)


def encoder_identity(checkpoint: Checkpoint, tensors: Mapping[str, StoredTensor]) -> bytes:
    """Covers the config and the values of `tensors`, so it stays the same when a model is converted.

    Of a tensor that another tool quantized, it covers the stored codes and scales. Converting changes those.
    """

    def hash_values(_paths: Iterable[Path]) -> str:
        digest = hashlib.sha256()
        for name in sorted(tensors):
            for values in tensors[name].stored_arrays():
                digest.update(np.ascontiguousarray(values).view(np.uint8).data)
        return digest.hexdigest()

    types = {name: tensor.encoding for name, tensor in tensors.items()}
    values = _remembered(types, _files_of(tensors.values()), hash_values)
    return bytes.fromhex(_digest(_config(checkpoint), types, values))


def with_adapter(identity: str, adapter_digest: str) -> str:
    return _digest(identity, adapter_digest) if adapter_digest else identity


def note_written(folder: Path) -> None:
    """Spares a folder that has just been written its hashing. Later, its checksums vouch for nothing."""
    digests, weights = checksums.read(folder), sorted(folder.glob("*.safetensors"))
    _remembered("files", weights, lambda paths: _digest([digests[path.name] for path in paths]))


def _files_of(tensors: Iterable[StoredTensor]) -> list[Path]:
    return sorted({member.path for tensor in tensors for member in tensor.members})


def _config(checkpoint: Checkpoint) -> dict[str, object]:
    return {key: value for key, value in checkpoint.config.items() if key not in _ABOUT_THE_SAVING}


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _remembered(subject: object, paths: list[Path], compute: Callable[[list[Path]], str]) -> str:
    """The time of a file's last change counts too, since no program can set that one back."""
    record = host.cache_folder() / "digests" / _digest(subject, list(map(os.path.realpath, paths)))
    try:
        stamp = _digest([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)])
        with contextlib.suppress(OSError, ValueError):
            if known := re.fullmatch(f"{stamp} ([0-9a-f]{{64}})", record.read_text()):
                return known[1]
        digest = compute(paths)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from None
    with contextlib.suppress(OSError):  # a read-only cache only means hashing at every start
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{stamp} {digest}")
    return digest


def _hash_files(paths: list[Path]) -> str:
    held = {path: _held_digest(path) for path in paths}
    size = sum(os.path.getsize(path) for path in paths if not held[path])
    if not size:
        return _digest(list(held.values()))
    with progress_bar("Hashing the weights (first use only)", size) as advance, ThreadPoolExecutor() as pool:
        return _digest(list(pool.map(lambda path: held[path] or checksums.digest_of(path, advance), paths)))


def _held_digest(path: Path) -> str | None:
    """From the hub's cache, unless the file has changed since it was put there."""
    real = path.resolve()
    if path.is_symlink() and real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        link = path.parent / os.readlink(path)  # a prepared folder links to the hub's link
        linked_at = (link if link.is_symlink() else path).lstat().st_mtime_ns
        return real.name if real.stat().st_mtime_ns <= linked_at else None
    return None
