"""Calls the C interface with torch's tensors."""

import ctypes
from pathlib import Path
from types import SimpleNamespace as Fields
from typing import Any

import torch

from tools.gpu_check.header import ARGUMENTS, CONSTANTS, TYPES

_DTYPES = {torch.bfloat16: CONSTANTS["FDVL_BFLOAT16"], torch.float16: CONSTANTS["FDVL_FLOAT16"]}
_Calls = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class LaunchError(Exception):
    """A kernel declined its arguments, or could not be started."""


class Kernels:
    """The built library. On the device `cpu`, its kernels are the emulator's."""

    def __init__(self, path: Path, device: str) -> None:
        self.device = device
        self.functions = ctypes.CDLL(str(path.resolve()))
        self.functions.fdvl_cuda_last_error.restype = ctypes.c_char_p

    def placed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous().to(self.device)

    def raise_for(self, status: int) -> None:
        if status == CONSTANTS["FDVL_UNSUPPORTED"]:
            raise LaunchError("the kernel does not take these arguments")
        if status != CONSTANTS["FDVL_OK"]:
            raise LaunchError(self.functions.fdvl_cuda_last_error().decode())

    def stream(self) -> int:
        if self.device == "cuda":
            return int(torch.cuda.current_stream().cuda_stream)
        # This address names the emulator's only stream.
        return ctypes.addressof(ctypes.c_char.in_dll(self.functions, "emulator_controls"))


class Launch:
    """One op, bound to its arguments. `fields` has the names of the op's struct, and is not changed.

    Tensors that lie elsewhere are copied to the kernels' device, and no kernel of torch's runs there.
    """

    def __init__(self, kernels: Kernels, op: str, fields: Fields) -> None:
        self._kernels = kernels
        self._op = op
        self.tensors: dict[str, torch.Tensor] = {}
        self._arguments = self._struct(ARGUMENTS[op], fields)
        workspace_size = getattr(kernels.functions, f"fdvl_cuda_{op}_workspace")
        workspace_size.restype = ctypes.c_size_t
        size = workspace_size(ctypes.byref(self._arguments), 1)
        home = next(value.device for value in vars(fields).values() if isinstance(value, torch.Tensor))
        # All bits are set, which reads as NaN in any float and as -1 in an index.
        self._workspace = kernels.placed(torch.full((size,), 255, dtype=torch.uint8, device=home))

    def __call__(self) -> None:
        self._kernels.raise_for(self._start(self._kernels.stream()))

    def as_a_graph(self) -> None:
        """Captures the call as the engine would, and replays it once."""
        kernels = self._kernels
        graph = ctypes.c_void_p()
        calls = _Calls(lambda stream, _data: self._start(stream))
        kernels.raise_for(kernels.functions.fdvl_cuda_capture(calls, None, ctypes.byref(graph)))
        kernels.raise_for(kernels.functions.fdvl_cuda_replay(graph, ctypes.c_void_p(kernels.stream())))
        kernels.functions.fdvl_cuda_free_graph(graph)

    def _start(self, stream: int) -> int:
        context = TYPES["FdvlContext"](stream=stream, workspace=self._workspace.data_ptr())
        kernel = getattr(self._kernels.functions, f"fdvl_cuda_{self._op}")
        return int(kernel(ctypes.byref(self._arguments), ctypes.byref(context)))

    def _struct(self, struct: Any, fields: Fields, prefix: str = "") -> Any:
        """Fills a struct, and keeps its tensors in `tensors` under their dotted names."""
        values = vars(fields)
        types = dict(struct._fields_)
        different = values.keys() ^ types.keys()
        if different:
            raise TypeError(f"{struct.__name__} and its values differ in {sorted(different)}")
        return struct(**{name: self._value(types[name], values[name], prefix + name) for name in types})

    def _value(self, field_type: Any, value: Any, name: str) -> Any:
        if value is None and issubclass(field_type, ctypes.Structure):
            return field_type()
        if isinstance(value, Fields):
            return self._struct(field_type, value, f"{name}.")
        if isinstance(value, torch.Tensor):
            self.tensors[name] = self._kernels.placed(value)
            return self.tensors[name].data_ptr()
        return _DTYPES[value] if isinstance(value, torch.dtype) else value
