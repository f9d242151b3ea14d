"""Divides tensors among safetensors files (shards), and gives each file's bytes one tensor at a time.

The safetensors library is not used for this, since it needs a whole file's tensors in memory.
"""

import json
import math
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from fastdeploy_vl.checkpoint.tensors import (
    LAYOUT_KEY,
    WORD_TYPE,
    Layout,
    StoredTensor,
    stored_shape,
)
from fastdeploy_vl.core import host
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.quantization import WORD

SHARD_BYTES = 4 << 30
_MAX_THREADS = 8
_TILE = 256  # A square with this many elements on a side is transposed within the CPU's cache.
_PENDING_PER_THREAD = 2  # Beyond this many entries for each thread, `stream` submits no more.


@dataclass(frozen=True)
class Entry:
    """A tensor as it is to be written."""

    name: str
    source: StoredTensor
    transposed: bool = False  # The matrix is written as [in, out], instead of Hugging Face's [out, in].
    bits: int | None = None  # The matrix is quantized to this many bits, and packed into int32 words.

    @property
    def shape(self) -> tuple[int, ...]:
        return stored_shape(self.source.shape, self.transposed, self.bits)

    @property
    def itemsize(self) -> int:
        return (WORD if self.bits else self.source.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def source_bytes(self) -> int:
        """The size of the source tensor as it is read."""
        source = self.source
        return math.prod(stored_shape(source.shape, False, source.bits)) * source.dtype.itemsize

    def data(self) -> Array:
        """Returns the tensor's bytes as they go into the file."""
        if self.bits:
            values = self.source.words(self.bits)
        elif self.transposed:
            values = self.source.read().T
        else:
            values = self.source.read()
        return _contiguous(values).reshape(-1).view(np.uint8)


def _contiguous(values: Array) -> Array:
    """Returns the values in row-major order. A transposed matrix is copied tile by tile."""
    if values.flags.c_contiguous or values.ndim != 2:
        return np.ascontiguousarray(values)
    values = values.view(f"u{values.itemsize}")  # NumPy copies its own types faster than bfloat16.
    copy = np.empty(values.shape, values.dtype)
    for column in range(0, values.shape[1], _TILE):
        for row in range(0, len(values), _TILE):
            tile = np.s_[row : row + _TILE, column : column + _TILE]
            copy[tile] = values[tile]
    return copy


def plan_shards(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Returns the entries of each shard by its file name.

    Wider types come first in a file, which keeps every tensor aligned.
    """
    shards: list[list[Entry]] = [[]]
    size = 0
    for entry in entries:
        if size and size + entry.nbytes > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(entry)
        size += entry.nbytes

    planned = {}
    for number, shard in enumerate(shards, 1):
        planned[_shard_name(number, len(shards))] = sorted(shard, key=lambda entry: -entry.itemsize)
    return planned


def _shard_name(number: int, count: int) -> str:
    if count == 1:
        return "model.safetensors"
    return f"model-{number:05}-of-{count:05}.safetensors"


def index(shards: Mapping[str, Sequence[Entry]]) -> dict[str, object]:
    """Returns the contents of model.safetensors.index.json."""
    return {
        "metadata": {"total_size": sum(entry.nbytes for shard in shards.values() for entry in shard)},
        "weight_map": {entry.name: file for file, shard in shards.items() for entry in shard},
    }


def layout_metadata(entries: Sequence[Entry]) -> dict[str, str]:
    """Returns the metadata from which our reader restores Hugging Face's shapes of these tensors."""
    fields: dict[str, object] = {
        "transposed": [entry.name for entry in entries if entry.transposed and not entry.bits],
        "quantized": {
            entry.name: {"bits": entry.bits, "in_features": entry.source.shape[1]}
            for entry in entries
            if entry.bits
        },
    }
    source_bits = {entry.name: entry.source.source_bits for entry in entries if entry.source.source_bits}
    if source_bits:
        fields["source_bits"] = source_bits
    layout = Layout.model_validate(fields)
    return {"format": "pd", LAYOUT_KEY: layout.model_dump_json(exclude_unset=True)}


def header(entries: Sequence[Entry], metadata: Mapping[str, str]) -> bytes:
    """Returns the start of a safetensors file: the header's length in 8 bytes, and its JSON."""
    fields: dict[str, object] = {"__metadata__": dict(metadata)}
    start = 0
    for entry in entries:
        fields[entry.name] = {
            "dtype": WORD_TYPE if entry.bits else entry.source.type_name,
            "shape": entry.shape,
            "data_offsets": [start, start + entry.nbytes],
        }
        start += entry.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # The padding aligns the data to 8 bytes.
    return len(text).to_bytes(8, "little") + text


def stream(entries: Sequence[Entry], budget: int) -> Generator[tuple[Entry, Array], None, None]:
    """Yields each entry with its data, in order.

    Threads work ahead on sources of at most `budget` bytes in all. The caller must drop an entry's data
    before it asks for the next, since the budget no longer counts it.
    """
    pending: deque[tuple[Entry, Future[Array]]] = deque()
    threads = min(host.usable_cores(), _MAX_THREADS)
    pool = ThreadPoolExecutor(threads)

    def take_oldest() -> tuple[Entry, Array]:
        entry, future = pending.popleft()
        return entry, future.result()

    def has_room_for(entry: Entry) -> bool:
        if len(pending) > _PENDING_PER_THREAD * threads:
            return False
        pending_bytes = sum(held.source_bytes for held, _ in pending)
        return pending_bytes + entry.source_bytes <= budget

    try:
        for entry in entries:
            while pending and not has_room_for(entry):
                yield take_oldest()
            pending.append((entry, pool.submit(entry.data)))
        while pending:
            yield take_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
