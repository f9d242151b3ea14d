"""Parses the enums, structs and CUDA kernels of fdvl_ops.h into ctypes, so that they cannot drift."""

import ctypes
import re
from collections.abc import Iterator
from typing import Any

from tools.gpu_check.build import INCLUDE

_TEXT = re.sub(r"//.*", "", (INCLUDE / "fdvl_ops.h").read_text())  # This drops the comments.


def _constants() -> Iterator[tuple[str, int]]:
    """Yields the name and value of every member of an enum."""
    for body in re.findall(r"enum \{(.*?)\}", _TEXT, re.DOTALL):
        value = -1
        for name, given in re.findall(r"(\w+)(?: = (\d+))?", body):
            value = int(given) if given else value + 1
            yield name, value


def _types() -> dict[str, Any]:
    """Returns the ctypes type for each type's name in C."""
    types: dict[str, Any] = {"int32_t": ctypes.c_int32, "float": ctypes.c_float}
    for kind, body, name in re.findall(r"typedef (enum|struct) \{(.*?)\} (\w+);", _TEXT, re.DOTALL):
        if kind == "enum":
            types[name] = ctypes.c_int
            continue
        fields = []
        for declaration in body.split(";")[:-1]:
            base, names = declaration.strip().removeprefix("const ").split(maxsplit=1)
            field_type = ctypes.c_void_p if base.endswith("*") else types[base]
            fields += [(field.strip(), field_type) for field in names.split(",")]
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types


CONSTANTS = dict(_constants())
TYPES = _types()
# This has the struct of arguments for each CUDA op.
ARGUMENTS = {op: TYPES[name] for op, name in re.findall(r"FDVL_DECLARE_KERNEL\(cuda, (\w+), (\w+)\)", _TEXT)}
BLOCK_SIZE = CONSTANTS["FDVL_BLOCK_SIZE"]
GROUP_SIZE = CONSTANTS["FDVL_GROUP_SIZE"]
