"""Computes digests that tell models apart.

Weights are hashed once, and then recognized by their files' sizes and times.
"""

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

# These keys of config.json only say how the model was saved.
_IGNORED_CONFIG_KEYS = ("_name_or_path", "transformers_version")
_SHA256_PATTERN = "[0-9a-f]{64}"


def model_identity(checkpoint: Checkpoint, quantization: str | None) -> str:
    """Returns a digest of the config, the processor's files, all weights, and their quantization."""
    tensors = checkpoint.tensors.values()
    weights_digest = _cached_digest("files", _files_of(tensors), _hash_files)
    processor_digests = [checksums.digest_of(path) for path in checkpoint.processor_files()]
    # Another tool's settings may lie in a file of their own, so the config does not cover them.
    encodings = sorted({tensor.encoding for tensor in tensors if isinstance(tensor, PrequantizedTensor)})
    return _digest(_config(checkpoint), processor_digests, weights_digest, quantization, *encodings)


def encoder_identity(checkpoint: Checkpoint, tensors: Mapping[str, StoredTensor]) -> bytes:
    """Returns a digest of the config and the values of `tensors`, so a converted model has the same one.

    A tensor that another tool quantized counts by its stored codes and scales. Converting changes those.
    """

    def hash_values(_paths: Iterable[Path]) -> str:
        digest = hashlib.sha256()
        for name in sorted(tensors):
            for values in tensors[name].stored_arrays():
                digest.update(np.ascontiguousarray(values).view(np.uint8).data)
        return digest.hexdigest()

    encodings = {name: tensor.encoding for name, tensor in tensors.items()}
    values_digest = _cached_digest(encodings, _files_of(tensors.values()), hash_values)
    return bytes.fromhex(_digest(_config(checkpoint), encodings, values_digest))


def with_adapter(identity: str, adapter_digest: str) -> str:
    """Returns the identity of a model with an adapter. An empty digest stands for no adapter."""
    return _digest(identity, adapter_digest) if adapter_digest else identity


def note_written(folder: Path) -> None:
    """Caches the digest of a folder that has just been written, so that its weights need no hashing.

    The digest comes from the folder's checksums. Those vouch for nothing later, when files may have changed.
    """
    digests = checksums.read(folder)
    weight_files = sorted(folder.glob("*.safetensors"))

    def from_checksums(paths: list[Path]) -> str:
        return _digest([digests[path.name] for path in paths])

    _cached_digest("files", weight_files, from_checksums)


def _files_of(tensors: Iterable[StoredTensor]) -> list[Path]:
    return sorted({member.path for tensor in tensors for member in tensor.members})


def _config(checkpoint: Checkpoint) -> dict[str, object]:
    return {key: value for key, value in checkpoint.config.items() if key not in _IGNORED_CONFIG_KEYS}


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _cached_digest(subject: object, paths: list[Path], compute: Callable[[list[Path]], str]) -> str:
    """Returns `compute(paths)`, from a record on disk if the files have not changed since it was made.

    `subject` tells apart the digests that are taken of the same files.
    """
    real_paths = [os.path.realpath(path) for path in paths]
    record = host.cache_folder() / "digests" / _digest(subject, real_paths)
    try:
        stamp = _stamp(paths)
        with contextlib.suppress(OSError, ValueError):
            known = re.fullmatch(f"{stamp} ({_SHA256_PATTERN})", record.read_text())
            if known:
                return known[1]
        digest = compute(paths)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from None
    with contextlib.suppress(OSError):  # A read-only cache only means hashing at every start.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{stamp} {digest}")
    return digest


def _stamp(paths: list[Path]) -> str:
    """Returns a digest of the files' sizes and times. The ctime counts, since no program can set it back."""
    stats = [os.stat(path) for path in paths]
    return _digest([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])


def _hash_files(paths: list[Path]) -> str:
    """Returns a digest of the files' contents. It reads only those whose SHA-256 the hub does not give."""
    known = {path: _digest_from_hub_cache(path) for path in paths}
    unknown_bytes = sum(os.path.getsize(path) for path in paths if not known[path])
    if not unknown_bytes:
        return _digest(list(known.values()))
    with (
        progress_bar("Hashing the weights (first use only)", unknown_bytes) as advance,
        ThreadPoolExecutor() as pool,
    ):

        def file_digest(path: Path) -> str:
            return known[path] or checksums.digest_of(path, advance)

        return _digest(list(pool.map(file_digest, paths)))


def _digest_from_hub_cache(path: Path) -> str | None:
    """Returns the SHA-256 that names a blob in the hub's cache, unless the file has changed since."""
    blob = path.resolve()
    if not (path.is_symlink() and blob.parent.name == "blobs" and re.fullmatch(_SHA256_PATTERN, blob.name)):
        return None
    # A prepared folder links to the hub's link, whose time is that of the download.
    target = path.parent / os.readlink(path)
    hub_link = target if target.is_symlink() else path
    linked_at = hub_link.lstat().st_mtime_ns
    if blob.stat().st_mtime_ns > linked_at:
        return None
    return blob.name
