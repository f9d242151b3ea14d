"""SAM's attention within square windows, with decomposed relative positions.

A score gains query . row_table[the key's offset in rows], and likewise for the columns. The CPU kernel adds
those biases itself. Elsewhere each head is widened: a query by its bias for every row and every column, and a
key by its own row and column, one-hot. Plain attention then does the rest, and keeps no matrix of scores.
"""

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.dtypes import FLOAT32
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.attention import shared_key_attention, varlen_attention
from fastdeploy_vl.ops.constants import constant, equal_sequences, first_axis, indices
from fastdeploy_vl.ops.strides import contiguous

_HEAD_MULTIPLE = 8  # The CUDA kernel takes heads whose size is a multiple of this.


def window_attention(qkv: Tensor, row_table: Tensor, column_table: Tensor, heads: int) -> Tensor:
    """Attends within each window: [tokens, 3 * heads * head_dim] -> [tokens, heads * head_dim].

    The tokens come window by window, and row by row in each. A table is [2 * window - 1, head_dim].
    """
    if native.in_graph(qkv):
        return window_attention_reference(qkv, row_table, column_table, heads)
    if native.gpu_of(qkv):
        return window_attention_with_shared_keys(qkv, row_table, column_table, heads)
    cu_seqlens = equal_sequences(qkv, _window_of(row_table) ** 2)
    scale = row_table.shape[1] ** -0.5
    outputs = native.try_kernel("window_attention", qkv, cu_seqlens, row_table, column_table, heads, scale)
    return outputs[0] if outputs else window_attention_reference(qkv, row_table, column_table, heads)


def window_attention_reference(qkv: Tensor, row_table: Tensor, column_table: Tensor, heads: int) -> Tensor:
    """Gives each head a copy of the one-hot part of its keys, and widens the values with zeros."""
    head_dim = row_table.shape[1]
    window = _window_of(row_table)
    query, key, value = qkv.reshape([-1, 3, heads, head_dim]).unbind(1)
    query = _widened_query(query, row_table, column_table)
    places = _one_hot_places(qkv, window, query.shape[2] - head_dim).unsqueeze(1).tile([1, heads, 1])
    key = paddle.concat([key, places], axis=2)
    value = paddle.concat([value, paddle.zeros_like(places)], axis=2)
    widened = paddle.concat([query, key, value], axis=1).flatten(1)
    mixed = varlen_attention.reference(widened, equal_sequences(qkv, window**2), heads, 1.0)
    return mixed.reshape([-1, heads, query.shape[2]])[:, :, :head_dim].flatten(1)


def window_attention_with_shared_keys(
    qkv: Tensor, row_table: Tensor, column_table: Tensor, heads: int
) -> Tensor:
    """Attends as GPUs do, where all heads share the one-hot part of their keys."""
    head_dim = row_table.shape[1]
    window = _window_of(row_table)
    query, key, value = qkv.reshape([-1, 3, heads, head_dim]).unbind(1)
    query = _widened_query(query, row_table, column_table)
    places = _one_hot_places(qkv, window, query.shape[2] - head_dim)
    keys_values = paddle.concat([key, value], axis=2).flatten(1)
    cu_seqlens = equal_sequences(qkv, window**2)
    return shared_key_attention(
        query.flatten(1), keys_values, places, cu_seqlens, cu_seqlens, heads, head_dim, 1.0, False
    )


def _window_of(table: Tensor) -> int:
    return int(table.shape[0] + 1) // 2


def _widened_query(query: Tensor, row_table: Tensor, column_table: Tensor) -> Tensor:
    """Returns the scaled query, then its biases for the rows and the columns, then any padding."""
    _, _, head_dim = query.shape
    query = contiguous(query)
    parts = [
        query * head_dim**-0.5,
        _biases(query, row_table, by_row=True),
        _biases(query, column_table, by_row=False),
    ]
    width = head_dim + 2 * _window_of(row_table)
    padding = -width % _HEAD_MULTIPLE
    if padding:
        parts.append(paddle.zeros_like(query[:, :, :1]).tile([1, 1, padding]))
    return paddle.concat(parts, axis=2)


def _biases(query: Tensor, table: Tensor, *, by_row: bool) -> Tensor:
    """Returns what a key in each row, or column, adds to a query's score.

    [tokens, heads, head_dim] -> [tokens, heads, window]
    """
    _, heads, head_dim = query.shape
    window = _window_of(table)
    steps = np.arange(window)
    offsets = indices(steps[:, None] - steps + window - 1, table)
    entries = paddle.gather(table, offsets).reshape([window, window, head_dim])

    # Queries that share their row, or their column, use the same entries. So that axis goes first.
    to_front = [1, 0, 2, 3] if by_row else [2, 0, 1, 3]
    to_back = [1, 0, 2, 3] if by_row else [1, 2, 0, 3]
    grouped = query.reshape([-1, window, window, heads * head_dim]).transpose(to_front)
    biases = paddle.matmul(grouped.reshape([window, -1, head_dim]), entries, transpose_y=True)
    biases = biases.reshape([window, -1, window, heads * window]).transpose(to_back)
    biases = biases.reshape([-1, heads, window])
    # oneDNN's passes fail on a transpose, reshape and concat in a row. This clip changes no value.
    return biases.clip() if native.in_graph(biases) else biases


def _one_hot_places(qkv: Tensor, window: int, width: int) -> Tensor:
    """Returns [tokens, width], with a one at each token's row, and one at `window` plus its column."""
    rows, columns = np.divmod(np.arange(window**2), window)
    identity = constant(np.eye(width, dtype=FLOAT32), qkv)
    places = paddle.gather(identity, indices(rows, qkv))
    places = places + paddle.gather(identity, indices(window + columns, qkv))
    return places.astype(qkv.dtype).tile([first_axis(qkv) // window**2, 1])
