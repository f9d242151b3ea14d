"""Stands in for the module `paddle.nn.functional`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tools.gpu_check.stand_in.tensor import Tensor, run, run_elementwise

silu = partial(run_elementwise, F.silu)
sigmoid = partial(run_elementwise, torch.sigmoid)
embedding = partial(run, F.embedding)


def softmax(x: Tensor) -> Any:
    return run(torch.softmax, x, -1)


def gelu(x: Tensor, approximate: bool) -> Any:
    return run_elementwise(partial(F.gelu, approximate="tanh" if approximate else "none"), x)


def one_hot(ids: Tensor, count: int) -> Any:
    return run(F.one_hot, ids, count).astype("float32")
