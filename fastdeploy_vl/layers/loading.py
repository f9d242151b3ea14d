"""Streams a checkpoint into a model's parameters."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from paddle import Tensor, nn

from fastdeploy_vl.checkpoint.prequantized.assembly import is_added_bias
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core import host
from fastdeploy_vl.core.arrays import aligned_zeros, release_pages
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.progress import progress_bar
from fastdeploy_vl.layers.weights import MatrixLoader, WeightLoader

_CHUNK_BYTES = 64 << 20
_CACHE_LINE = 64  # bytes
# Each thread maps one tensor at a time, which on the CPU adds to the peak of memory.
_CPU_THREADS = 4
_GPU_THREADS = 8
_MAX_LISTED_NAMES = 3  # in an error message


def _own_parameters(model: nn.Layer) -> list[Tensor]:
    """Returns the parameters of our layers. A model may also hold FastDeploy's."""
    return [
        parameter
        for parameter in model.parameters()
        if isinstance(getattr(parameter, "weight_loader", None), WeightLoader)
    ]


def expected_shapes(model: nn.Layer) -> dict[str, tuple[int, ...]]:
    """Returns the names and shapes of the checkpoint tensors that a model needs."""
    return {
        part.name: part.shape
        for parameter in _own_parameters(model)
        for part in parameter.weight_loader.parts
    }


def matrix_bits(model: nn.Layer) -> dict[str, int | None]:
    """Returns the bits that the model quantizes each [out, in] tensor to, if it reads it only as a matrix.

    That leaves out an embedding table that is also the head.
    """
    loaders = [parameter.weight_loader for parameter in _own_parameters(model)]
    tables = {
        part.name for loader in loaders if not isinstance(loader, MatrixLoader) for part in loader.parts
    }
    return {
        part.name: loader.layout.bits
        for loader in loaders
        for part in loader.parts
        if len(part.shape) == 2 and part.name not in tables
    }


def weight_bytes(model: nn.Layer) -> int:
    return sum(parameter.weight_loader.nbytes for parameter in _own_parameters(model))


def check_tensors(model: nn.Layer, tensors: Mapping[str, StoredTensor]) -> None:
    """Raises unless the checkpoint holds exactly what the model needs."""
    check_shapes(expected_shapes(model), tensors)
    if any(tensor.source_bits for tensor in tensors.values()):
        return  # Another tool, such as GPTQ, quantized it, so the bits do not follow from config.json.
    stored = {name: tensor.bits for name, tensor in tensors.items() if tensor.bits}
    implied = matrix_bits(model) if stored else {}
    for name, bits in stored.items():
        if bits != implied.get(name):
            raise CheckpointError(f"{name} is stored in {bits} bits, which config.json does not imply")


def check_shapes(expected: Mapping[str, tuple[int, ...]], tensors: Mapping[str, StoredTensor]) -> None:
    missing = [name for name in expected if name not in tensors]
    if missing:
        raise CheckpointError(f"the checkpoint lacks {_some(missing)}")
    surplus = [name for name in tensors if name not in expected and not is_added_bias(name, tensors)]
    if surplus:
        raise CheckpointError(f"config.json has no place for the checkpoint's {_some(surplus)}")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"{name} has shape {list(tensors[name].shape)}, but config.json implies {list(shape)}"
            )


def load_weights(model: nn.Layer, tensors: Mapping[str, StoredTensor]) -> None:
    """Fills the model's parameters on several threads. Each `weight_loader` reads the tensors it needs."""
    check_tensors(model, tensors)
    # The largest come first, when mapping them adds nothing to the peak of memory.
    parameters = sorted(_own_parameters(model), key=lambda parameter: -parameter.weight_loader.nbytes)
    on_cpu = all(parameter.weight_loader.device == "cpu" for parameter in parameters)
    max_threads = _CPU_THREADS if on_cpu else _GPU_THREADS
    arena = _Arena()
    pool = ThreadPoolExecutor(min(host.usable_cores(), max_threads))
    try:
        with progress_bar("Loading the weights", weight_bytes(model)) as advance:

            def load(parameter: Tensor) -> None:
                loader = parameter.weight_loader
                if loader.device == "cpu":
                    used_bytes = loader(parameter, tensors, arena.offer(loader.nbytes))
                    arena.keep(used_bytes)
                else:  # The values only pass through the host.
                    loader(parameter, tensors, np.zeros(loader.nbytes, np.uint8))
                advance(loader.nbytes)

            list(pool.map(load, parameters))
    finally:
        pool.shutdown(cancel_futures=True)


class _Arena(threading.local):
    """Memory for a thread's parameters. Small ones share chunks, as only large arrays get huge pages.

    A matrix in compact panels, the CPU's lossless 12-bit layout, shrinks as it is loaded. The bytes that it
    leaves unused go to the next parameter. So their tensors overlap, and none may be written to once loaded.
    """

    def __init__(self) -> None:
        self._free = np.zeros(0, np.uint8)
        self._offered = 0

    def offer(self, size: int) -> Array:
        """Returns `size` aligned and zeroed bytes."""
        if len(self._free) < size:
            self._free = aligned_zeros(max(size, _CHUNK_BYTES), _CACHE_LINE)
        self._offered = size
        return self._free[:size]

    def keep(self, size: int) -> None:
        """Keeps the first bytes of the last offer, and takes the others back."""
        unused = self._free[size : self._offered]
        unused[:] = 0
        release_pages(unused)
        padding = -size % _CACHE_LINE
        self._free = self._free[size + padding :]


def _some(names: list[str]) -> str:
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        return f"{listed} and {len(names) - _MAX_LISTED_NAMES} more"
    return listed
