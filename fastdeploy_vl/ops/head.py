"""Looks tokens up in the head's panels, so that a model with tied embeddings holds them once."""

from paddle import Tensor

from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.matrix import Matrix


def columns(ids: Tensor, head: Matrix) -> Tensor:
    """Turns int32 ids [rows] into their float32 embeddings [rows, in]."""
    layout = head.layout
    return native.call("columns", head.tensor, ids, layout.in_features, layout.out_features, layout.tag)[0]
