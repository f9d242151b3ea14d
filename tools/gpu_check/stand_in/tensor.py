"""Defines tensors that know their place, and refuse what Paddle would get wrong."""

import math
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from fastdeploy_vl.core.dtypes import Array


class _CudaThread(threading.local):
    gpu = "gpu:0"  # This is CUDA's current device, which each op and copy sets for its own thread.


@dataclass
class Machine:
    """The state of the GPUs, with counts that tell how the host waits for them."""

    emulated: bool = False
    current: str = "gpu:0"  # As in Paddle, all threads share the current device.
    uploads_with_the_gil: int = 0  # Each would stop all Python threads until the GPU is idle.
    queued_ops: int = 0  # This many custom ops were started since the host last waited for the GPU.
    max_queued_ops: int = 0
    thread: _CudaThread = field(default_factory=_CudaThread)
    waits: Counter[str] = field(default_factory=Counter)  # This counts the host's waits for each GPU.

    def use(self, place: "Place") -> None:
        if place.is_gpu_place():
            self.thread.gpu = place.name

    def queue_op(self) -> None:
        self.queued_ops += 1
        self.max_queued_ops = max(self.max_queued_ops, self.queued_ops)

    def synchronize(self) -> None:
        """Waits as a blocking copy does: for the calling thread's GPU alone."""
        self.queued_ops = 0
        self.waits[self.thread.gpu] += 1


machine = Machine()


class Place(NamedTuple):
    """A device, by Paddle's name for it: `cpu`, `gpu:0` and so on."""

    name: str

    @classmethod
    def of(cls, given: "Place | str | None") -> "Place":
        if isinstance(given, Place):
            return given
        return cls(given or machine.current)

    @property
    def device(self) -> str:
        """Returns the torch device that holds this place's tensors."""
        return "cpu" if machine.emulated else self.name.replace("gpu", "cuda")

    def is_gpu_place(self) -> bool:
        return self.name != "cpu"

    def gpu_device_id(self) -> int:
        return int(self.name.removeprefix("gpu:"))


def type_of(dtype: str | torch.dtype) -> torch.dtype:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def from_array(array: Array) -> torch.Tensor:
    """Wraps an array. Paddle takes uint16 for bfloat16."""
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def run(function: Callable[..., Any], *arguments: Any, place: Place | None = None) -> Any:
    """Calls a torch function on the arguments' data, and wraps its results as tensors.

    Paddle runs an operator on the current GPU, whichever its tensors are on. So this raises unless they are
    all on that GPU, or all on the CPU. `place` serves an operator that takes no tensors.
    """
    places = {place} if place else set()

    def unwrapped(value: Any) -> Any:
        if isinstance(value, Tensor):
            places.add(value.place)
            return value.data
        if type(value) in (list, tuple):
            return type(value)(map(unwrapped, value))
        return value

    given = unwrapped(arguments)
    place = places.pop()
    if places or place.name not in ("cpu", machine.current):
        raise ValueError(f"an operator on {machine.current} was given tensors from elsewhere")
    machine.use(place)
    result = function(*given)
    if isinstance(result, tuple):
        return [Tensor(part, place) for part in result]
    return None if result is None else Tensor(result, place)


