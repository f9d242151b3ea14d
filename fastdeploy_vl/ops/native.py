"""Loads the compiled ops into Paddle, and calls them."""

import contextlib
import ctypes
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.runtime import check_paddle_version
from fastdeploy_vl.ops import builder
from fastdeploy_vl.ops.step import Step

logger = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
_loading = threading.Lock()

MIN_COMPUTE_CAPABILITY = 80  # This is 10 * major + minor, as in sm_80.
_UNSUPPORTED = "the kernel does not take"  # kUnsupported of call.h


class Library:
    """The compiled ops. Paddle registers an op's name once, so a process has one library."""

    def __init__(self, instruction_set: str, cuda: builder.Cuda | None = None) -> None:
        self.instruction_set = instruction_set
        self.has_cuda = cuda is not None
        # `trust.vet` fills these three, by GPU.
        self.trusted: dict[str, set[str]] = {}  # the ops that may run there
        self.verdicts: dict[str, dict[str, bool]] = {}  # whether each op agreed with its reference
        self.device_errors: dict[str, str] = {}  # why CUDA runs no kernel there
        self.declined: set[tuple[Any, ...]] = set()  # calls whose type or sizes a CUDA kernel has rejected
        self.path = builder.build(instruction_set, cuda)
        try:
            self.functions = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise builder.BuildError(f"{error}; delete that file to have it built again") from error
        load_op_meta_info_and_register_op(str(self.path))
        self.functions.fdvl_begin_recording.restype = ctypes.c_void_p
        self.functions.fdvl_end_recording.restype = ctypes.c_char_p
        self.functions.fdvl_replay.restype = ctypes.c_char_p
        if cuda:
            self.functions.fdvl_upload.restype = ctypes.c_char_p
            self.functions.fdvl_download.restype = ctypes.c_char_p
            self.functions.fdvl_cuda_last_error.restype = ctypes.c_char_p
        self.functions.fdvl_cpu_directory_bytes.restype = ctypes.c_size_t
        self.functions.fdvl_cpu_compact.restype = ctypes.c_size_t
        self.functions.fdvl_set_default_threads(host.usable_cores())
        self.panel_width: int = self.functions.fdvl_cpu_panel_width()


def gpus() -> list[str]:
    count = paddle.device.cuda.device_count() if paddle.device.is_compiled_with_cuda() else 0
    return [f"gpu:{index}" for index in range(count)]


def _gpu_architectures() -> list[int]:
    capabilities = map(paddle.device.cuda.get_device_capability, range(len(gpus())))
    numbers = [10 * major + minor for major, minor in capabilities]
    return [number for number in numbers if number >= MIN_COMPUTE_CAPABILITY]


def chosen_kernels() -> str:
    return os.environ.get("FASTDEPLOY_VL_KERNELS", "")


@functools.cache
def _load() -> Library | None:
    check_paddle_version()  # In a FastDeploy worker, Paddle was not imported through `import_paddle`.
    supported = builder.supported_instruction_sets()
    choice = chosen_kernels() or supported[0]
    if choice in ("reference", "fastdeploy"):
        return None
    if choice not in supported:
        raise FastDeployVLError(
            f"FASTDEPLOY_VL_KERNELS={choice}: this machine has {', '.join(supported)}, reference, fastdeploy"
        )
    if architectures := _gpu_architectures():
        try:
            return Library(choice, builder.cuda_for(architectures))
        except builder.BuildError as error:
            logger.warning("The CUDA kernels were not built, because %s", error)
    try:
        return Library(choice)
    except builder.BuildError as error:
        logger.warning(
            "Running on Paddle's built-in operators, which are many times slower, because %s", error
        )
        return None


def library() -> Library | None:
    """Returns the ops, which are compiled on first use. If that fails, it warns once and returns None."""
    with _loading:
        return _load()


def gpu_of(tensor: paddle.Tensor) -> str | None:
    place = tensor.place
    return f"gpu:{place.gpu_device_id()}" if place.is_gpu_place() else None


