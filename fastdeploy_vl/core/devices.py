"""Paddle has one current device for the whole process, and runs every GPU operator on that one.

So threads take turns: a thread claims a GPU, and those that want another one wait. A thread has at most one
claim, and never keeps it while it waits for another.
"""

import contextlib
import threading
from collections.abc import Iterator

import paddle


class _Claim(threading.local):
    gpu: str | None = None


_own_claim = _Claim()
_changed = threading.Condition()
_device, _before, _users = "", "", 0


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
    return contextlib.nullcontext() if device == "cpu" else _claiming(device)


def released() -> contextlib.AbstractContextManager[None]:
    """Gives up the calling thread's GPU meanwhile. It is for waiting on a thread that may need another."""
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
    global _device, _before, _users
    _changed.wait_for(lambda: not _users or _device == gpu)
    if not _users:
        _device, _before = gpu, paddle.get_device()
        if _before != gpu:
            paddle.set_device(gpu)
    _users += 1
    _own_claim.gpu = gpu


def _release() -> None:
    global _users
    _own_claim.gpu = None
    _users -= 1
    _changed.notify_all()
    if not _users and _before != _device:
        paddle.set_device(_before)
