"""Resizes position tables and feature maps, by products with matrices of interpolation weights."""

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.ops.constants import constant


def linear_weights(source: int, target: int) -> Array:
    """Returns [target, source] weights of linear interpolation between the centres of pixels."""
    centres = ((np.arange(target) + 0.5) * source / target - 0.5).clip(0, source - 1)
    weights: Array = np.maximum(1 - np.abs(centres[:, None] - np.arange(source)), 0)
    return weights.astype(FLOAT32)


def bicubic_weights(source: int, target: int) -> Array:
    """Returns [target, source] weights of antialiased bicubic interpolation, as in Pillow and PyTorch."""
    scale = source / target
    centres = (np.arange(target) + 0.5) * scale - 0.5
    # Shrinking stretches the filter, so that every source pixel counts.
    distances = np.abs(centres[:, None] - np.arange(source)) / max(scale, 1)
    # These are the two pieces of Keys' cubic with a = -0.5.
    near = 1.5 * distances**3 - 2.5 * distances**2 + 1
    far = -0.5 * distances**3 + 2.5 * distances**2 - 4 * distances + 2
    weights = np.select([distances < 1, distances < 2], [near, far])
    normalized: Array = weights / weights.sum(axis=1, keepdims=True)
    return normalized.astype(FLOAT32)


def resize_rows(table: Tensor, weights: Array) -> Tensor:
    """Resizes [source, width] to [target, width], computing in float32."""
    return paddle.matmul(constant(weights, table), table.astype("float32")).astype(table.dtype)


def resize_square(cells: Tensor, weights: Array) -> Tensor:
    """Resizes [source * source, width] to [target * target, width], computing in float32."""
    target, source = weights.shape
    matrix = constant(weights, cells)
    x = paddle.matmul(matrix, cells.astype("float32").reshape([source, -1]))
    x = paddle.matmul(matrix, x.reshape([target, source, -1]))
    return x.flatten(0, 1).astype(cells.dtype)