def in_graph(tensor: paddle.Tensor) -> bool:
    """Tells whether a static graph is being traced. That takes built-in operators only; sizes may be -1."""
    return type(tensor) is paddle.pir.Value


def has_gpu_kernel(name: str, tensor: paddle.Tensor) -> bool:
    """Tells whether the tensor is on a GPU, and the op's kernel works there."""
    gpu = None if in_graph(tensor) else gpu_of(tensor)
    if not gpu:
        return False
    kernels = library()
    return kernels is not None and name in kernels.trusted.get(gpu, ())


def try_kernel(name: str, *arguments: Any) -> list[paddle.Tensor] | None:
    """Returns the kernel's outputs, or None if the reference must run.

    The first argument decides the device.
    """
    first = arguments[0]
    if in_graph(first):
        return None
    kernels = library()
    gpu = gpu_of(first)
    if gpu is None:
        return call(name, *arguments) if kernels and first.dtype == paddle.float32 else None
    if kernels is None or not has_gpu_kernel(name, first):
        device_error = kernels.device_errors.get(gpu) if kernels else None
        cause = device_error or "they need nvcc, and sm_80 or newer"
        _announce_reference(name, f"{gpu} has no working kernel for it ({cause})")
        return None
    if kernels.declined and _signature(name, arguments) in kernels.declined:
        return None
    try:
        return call(name, *arguments)
    except OSError as error:
        if _UNSUPPORTED not in str(error):
            raise
    kernels.declined.add(_signature(name, arguments))
    _announce_reference(name, f"its kernel does not take {first.dtype} with these sizes")
    return None


class Op(Generic[Arguments]):
    """Decorates a reference, so that a call first tries the kernel of the same name, with the same arguments.

    The decorated function runs if there is no such kernel for the call, and remains available as `reference`.
    """

    def __init__(self, reference: Callable[Arguments, paddle.Tensor]) -> None:
        self.reference = reference
        self.__name__ = reference.__name__

    def __call__(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> paddle.Tensor:
        plain = (list(value) if isinstance(value, Step) else value for value in arguments)
        outputs = try_kernel(self.__name__, *plain)
        return outputs[0] if outputs else self.reference(*arguments, **named)


def _signature(name: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the parts of a call that do not vary with the batch."""
    tensors = [(value.dtype, *value.shape[1:]) for value in arguments if isinstance(value, paddle.Tensor)]
    integers = [value for value in arguments if isinstance(value, int)]
    return name, *tensors, *integers


@functools.cache
def _announce_reference(name: str, reason: str) -> None:
    logger.warning("%s runs on Paddle's built-in operators, which are slower: %s", name, reason)


def run_custom_op(name: str, *arguments: Any) -> list[paddle.Tensor]:
    outputs: list[paddle.Tensor] = paddle._C_ops._run_custom_op(f"fdvl_{name}", *arguments)
    return outputs


RUN_OP = ContextVar("run_op", default=run_custom_op)  # A recording puts its checks around it.
RECORDING = ContextVar("recording", default=False)


def call(name: str, *arguments: Any) -> list[paddle.Tensor]:
    return RUN_OP.get()(name, *arguments)


def set_threads(count: int) -> None:
    """Sets how many threads serve the ops that the calling thread runs."""
    if kernels := library():
        kernels.functions.fdvl_set_threads(count)
    else:
        paddle.base.core.set_num_threads(count)


@contextlib.contextmanager
def int16_gemm(use_int16: bool = True) -> Iterator[None]:
    """Makes the calling thread's CPU kernels use the int16 GEMM within the block; see `FdvlContext`."""
    with contextlib.ExitStack() as stack:
        if use_int16 and (kernels := library()):
            previous = kernels.functions.fdvl_set_use_int16(1)
            stack.callback(kernels.functions.fdvl_set_use_int16, previous)
        yield
