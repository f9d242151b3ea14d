"""Paddle has one current device for the whole process, and runs every GPU operator on that one."""

import contextlib
import threading
from collections.abc import Iterator

import paddle

_changed = threading.Condition()
_device, _before, _users = "", "", 0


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
