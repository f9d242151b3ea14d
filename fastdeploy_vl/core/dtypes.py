"""The floating-point types of weights, activations and caches."""

import reprlib
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fastdeploy_vl.core.errors import InputError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
BY_NAME = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16, BFLOAT16)}


def check_dtype(dtype: object) -> None:
    """Refuses a value of the option `dtype` that names no type."""
    if dtype not in ("auto", *BY_NAME):
        raise InputError(f"dtype must be auto, {', '.join(BY_NAME)}, not {reprlib.repr(dtype)}")