def run_elementwise(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs an elementwise operator. On a GPU, Paddle 3.3.1 writes out of bounds if an input is strided."""
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.place.is_gpu_place() and not argument.is_contiguous():
            raise ValueError("an elementwise operator was given a strided tensor on a GPU")
    return run(function, *arguments)


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _made_contiguous(data: torch.Tensor) -> torch.Tensor:
    """Makes the data contiguous, even along axes of length 1, whose strides only torch ignores."""
    return data.contiguous().as_strided(data.shape, _contiguous_strides(data.shape))


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[["Tensor", Any], "Tensor"]:
    def method(self: "Tensor", other: Any) -> "Tensor":
        if isinstance(other, Tensor) and self.dtype.is_floating_point != other.dtype.is_floating_point:
            raise TypeError("Paddle does not mix integers and floats")
        result: Tensor = run_elementwise(function, self, other)
        return result

    return method


class Tensor:
    """Stands in for `paddle.Tensor`, with its values in a torch tensor."""

    def __init__(self, data: torch.Tensor, place: Place) -> None:
        self.data = data
        self.place = place
        # The tensor counts as computed once the host has waited for its GPU again.
        self._waits_before = machine.waits[place.name]

    dtype = property(lambda self: self.data.dtype)
    shape = property(lambda self: list(self.data.shape))
    ndim = property(lambda self: self.data.ndim)
    size = property(lambda self: self.data.numel())
    inplace_version = property(lambda self: self.data._version)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __truediv__ = _arithmetic(operator.truediv)
    __floordiv__ = _arithmetic(operator.floordiv)
    __eq__ = _arithmetic(operator.eq)  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator["Tensor"]:
        yield from self.unbind()

    def __getitem__(self, index: Any) -> Any:
        return run(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        run(operator.setitem, self, index, value)

    def data_ptr(self) -> int:
        return int(self.data.data_ptr())

    def element_size(self) -> int:
        return int(self.data.element_size())

    def is_contiguous(self) -> bool:
        return bool(self.data.stride() == _contiguous_strides(self.shape))

    def cuda(self, index: int) -> "Tensor":
        """Copies to a GPU. Paddle releases the GIL while this waits for the GPU's earlier work."""
        place = Place(f"gpu:{index}")
        machine.use(place)
        machine.synchronize()
        self._check_computed()
        return Tensor(_made_contiguous(self.data.to(place.device, copy=True)), place)

    def _check_computed(self) -> None:
        """Rejects a read before the host has waited for this tensor's GPU.

        A copy does not wait for its source's GPU, unless that is the thread's current one.
        """
        if self.place.is_gpu_place() and machine.waits[self.place.name] == self._waits_before:
            raise ValueError(f"a copy on {machine.thread.gpu} read a tensor that may not be computed yet")

    def numpy(self) -> Array:
        if self.place.is_gpu_place():
            machine.synchronize()
        self._check_computed()
        data = self.data.to("cpu", copy=True).contiguous()
        array: Array
        if self.dtype == torch.bfloat16:
            array = data.view(torch.int16).numpy().view(np.uint16)
        else:
            array = data.numpy()
        return array

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Array:
        return self.numpy()

    def tolist(self) -> Any:
        if self.place.is_gpu_place():
            machine.synchronize()
        self._check_computed()
        return self.data.tolist()

    def get_tensor(self) -> SimpleNamespace:
        def set_data(array: Array, _place: Place, _zero_copy: bool) -> None:
            self.data = from_array(array)

        return SimpleNamespace(set=set_data)

    def _share_buffer_to(self, other: "Tensor") -> None:
        other.data = self.data
        other.place = self.place

    def astype(self, dtype: str | torch.dtype) -> Any:
        """Casts the tensor. One that has the type already is returned as it is, strided or not."""
        if type_of(dtype) == self.dtype:
            return self
        return run(torch.Tensor.to, self, type_of(dtype)).contiguous()

    def view(self, dtype: str) -> Any:
        if not self.is_contiguous():
            raise ValueError("only a contiguous tensor can be viewed as another type")
        return run(torch.Tensor.view, self, type_of(dtype))

    def reshape(self, shape: Sequence[int]) -> Any:
        return run(torch.reshape, self, shape)

    def flatten(self, start_axis: int = 0, stop_axis: int = -1) -> Any:
        return run(torch.flatten, self, start_axis, stop_axis)

    def transpose(self, order: Sequence[int]) -> Any:
        return run(torch.permute, self, order)

    def unsqueeze(self, axis: int) -> Any:
        return run(torch.unsqueeze, self, axis)

    def contiguous(self) -> Any:
        return run(_made_contiguous, self)

    def clone(self) -> Any:
        return run(torch.clone, self)

    def tile(self, counts: Sequence[int]) -> Any:
        return run(torch.tile, self, counts)

    def unbind(self, axis: int = 0) -> Any:
        return run(torch.unbind, self, axis)

    def split(self, sizes: int | Sequence[int], axis: int = 0) -> Any:
        """Splits into this many equal parts, or into these sizes, of which one may be -1."""
        length = self.shape[axis]
        if isinstance(sizes, int):
            sizes = [length // sizes] * sizes
        rest = length - sum(size for size in sizes if size >= 0)
        return run(torch.split, self, [rest if size < 0 else size for size in sizes], axis)

    chunk = split

    def sum(self, axis: int, keepdim: bool = False) -> Any:
        return run(torch.sum, self, axis, keepdim)

    def mean(self, axis: int, keepdim: bool = False) -> Any:
        return run(torch.mean, self, axis, keepdim)

    def clip(self, low: float, high: float) -> Any:
        return run(torch.clamp, self, low, high)

    def triu(self, diagonal: int) -> Any:
        return run(torch.triu, self, diagonal)

    def topk(self, count: int) -> Any:
        return run(torch.topk, self, count)
