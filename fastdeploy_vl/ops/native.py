"""Loads the compiled ops into Paddle, and records and replays their calls."""

import ctypes
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from fastdeploy_vl import host
from fastdeploy_vl.errors import FastDeployVLError
from fastdeploy_vl.ops import builder

logger = logging.getLogger(__name__)
_loading = threading.Lock()


class Library:
    """The compiled ops. Paddle registers an op's name once, so a process has one library."""

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self.path = builder.build(instruction_set)
        try:
            self.functions = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise builder.BuildError(f"{error}; delete that file to have it built again") from error
        load_op_meta_info_and_register_op(str(self.path))
        self.functions.fdvl_begin_recording.restype = ctypes.c_void_p
        self.functions.fdvl_set_default_threads(host.usable_cores())
        self.panel_width: int = self.functions.fdvl_cpu_panel_width()


@functools.cache
def _load() -> Library | None:
    supported = builder.supported_instruction_sets()
    choice = os.environ.get("FASTDEPLOY_VL_KERNELS") or supported[0]
    if choice == "reference":
        return None
    if choice not in supported:
        raise FastDeployVLError(
            f"FASTDEPLOY_VL_KERNELS={choice}: this machine has {', '.join(supported)}, reference"
        )
    try:
        return Library(choice)
    except builder.BuildError as error:
        logger.warning(
            "Running on Paddle's built-in operators, which are many times slower, because %s", error
        )
        return None


def library() -> Library | None:
    """Compiled on first use. None if that fails, after one warning."""
    with _loading:
        return _load()


def runs_on(tensor: paddle.Tensor) -> bool:
    """Whether the kernels take activations like this."""
    return tensor.dtype == paddle.float32 and tensor.place.is_cpu_place() and library() is not None


def call(name: str, *arguments: Any) -> list[paddle.Tensor]:
    outputs: list[paddle.Tensor] = paddle._C_ops._run_custom_op(f"fdvl_{name}", *arguments)
    return outputs


def set_threads(count: int) -> None:
    """Sets how many threads serve the ops that the calling thread runs."""
    if kernels := library():
        kernels.functions.fdvl_set_threads(count)
    else:
        paddle.base.core.set_num_threads(count)


class Recording:
    """The kernel calls of one run of `function`, which `replay` repeats on the same buffers.

    Only our kernels are recorded: `function` may use no other Paddle operator on changing data.
    """

    def __init__(self, kernels: Library, function: Callable[[], paddle.Tensor]) -> None:
        self._functions = kernels.functions
        self._handle = ctypes.c_void_p(self._functions.fdvl_begin_recording())
        # Freed with the GIL held, since the tensors that it keeps may wrap NumPy arrays.
        free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("fdvl_free_recording", self._functions))
        weakref.finalize(self, free, self._handle).atexit = False
        try:
            self.output = function()
        finally:
            self._functions.fdvl_end_recording()

    def replay(self) -> None:
        """Recomputes `output` in place from the inputs' present contents."""
        self._functions.fdvl_replay(self._handle)
