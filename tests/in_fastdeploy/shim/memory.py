"""Tensors' memory: as NumPy arrays, and on which side of the bus it would be."""

import ctypes

import numpy as np
import paddle


def view(tensor):
    """The tensor's own memory."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("paddle."))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    memory = (ctypes.c_char * (span + dtype.itemsize)).from_address(tensor.data_ptr())
    return np.ndarray(tensor.shape, dtype, memory, strides=strides)


def buffer_of(tensor):
    """The address of the allocation, which a tensor shares with its views. None if it has no values."""
    return tensor.data_ptr() - tensor.offset if tensor._is_initialized() and 0 not in tensor.shape else None


def on_host(tensor):
    return getattr(tensor, "on_host", False)


def host_copy(tensor, *_arguments, **_options):
    """For `cpu` and `pin_memory`."""
    if on_host(tensor):
        return tensor
    copy = paddle.to_tensor(tensor.numpy())
    copy.on_host = True
    return copy
