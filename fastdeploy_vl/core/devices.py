"""Paddle has one current device for the whole process, and runs every GPU operator on that one."""

import contextlib
import threading
from collections.abc import Iterator

import paddle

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


@contextlib.contextmanager
def using(device: str) -> Iterator[None]:
    """Makes a GPU current, and afterwards what was. Threads that want another GPU wait meanwhile.

    The CPU needs none of this, as long as every new tensor is given its place.
    """
    global _device, _before, _users
    if device == "cpu":
        yield
        return
    with _changed:
        _changed.wait_for(lambda: not _users or _device == device)
        if not _users:
            _device, _before = device, paddle.get_device()
            if _before != device:
                paddle.set_device(device)
        _users += 1
    try:
        yield
    finally:
        with _changed:
            _users -= 1
            if not _users and _before != device:
                paddle.set_device(_before)
            _changed.notify_all()
