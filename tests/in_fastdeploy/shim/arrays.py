"""Lets a stand-in be written in NumPy, and write in place as its kernel does."""

import ctypes
import functools

import numpy as np
import paddle

KERNELS = {}


def view(tensor):
    """The tensor's own memory."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("paddle."))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    memory = (ctypes.c_char * (span + dtype.itemsize)).from_address(tensor.data_ptr())
    return np.ndarray(tensor.shape, dtype, memory, strides=strides)


def on_arrays(function):
    def inward(value):
        return view(value) if isinstance(value, paddle.Tensor) else value

    def outward(value):
        return paddle.to_tensor(value.copy()) if isinstance(value, np.ndarray) else value

    @functools.wraps(function)
    def call(*arguments, **options):
        result = function(*map(inward, arguments), **{name: inward(value) for name, value in options.items()})
        return tuple(map(outward, result)) if isinstance(result, tuple) else outward(result)

    return call


def kernel(function):
    """Stands in for the compiled op of the same name."""
    KERNELS[function.__name__] = on_arrays(function)
    return function


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
