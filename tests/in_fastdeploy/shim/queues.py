"""Stand-ins for the ops that return tokens by default, over the same System V queue with the same sizes."""

import ctypes
import os

import numpy as np

from tests.in_fastdeploy.shim import source
from tests.in_fastdeploy.shim.arrays import kernel

_SLOTS = source.defined("save_with_output_msg.h", "MAX_BSZ")
_LOGPROBS = source.defined("save_output_msg_with_topk.cc", "K") + 1
# The C library's `ftok` takes only the low byte of the id.
_ID_MASK = 0xFFFFF if "custom_ftok" in source.text_of("save_with_output_msg.cc") else 0xFF
_PACKS_LOGPROBS = "<< 16" in source.text_of("save_output_msg_with_topk.cc")
_TOKENS = np.dtype([("type", "i8"), ("words", "i4", _SLOTS + 2)])
_WITH_LOGPROBS = np.dtype(
    [
        ("type", "i8"),
        ("words", "i4", _SLOTS * _LOGPROBS + 2),
        ("scores", "f4", _SLOTS * _LOGPROBS),
        ("ranks", "i4", _SLOTS),
    ]
)
_PREEMPTED, _NOTHING = -9, -2
_CREATE, _NO_WAIT = 0o1600, 0o4000

_libc = ctypes.CDLL(None)


def _addressed(message):
    queue = _libc.msgget(1 << 20 | int(os.environ["INFERENCE_MSG_QUEUE_ID"]) & _ID_MASK, _CREATE)
    return queue, ctypes.c_void_p(message.ctypes.data), ctypes.c_size_t(message.itemsize - 8)


def _send(message):
    """As in the real op, a message that Linux refuses is lost."""
    message["type"] = 1
    if _libc.msgsnd(*_addressed(message), 0) == -1:
        print("full msg buffer")


def _receive(layout, wait):
    message = np.zeros((), layout)
    if _libc.msgrcv(*_addressed(message), ctypes.c_long(0), 0 if wait else _NO_WAIT) == -1:
        message["words"][0] = _NOTHING
    return message


@kernel
def save_output(tokens, _busy, preempted, rank, each_rank):
    if each_rank or not rank:
        message, count = np.zeros((), _TOKENS), len(tokens)
        message["words"][: count + 2] = [1, count, *np.where(preempted[:count], _PREEMPTED, tokens).flat]
        _send(message)


@kernel
def get_output(words, _rank, wait):
    words.flat = _receive(_TOKENS, wait)["words"]


@kernel
def save_output_topk(tokens, ids, scores, ranks, _busy, preempted, rank):
    assert _PACKS_LOGPROBS, "this release's layout of the message has no stand-in"
    if not rank:
        message, count = np.zeros((), _WITH_LOGPROBS), len(tokens)
        ids = np.where(preempted[:count], _PREEMPTED, np.hstack([tokens, ids[:count, 1:]]))
        message["words"][: ids.size + 2] = [1, count | ids.shape[1] << 16, *ids.flat]
        message["scores"][: ids.size], message["ranks"][:count] = scores[:count].ravel(), ranks[:count]
        _send(message)


@kernel
def get_output_topk(words, scores, ranks, _most, _rank, wait):
    message = _receive(_WITH_LOGPROBS, wait)
    words.flat, scores.flat, ranks.flat = message["words"], message["scores"], message["ranks"]
