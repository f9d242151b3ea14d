"""Calls the real binding, custom_ops/paddle, which is compiled against paddle_api.h."""

import ctypes
import threading
from typing import Any

import torch

from tools.gpu_check.stand_in.tensor import Place, Tensor, machine

# These are in the order of `DataType` in paddle_api.h.
_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.uint8]
_calls = threading.local()  # This collects the outputs of each thread's running op.
_library: ctypes.PyDLL


class View(ctypes.Structure):
    """A tensor as the binding sees it. It mirrors `View` in paddle_api.h."""

    _fields_ = (
        ("shape", ctypes.c_int64 * 6),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("data", ctypes.c_void_p),
        ("owner", ctypes.c_void_p),
    )

    def show(self, tensor: Tensor) -> "View":
        """Points this view at the tensor. The binding gets a reference to the tensor, and releases it."""
        self.rank = tensor.ndim
        self.dtype = _TYPES.index(tensor.dtype)
        self.data = tensor.data_ptr()
        self.shape[: tensor.ndim] = tensor.shape
        self.device = tensor.place.gpu_device_id() if tensor.place.is_gpu_place() else -1
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
        self.owner = id(tensor)
        return self


class Argument(ctypes.Structure):
    """A list of tensors or, if `count` is -1, a number. It mirrors `Argument` in paddle_api.h."""

    _fields_ = ("views", ctypes.POINTER(View)), ("count", ctypes.c_int32), ("number", ctypes.c_double)


def _allocate(pointer: Any) -> None:
    """Allocates a tensor for the binding, as the `View` at `pointer` describes, and points the view at it."""
    view = pointer.contents
    place = Place("cpu" if view.device < 0 else f"gpu:{view.device}")
    try:
        data = torch.empty(view.shape[: view.rank], dtype=_TYPES[view.dtype], device=place.device)
    except torch.OutOfMemoryError:
        return  # The view is left without an owner, which tells the binding.
    if machine.emulated:
        data.view(torch.uint8).fill_(255)  # This reads as NaN in any float, and as -1 in an index.
    view.show(Tensor(data, place))


def _give(tensor: Tensor) -> None:
    """Receives one output of the running op from the binding."""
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
    outputs: list[Tensor] = []
    _calls.outputs = outputs
    given = (Argument * len(arguments))(*map(_argument, arguments))
    error = _library.stand_in_run(name.encode(), given, len(given))
    del _calls.outputs
    if error:
        raise OSError(error.decode())
    return outputs


def _argument(value: Any) -> Argument:
    if isinstance(value, int | float):
        return Argument(number=value, count=-1)
    if isinstance(value, list):
        tensors = value
    elif value is None:
        tensors = []
    else:
        tensors = [value]
    views = [View().show(tensor if tensor.is_contiguous() else tensor.contiguous()) for tensor in tensors]
    return Argument((View * len(views))(*views), len(views))
