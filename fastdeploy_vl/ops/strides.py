"""Keeps strided views away from Paddle's elementwise operators.

On a GPU, Paddle 3.3.1 runs arithmetic, comparisons and activations on a strided view with a kernel that
writes out of bounds (`args[idx]` in its elementwise_stride_base.cu.h). Slices, `chunk`, `unbind` and
`transpose` can all return such views, and `astype` keeps one if the type does not change.
"""

from paddle import Tensor

from fastdeploy_vl.ops import native


def contiguous(x: Tensor) -> Tensor:
    """Returns a copy of a strided view, and any other tensor as it is. A static graph has no views."""
    return x if native.in_graph(x) else x.contiguous()
