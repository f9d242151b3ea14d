"""Lists the tensors of a folder, from whichever files hold its weights."""

from collections.abc import Iterator
from pathlib import Path

from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.checkpoint.pickled import read_pickled
from fastdeploy_vl.checkpoint.tensors import INDEX, StoredTensor, read_header
from fastdeploy_vl.core.errors import CheckpointError


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors by name. This reads only the headers, and checks that every file is whole."""
    tensors: dict[str, StoredTensor] = {}
    for tensor in _stored_tensors(folder):
        first = tensors.setdefault(tensor.name, tensor)
        if first is not tensor:
            raise CheckpointError(f"{tensor.name} is in both {first.path} and {tensor.path.name}")
    return tensors


def _stored_tensors(folder: Path) -> Iterator[StoredTensor]:
    """Yields the tensors of the safetensors files, or else of torch's pickles."""
    shards = _shards(folder, "model.safetensors", INDEX, "[!.]*.safetensors")
    if shards:
        for path in shards:
            yield from read_header(path)
        return

    shards = _shards(folder, "pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model*.bin")
    if not shards:
        raise CheckpointError(f"{folder} has no weights in the safetensors format, nor pytorch_model.bin")
    for path in shards:
        yield from read_pickled(path).values()


def _shards(folder: Path, single: str, index: str, pattern: str) -> list[Path]:
    """Returns the single file, or else the files that the index names, or else any that match the pattern."""
    if (folder / single).exists():  # It wins over a stale index, as in transformers.
        return [folder / single]
    if (folder / index).exists():
        weight_map = read_json(folder / index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(map(_is_file_name, weight_map.values())):
            raise CheckpointError(f"{folder / index} needs a weight_map that names files of its own folder")
        return [folder / name for name in sorted(set(weight_map.values()))]
    return sorted(folder.glob(pattern))


def _is_file_name(name: object) -> bool:
    """Tells whether this is a name without any folder."""
    return isinstance(name, str) and Path(name).name == name
