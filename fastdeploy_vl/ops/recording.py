"""Records the kernel calls of a function on the CPU, to replay them in one call as a CUDA graph would."""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from paddle import Tensor

from fastdeploy_vl.ops import native


class NotReplayable(Exception):
    """The function used an operator besides our kernels, whose result a replay would freeze."""


class Recording:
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
        # Freed with the GIL held, since the tensors that it keeps may wrap NumPy arrays.
        free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("fdvl_free_recording", self._functions))
        weakref.finalize(self, free, self._handle).atexit = False
        self._known = {tensor.data_ptr(): (tensor, _state(tensor)) for tensor in inputs or ()}
        token = native.RUN_OP.set(native.run_custom_op if inputs is None else self._checked_call)
        try:
            self.outputs = function()
            if inputs is not None:
                self._check("the recording", [*self.outputs, *(tensor for tensor, _ in self._known.values())])
        finally:
            native.RUN_OP.reset(token)
            self._functions.fdvl_end_recording()

    def replay(self) -> None:
        """Recomputes `outputs` in place from the inputs' present contents."""
        self._functions.fdvl_replay(self._handle)

    def _checked_call(self, name: str, *arguments: Any) -> list[Tensor]:
        listed = (value for each in arguments for value in (each if isinstance(each, list) else [each]))
        self._check(name, [value for value in listed if isinstance(value, Tensor)])
        outputs = native.run_custom_op(name, *arguments)  # they include the inputs that it changes
        self._known.update((tensor.data_ptr(), (tensor, _state(tensor))) for tensor in outputs)
        return outputs

    def _check(self, user: str, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            original, state = self._known.get(tensor.data_ptr(), (tensor, None))
            if state != _state(original) or not tensor.is_contiguous():  # Paddle would pass a copy
                raise NotReplayable(f"another operator has made or changed a tensor of {user}")


def _state(tensor: Tensor) -> tuple[int, bytes]:
    """Paddle counts a tensor's changes, except for whole copies into it. Those show in its first bytes."""
    return tensor.inplace_version, ctypes.string_at(tensor.data_ptr(), min(math.prod(tensor.shape), 64))
