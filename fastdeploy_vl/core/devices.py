"""Lets threads take turns at Paddle's current GPU.

Paddle has one current device for the whole process, and runs every GPU operator on that one. So a thread
claims a GPU, and those that want another one wait. A thread has at most one claim, and never keeps it while
it waits for another.
"""

import contextlib
import threading
from collections.abc import Iterator

import paddle


class _Claim(threading.local):
    """The GPU that a thread has claimed, if any."""

    gpu: str | None = None


_own_claim = _Claim()
_changed = threading.Condition()  # It guards the three variables below.
_claimed_gpu = ""
_previous_device = ""  # This becomes current again when the last claim ends.
_num_claims = 0


def gpu_index(gpu: str) -> int:
    """Returns the number in a name such as "gpu:1"."""
    return int(gpu.removeprefix("gpu:"))


def device_of(tensor: paddle.Tensor) -> str:
    """Returns "cpu", or a name such as "gpu:1"."""
    place = tensor.place
    return f"gpu:{place.gpu_device_id()}" if place.is_gpu_place() else "cpu"


def wait_for(tensor: paddle.Tensor) -> None:
    """Waits until a GPU has computed the tensor, and lets other Python threads run meanwhile."""
    # Reading a row back releases the GIL. The row is cloned, since Paddle reads all the memory of a view.
    tensor[:1].clone().numpy()


def using(device: str) -> contextlib.AbstractContextManager[None]:
    """Makes a GPU current, and afterwards what was. Threads that want another GPU wait meanwhile.

    The CPU needs none of this, as long as every new tensor is given its place.
    """
    if device == "cpu":
        return contextlib.nullcontext()
    return _claiming(device)


def released() -> contextlib.AbstractContextManager[None]:
    """Gives up the calling thread's GPU during the block, to wait on a thread that may need another."""
    return _claiming(None)


@contextlib.contextmanager
def _claiming(gpu: str | None) -> Iterator[None]:
    outer = _own_claim.gpu
    try:
        _change_claim(gpu)
        yield
    finally:
        _change_claim(outer)


def _change_claim(gpu: str | None) -> None:
    if gpu == _own_claim.gpu:
        return
    with _changed:
        if _own_claim.gpu:
            _release()
        if gpu:
            _acquire(gpu)


def _acquire(gpu: str) -> None:
    global _claimed_gpu, _previous_device, _num_claims
    _changed.wait_for(lambda: _num_claims == 0 or _claimed_gpu == gpu)
    if _num_claims == 0:
        _previous_device = paddle.get_device()
        _claimed_gpu = gpu
        if _previous_device != gpu:
            paddle.set_device(gpu)
    _num_claims += 1
    _own_claim.gpu = gpu


def _release() -> None:
    global _num_claims
    _own_claim.gpu = None
    _num_claims -= 1
    _changed.notify_all()
    if _num_claims == 0 and _previous_device != _claimed_gpu:
        paddle.set_device(_previous_device)
