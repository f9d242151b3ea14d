"""The tensors of a folder, from whichever files hold its weights."""

from collections.abc import Iterator
from pathlib import Path

from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.checkpoint.pickled import read_pickled
from fastdeploy_vl.checkpoint.tensors import INDEX, StoredTensor, read_header
from fastdeploy_vl.core.errors import CheckpointError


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
