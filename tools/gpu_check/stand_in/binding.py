"""Calls the real binding, custom_ops/paddle, which is compiled against paddle_api.h."""

import ctypes
import threading
from typing import Any

import torch

from tools.gpu_check.stand_in.tensor import Place, Tensor, machine

_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.uint8]  # as DataType has them
_calls = threading.local()  # the outputs of a thread's op
_library: ctypes.PyDLL


class View(ctypes.Structure):
    """As in paddle_api.h."""

    _fields_ = (
        ("shape", ctypes.c_int64 * 6),
        *((name, ctypes.c_int32) for name in ("rank", "dtype", "device")),
        *((name, ctypes.c_void_p) for name in ("data", "owner")),
    )

    def show(self, tensor: Tensor) -> "View":
        """The binding gets a reference to the tensor, and releases it."""
        self.rank, self.dtype, self.data = tensor.ndim, _TYPES.index(tensor.dtype), tensor.data_ptr()
        self.shape[: tensor.ndim] = tensor.shape
        self.device = tensor.place.gpu_device_id() if tensor.place.is_gpu_place() else -1
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
        self.owner = id(tensor)
        return self


class Argument(ctypes.Structure):
    _fields_ = ("views", ctypes.POINTER(View)), ("count", ctypes.c_int32), ("number", ctypes.c_double)


def _allocate(pointer: Any) -> None:
    view = pointer.contents
    place = Place("cpu" if view.device < 0 else f"gpu:{view.device}")
    try:
        data = torch.empty(view.shape[: view.rank], dtype=_TYPES[view.dtype], device=place.device)
    except torch.OutOfMemoryError:
        return  # a view without an owner tells the binding
    if machine.emulated:
        data.view(torch.uint8).fill_(255)  # NaN as any float, and -1 as an index
    view.show(Tensor(data, place))


def _give(tensor: Tensor) -> None:
    _calls.outputs.append(tensor)


_CALLBACKS = (
    ctypes.PYFUNCTYPE(None, ctypes.POINTER(View))(_allocate),
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(_give),
)


def load_op_meta_info_and_register_op(path: str) -> None:
    global _library
    _library = ctypes.PyDLL(path)
    _library.stand_in_run.restype = ctypes.c_char_p
    current_stream = _library.emulator_current_stream if machine.emulated else None
    _library.stand_in_connect(*_CALLBACKS, ctypes.pythonapi.Py_DecRef, current_stream)


def run_custom_op(name: str, *arguments: Any) -> list[Tensor]:
    machine.use(arguments[0].place)
    machine.queue_op()
    _calls.outputs = outputs = list[Tensor]()
    given = (Argument * len(arguments))(*map(_argument, arguments))
    error = _library.stand_in_run(name.encode(), given, len(given))
    del _calls.outputs
    if error:
        raise OSError(error.decode())
    return outputs


def _argument(value: Any) -> Argument:
    if isinstance(value, int | float):
        return Argument(number=value, count=-1)
    tensors = value if isinstance(value, list) else [] if value is None else [value]
    views = [View().show(tensor if tensor.is_contiguous() else tensor.contiguous()) for tensor in tensors]
    return Argument((View * len(views))(*views), len(views))
