"""Stands in for the module `paddle`."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from fastdeploy_vl.core.dtypes import Array
from tools.gpu_check.stand_in import binding
from tools.gpu_check.stand_in import layers as nn  # noqa: F401
from tools.gpu_check.stand_in.tensor import Place, Tensor, from_array, machine, run, run_elementwise, type_of

dtype = torch.dtype
float32 = torch.float32
float16 = torch.float16
bfloat16 = torch.bfloat16
no_grad = contextlib.nullcontext
LazyGuard = contextlib.nullcontext
CPUPlace = partial(Place, "cpu")
pir = SimpleNamespace(Value=None)
split = Tensor.split
chunk = Tensor.chunk
zeros_like = partial(run, torch.zeros_like)
rsqrt = partial(run_elementwise, torch.rsqrt)
where = partial(run, torch.where)
bitwise_and = partial(run_elementwise, torch.bitwise_and)
bitwise_left_shift = partial(run_elementwise, torch.bitwise_left_shift)
bitwise_right_shift = partial(run_elementwise, torch.bitwise_right_shift)
Device = Place | str | None
# `to_tensor` makes a single number of these types with `full`, and so uploads nothing.
_TYPES_FILLED_IN_PLACE = np.float32, np.float64, np.int32, np.int64
_TF32_MASK = -(1 << 13)  # This keeps the 10 bits of a float32's mantissa that TF32 has.
_EMULATED_GPU_BYTES = 16 << 30


def is_tensor(value: object) -> bool:
    """Tells whether the value is a tensor. einops asks this of every array."""
    return isinstance(value, Tensor)


def get_device() -> str:
    return str(machine.current)


def set_device(name: str) -> None:
    machine.current = name


def to_tensor(array: Array, place: Device = None) -> Tensor:
    """Copies an array. As in Paddle, a single number meant for any GPU is made on the current one instead."""
    place = Place.of(place)
    if place.is_gpu_place():
        if array.size == 1 and array.dtype in _TYPES_FILLED_IN_PLACE:
            return full(array.shape, array.item(), array.dtype.name)  # type: ignore[no-any-return]
        machine.uploads_with_the_gil += 1
        machine.use(place)
        machine.synchronize()
    return Tensor(from_array(np.ascontiguousarray(array)).to(place.device, copy=True), place)


def _made(function: Callable[..., torch.Tensor], dtype: str, device: Device, *arguments: Any) -> Any:
    """Returns a new tensor from a torch factory, such as `torch.full`."""
    place = Place.of(device)
    return run(partial(function, dtype=type_of(dtype), device=place.device), *arguments, place=place)


def empty(shape: Sequence[int], dtype: str, device: Device = None) -> Any:
    """Returns NaN, which uninitialised memory might hold."""
    return full(shape, float("nan"), dtype, device)


def full(shape: Sequence[int], value: float, dtype: str, device: Device = None) -> Any:
    return _made(torch.full, dtype, device, shape, value)


def zeros(shape: Sequence[int], dtype: str, device: Device = None) -> Any:
    return full(shape, 0, dtype, device)


def arange(count: int, dtype: str = "int64", device: Device = None) -> Any:
    return _made(torch.arange, dtype, device, count)


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Any:
    return run(torch.cat, _of_one_type(tensors), axis)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Any:
    return run(torch.stack, _of_one_type(tensors), axis)


def _of_one_type(tensors: Sequence[Tensor]) -> list[Tensor]:
    if len({tensor.dtype for tensor in tensors}) != 1:
        raise TypeError("Paddle joins only tensors of one type")
    return list(tensors)


def _truncated_to_tf32(x: torch.Tensor) -> torch.Tensor:
    return (x.contiguous().view(torch.int32) & _TF32_MASK).view(float32)


def matmul(x: Tensor, y: Tensor, transpose_y: bool = False) -> Any:
    def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if machine.emulated and x.place.is_gpu_place() and left.dtype == float32:
            left = _truncated_to_tf32(left)
            right = _truncated_to_tf32(right)
        return left @ (right.mT if transpose_y else right)

    return run(product, x, y)


def gather(x: Tensor, rows: Tensor) -> Any:
    return run(torch.index_select, x, 0, rows)


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Any:
    return run(torch.gather, x, axis, indices)


def scatter_(x: Tensor, rows: Tensor, updates: Tensor) -> None:
    index_put_(x, (rows,), updates)


def index_put_(x: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> None:
    run(torch.index_put_, x, indices, values)


def index_add(x: Tensor, indices: Tensor, axis: int, values: Tensor) -> Any:
    return run(torch.index_add, x, axis, indices, values)


def argsort(x: Tensor, *, descending: bool, stable: bool) -> Any:
    return run(partial(torch.argsort, dim=-1, descending=descending, stable=stable), x)


def _properties(gpu: str) -> Any:
    if machine.emulated:
        return SimpleNamespace(name="emulator", major=8)
    return torch.cuda.get_device_properties(Place(gpu).gpu_device_id())


def _on_the_gpu(function: Callable[[int], Any], emulated: Any) -> Callable[[int], Any]:
    """Returns a query of a GPU by its index, whose answer on the emulator is `emulated`."""
    return lambda index: emulated if machine.emulated else function(index)


_C_ops = SimpleNamespace(
    empty=lambda shape, _dtype, place: Tensor(torch.empty(shape), place), _run_custom_op=binding.run_custom_op
)
cuda = SimpleNamespace(
    mem_get_info=_on_the_gpu(torch.cuda.mem_get_info, (_EMULATED_GPU_BYTES, _EMULATED_GPU_BYTES))
)
device = SimpleNamespace(
    is_compiled_with_cuda=lambda: True,
    cuda=SimpleNamespace(
        device_count=lambda: 2 if machine.emulated else torch.cuda.device_count(),
        get_device_properties=_properties,
        memory_reserved=_on_the_gpu(torch.cuda.memory_reserved, 0),
        memory_allocated=_on_the_gpu(torch.cuda.memory_allocated, 0),
    ),
)
