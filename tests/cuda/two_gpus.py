"""Makes the package see the emulator's two devices as Paddle's gpu:0 and gpu:1.

A tensor is on the GPU whose memory it lies in. As in Paddle, an operator runs on the current GPU, and here it
refuses tensors from the other.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.arrays import to_array
from fastdeploy_vl.core.dtypes import BY_NAME
from fastdeploy_vl.engine import memory, pipeline
from fastdeploy_vl.layers import expansion
from fastdeploy_vl.ops import dense, native, trust
from tests.cuda.emulation import OPS
from tests.cuda.test_decoder import like_cublas, scatter_any_type, tile_any_type

GPUS = ["gpu:0", "gpu:1"]
FREE_BYTES = 16 << 30
_POISON = 0xFF  # kPoison of device.h


@contextlib.contextmanager
def two_gpus(emulator):
    """Neither GPU trusts a kernel until it has been vetted, which here passes at once."""
    with emulator.as_gpu(), pytest.MonkeyPatch.context() as patch:
        emulator.library.trusted = {}
        patch.setattr(trust, "vet", lambda gpu: emulator.library.trusted.setdefault(gpu, set(OPS)))
        _patch_devices(emulator, patch)
        _patch_allocation(emulator, patch)
        _patch_operators(emulator, patch)
        yield emulator


def _patch_devices(emulator, patch):
    def set_device(gpu):
        emulator.controls.device = GPUS.index(gpu)

    def gpu_of(tensor):
        return GPUS[emulator.device_of(tensor)]

    current = SimpleNamespace(get_device=lambda: GPUS[emulator.controls.device], set_device=set_device)
    patch.setattr(devices, "paddle", current)
    patch.setattr(native, "gpus", lambda: GPUS)
    patch.setattr(native, "gpu_of", gpu_of)
    patch.setattr(expansion, "device_of", gpu_of)
    patch.setattr(paddle.device.cuda, "get_device_properties", lambda _gpu: SimpleNamespace(major=8))
    for module in (memory, pipeline):
        patch.setattr(module, "available_memory", lambda _gpu, _share: FREE_BYTES)


def _patch_allocation(emulator, patch):
    def empty(shape, dtype, device):
        assert device == GPUS[emulator.controls.device], "Paddle would allocate on the current GPU"
        tensor = emulator.copy_to(GPUS.index(device), np.zeros(shape, BY_NAME[dtype]))
        ctypes.memset(tensor.data_ptr(), _POISON, int(np.prod(shape)) * tensor.element_size())
        return tensor

    patch.setattr(paddle, "empty", empty)
    patch.setattr(paddle.Tensor, "cuda", lambda tensor, index: emulator.copy_to(index, to_array(tensor)))


def _patch_operators(emulator, patch):
    """Covers those that the decoder uses, and those of the tower that lack bfloat16 on the CPU."""

    def on_the_current_gpu(operator):
        def run(*arguments, **named):
            current = emulator.controls.device
            for tensor in _tensors_among(arguments):
                if emulator.device_of(tensor) != current:
                    raise ValueError(f"an operator on gpu:{current} was given a tensor of the other GPU")
            result = operator(*arguments, **named)
            return None if result is None else emulator.copy_to(current, to_array(result))

        return run

    patch.setattr(dense, "linear_reference", on_the_current_gpu(like_cublas(dense.linear_reference)))
    patch.setattr(paddle.Tensor, "tile", on_the_current_gpu(tile_any_type))
    patch.setattr(paddle, "scatter_", on_the_current_gpu(scatter_any_type))
    patch.setattr(paddle, "gather", on_the_current_gpu(paddle.gather))
    patch.setattr(paddle, "concat", on_the_current_gpu(paddle.concat))


def _tensors_among(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_among(value)
        elif isinstance(value := getattr(value, "tensor", value), paddle.Tensor):  # A matrix holds one.
            yield value
