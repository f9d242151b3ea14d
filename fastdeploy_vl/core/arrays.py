"""Converts NumPy arrays to Paddle tensors and back, bfloat16 included."""

import ctypes
import mmap

import numpy as np
import paddle

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.dtypes import BFLOAT16, Array

HUGE_PAGE = 2 << 20  # bytes


def aligned_zeros(size: int, alignment: int) -> Array:
    """Returns `size` aligned bytes, which take no memory until they are touched.

    NumPy asks for huge pages from 4 MiB on.
    """
    memory = np.zeros(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]


def release_pages(unused: Array) -> None:
    """Returns the whole huge pages among these bytes to the system. Splitting one would slow its rest."""
    first_boundary = -unused.ctypes.data % HUGE_PAGE
    pages = unused[first_boundary:]
    size = len(pages) // HUGE_PAGE * HUGE_PAGE
    if size:
        ctypes.pythonapi.madvise(
            ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(size), mmap.MADV_DONTNEED
        )


def to_tensor(array: Array, device: str = "cpu") -> paddle.Tensor:
    """Returns the array as a tensor. On the CPU it shares the memory of a contiguous, writable array."""
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == BFLOAT16:
        array = array.view(np.uint16)  # Paddle takes this type as bfloat16.
    # `paddle.Tensor(array, zero_copy=True)` would leak a few bytes at every call.
    on_host = paddle._C_ops.empty([0], paddle.float32, paddle.CPUPlace())
    on_host.get_tensor().set(array, paddle.CPUPlace(), True)
    if device == "cpu":
        return on_host
    # `paddle.to_tensor` would hold the GIL while it waits for the GPU's earlier work. It would also put
    # an array of one element on the current device, whichever place it is given.
    with devices.using(device):
        return on_host.cuda(devices.gpu_index(device))


def to_array(tensor: paddle.Tensor) -> Array:
    array: Array = tensor.numpy()
    return array.view(BFLOAT16) if tensor.dtype == paddle.bfloat16 else array
