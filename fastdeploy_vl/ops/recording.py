"""Records the kernel calls of a function, to replay them in one call: on a GPU, as a CUDA graph."""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.ops import native

_COMPARED_BYTES = 64  # A tensor's state includes at most this many of its first bytes.


class NotReplayable(Exception):
    """The function used an operator besides our kernels, whose result a replay would freeze."""


class Recording:
    """The kernel calls that a function made, with the tensors that they read and write."""

    def __init__(
        self,
        kernels: native.Library,
        function: Callable[[], Sequence[Tensor]],
        inputs: Iterable[Tensor] | None,
    ) -> None:
        """Runs `function` once. It may read `inputs`, which must never move, and its kernels' results.

        Checking that takes longer than the function. Pass None if it has passed with the same shapes.
        """
        self._functions = kernels.functions
        self._handle = ctypes.c_void_p(self._functions.fdvl_begin_recording())
        # The recording is freed with the GIL held, since the tensors that it keeps may wrap NumPy arrays.
        free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("fdvl_free_recording", self._functions))
        weakref.finalize(self, free, self._handle).atexit = False
        self._known = {tensor.data_ptr(): (tensor, _state(tensor)) for tensor in inputs or ()}
        token = native.RUN_OP.set(native.run_custom_op if inputs is None else self._checked_call)
        active = native.RECORDING.set(True)
        try:
            self.outputs = function()
            if inputs is not None:
                known = [tensor for tensor, _ in self._known.values()]
                self._check("the recording", [*self.outputs, *known])
        finally:
            native.RUN_OP.reset(token)
            native.RECORDING.reset(active)
            error = self._functions.fdvl_end_recording()
        if error:
            raise NotReplayable(f"CUDA did not capture them: {error.decode()}")

    def replay(self) -> None:
        """Recomputes `outputs` in place from the inputs' present contents. It does not wait for a GPU."""
        _checked(self._functions.fdvl_replay(self._handle))

    def upload(self, tensor: Tensor, values: Array) -> None:
        """Overwrites the start of an input on the GPU, after the replays that are under way."""
        self._copy(self._functions.fdvl_upload, tensor.data_ptr(), values.ctypes.data, values.nbytes)

    def download(self, tensor: Tensor, dtype: type[np.generic]) -> Array:
        """Returns an output's values, once the replays on the GPU have ended."""
        values = np.empty(tensor.shape, dtype)
        self._copy(self._functions.fdvl_download, values.ctypes.data, tensor.data_ptr(), values.nbytes)
        return values

    def _copy(self, function: Callable[..., bytes | None], target: int, source: int, size: int) -> None:
        error = function(
            self._handle, ctypes.c_void_p(target), ctypes.c_void_p(source), ctypes.c_size_t(size)
        )
        _checked(error)

    def _checked_call(self, name: str, *arguments: Any) -> list[Tensor]:
        self._check(name, _tensors_among(arguments))
        outputs = native.run_custom_op(name, *arguments)  # They include the inputs that the op changes.
        self._known.update((tensor.data_ptr(), (tensor, _state(tensor))) for tensor in outputs)
        return outputs

    def _check(self, user: str, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            original, state = self._known.get(tensor.data_ptr(), (tensor, None))
            # Paddle would pass the kernel a copy of a strided tensor.
            if state != _state(original) or not tensor.is_contiguous():
                raise NotReplayable(f"another operator has made or changed a tensor of {user}")


def _tensors_among(arguments: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors among an op's arguments, some of which are lists."""
    tensors = []
    for argument in arguments:
        values = argument if isinstance(argument, list) else [argument]
        tensors += [value for value in values if isinstance(value, Tensor)]
    return tensors


def _checked(error: bytes | None) -> None:
    if error:
        raise FastDeployVLError(f"a recorded step failed: {error.decode()}")


def _state(tensor: Tensor) -> tuple[int, bytes]:
    """Returns a value that changes when the tensor is written to.

    Paddle counts a tensor's changes, except for whole copies into it. Those show in its first bytes.
    """
    readable = 0 if native.gpu_of(tensor) else min(math.prod(tensor.shape), _COMPARED_BYTES)
    return tensor.inplace_version, ctypes.string_at(tensor.data_ptr(), readable)
