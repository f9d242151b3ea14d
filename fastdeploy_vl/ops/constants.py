"""Small tables that are computed on the host, for eager code and for exported graphs alike."""

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.devices import device_of
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.ops import native


def constant(values: Array, beside: Tensor) -> Tensor:
    """Puts the values where `beside` is: on its device, or into the graph that is being traced."""
    if native.in_graph(beside):
        return paddle.assign(np.ascontiguousarray(values))
    return to_tensor(values, device_of(beside))


def indices(values: Array, beside: Tensor) -> Tensor:
    """Returns the values as a flat int32 constant, as `paddle.gather` takes them."""
    return constant(values.astype(np.int32).ravel(), beside)


def first_axis(x: Tensor) -> int | Tensor:
    """Returns the length of the first axis. A graph knows it only when it runs, and gives a tensor."""
    return paddle.shape(x)[0].astype("int32") if native.in_graph(x) else x.shape[0]


def equal_sequences(rows: Tensor, length: int) -> Tensor:
    """Returns the `cu_seqlens` that part packed rows into sequences of this length."""
    count = first_axis(rows) // length
    device = None if native.in_graph(rows) else rows.place
    return paddle.arange(count + 1, dtype="int32", device=device) * length
