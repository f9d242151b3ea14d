"""Calls the C interface with torch's tensors."""

import ctypes
from pathlib import Path
from types import SimpleNamespace as Fields
from typing import Any

import torch

from tools.gpu_check.header import ARGUMENTS, CONSTANTS, TYPES

_DTYPES = {torch.bfloat16: CONSTANTS["FDVL_BFLOAT16"], torch.float16: CONSTANTS["FDVL_FLOAT16"]}


class LaunchError(Exception):
    """A kernel declined its arguments, or could not be started."""


class Kernels:
    def __init__(self, path: Path, device: str) -> None:
        self.device = device
        self.functions = ctypes.CDLL(str(path.resolve()))
        self.functions.fdvl_cuda_last_error.restype = ctypes.c_char_p

    def stream(self) -> int:
        if self.device == "cuda":
            return int(torch.cuda.current_stream().cuda_stream)
        return ctypes.addressof(ctypes.c_char.in_dll(self.functions, "emulator_controls"))  # its only stream


class Launch:
    """One op, bound to its arguments. `fields` has the names of the op's struct, and is not changed.

    Tensors that lie elsewhere are copied to the kernels' device, and no kernel of torch's runs there.
    """

    def __init__(self, kernels: Kernels, op: str, fields: Fields) -> None:
        self._kernels, self._op = kernels, op
        self.tensors: dict[str, torch.Tensor] = {}
        self._arguments = self._struct(ARGUMENTS[op], fields)
        workspace_size = getattr(kernels.functions, f"fdvl_cuda_{op}_workspace")
        workspace_size.restype = ctypes.c_size_t
        size = workspace_size(ctypes.byref(self._arguments), 1)
        home = next(value.device for value in vars(fields).values() if isinstance(value, torch.Tensor))
        # All bits set: NaN as any float, and -1 as an index.
        self._workspace = torch.full((size,), 255, dtype=torch.uint8, device=home).to(kernels.device)

    def __call__(self) -> None:
        context = TYPES["FdvlContext"](stream=self._kernels.stream(), workspace=self._workspace.data_ptr())
        functions = self._kernels.functions
        kernel = getattr(functions, f"fdvl_cuda_{self._op}")
        status = kernel(ctypes.byref(self._arguments), ctypes.byref(context))
        if status == CONSTANTS["FDVL_UNSUPPORTED"]:
            raise LaunchError("the kernel does not take these arguments")
        if status != CONSTANTS["FDVL_OK"]:
            raise LaunchError(functions.fdvl_cuda_last_error().decode())

    def _struct(self, struct: Any, fields: Fields, prefix: str = "") -> Any:
        values, types = vars(fields), dict(struct._fields_)
        if different := values.keys() ^ types.keys():
            raise TypeError(f"{struct.__name__} and its values differ in {sorted(different)}")
        return struct(**{name: self._value(types[name], values[name], prefix + name) for name in types})

    def _value(self, field_type: Any, value: Any, name: str) -> Any:
        if isinstance(value, Fields):
            return self._struct(field_type, value, f"{name}.")
        if isinstance(value, torch.Tensor):
            self.tensors[name] = value.contiguous().to(self._kernels.device)
            return self.tensors[name].data_ptr()
        return _DTYPES[value] if isinstance(value, torch.dtype) else value
