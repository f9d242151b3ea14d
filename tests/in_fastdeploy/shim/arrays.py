"""Lets a stand-in be written in NumPy, and write in place as its kernel does."""

import functools
import os

import numpy as np
import paddle

from tests.in_fastdeploy.shim.graphs import recorded
from tests.in_fastdeploy.shim.memory import view

KERNELS = {}


def on_arrays(function):
    def inward(value):
        return view(value) if isinstance(value, paddle.Tensor) else value

    def outward(value):
        return paddle.to_tensor(np.array(value, order="C")) if isinstance(value, np.ndarray) else value

    @functools.wraps(function)
    def call(*arguments, **options):
        result = function(*map(inward, arguments), **{name: inward(value) for name, value in options.items()})
        return tuple(map(outward, result)) if isinstance(result, tuple) else outward(result)

    return recorded(call)


def kernel(function):
    """Stands in for the compiled op of the same name."""
    broken = function.__name__ == os.environ.get("STAND_IN_BROKEN")  # for the tests of `doctor`
    KERNELS[function.__name__] = on_arrays(_negated(function) if broken else function)
    return function


def _negated(function):
    return lambda *arguments: tuple(-part for part in function(*arguments))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def swiglu(x):
    gate, up = np.split(x, 2, -1)
    return gate * (1 + np.tanh(gate / 2)) / 2 * up
