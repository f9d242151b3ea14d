"""The module `paddle.nn.functional`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tools.gpu_check.stand_in.tensor import Tensor, run

silu, sigmoid, embedding = (partial(run, function) for function in (F.silu, torch.sigmoid, F.embedding))


def softmax(x: Tensor) -> Any:
    return run(torch.softmax, x, -1)


def gelu(x: Tensor, approximate: bool) -> Any:
    return run(partial(F.gelu, approximate="tanh" if approximate else "none"), x)


def one_hot(ids: Tensor, count: int) -> Any:
    return run(F.one_hot, ids, count).astype("float32")
