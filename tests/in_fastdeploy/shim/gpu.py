"""The GPU that the CPU stands in for, and the way in which a stand-in refuses what its kernel would."""

import os
from dataclasses import dataclass

SIXTEEN_BITS = ("bfloat16", "float16")


@dataclass
class Gpu:
    architecture: int = int(os.environ.get("STAND_IN_SM", "90"))
    dtype: str = "bfloat16"  # as the worker declared it; the stand-ins compute in float32 whatever it is
    warming_up: bool = False  # nobody reads the results, so attention and matmul skip their arithmetic


GPU = Gpu()


class NotCompiled(Exception):
    """On a GPU this would throw, fault or give garbage."""


def require(kernel, **facts):
    """Each fact is (value, the values that the kernel takes)."""
    for name, (value, taken) in facts.items():
        if value not in taken:
            raise NotCompiled(f"{kernel} is not compiled for {name} {value}")


def require_multiple(kernel, **facts):
    """Each fact is (size, what it must be a multiple of)."""
    for name, (size, unit) in facts.items():
        if size % unit:
            raise NotCompiled(f"{kernel} needs {name} to be a multiple of {unit}, and it is {size}")
