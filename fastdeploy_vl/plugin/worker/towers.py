"""Adapts the image encoder to a worker: splits it over the ranks, and can replace its attention."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn.functional.flash_attention import flash_attn_unpadded

from fastdeploy_vl.models.vit import VitBlock


class RankSplit:
    """A `WorkSplit`: each rank encodes every n-th tile or image, and all get every result."""

    def __init__(self, parallel_config: Any, hidden: int, dtype: str) -> None:
        self._rank = parallel_config.tensor_parallel_rank
        self._ranks = parallel_config.tensor_parallel_size
        self._group = parallel_config.tp_group
        self._hidden = hidden
        self._dtype = dtype

    def __call__(self, count: int, encode: Callable[[Sequence[int]], list[Tensor]]) -> list[Tensor]:
        own_indices = range(self._rank, count, self._ranks)
        own_results = dict(zip(own_indices, encode(own_indices), strict=True))
        row_counts = self._share_row_counts(own_results, count)

        # Each rank fills in zeros for the others' results, and all are summed. Adding zeros is exact, and
        # needs no padding of unequal parts as a gather would.
        parts = []
        for index, rows in enumerate(row_counts):
            if index in own_results:
                parts.append(own_results[index])
            else:
                parts.append(paddle.zeros([rows, self._hidden], self._dtype))
        joined = paddle.concat(parts)
        paddle.distributed.all_reduce(joined, group=self._group)
        return list(joined.split(row_counts))

    def _share_row_counts(self, own_results: dict[int, Tensor], count: int) -> list[int]:
        """Returns the number of rows in each result, whichever rank has it."""
        own_counts = np.zeros(count, np.int32)
        for index, result in own_results.items():
            own_counts[index] = result.shape[0]
        counts = paddle.to_tensor(own_counts)
        paddle.distributed.all_reduce(counts, group=self._group)
        return list(counts.tolist())


def use_paddle_flash_attention(encoder: nn.Layer) -> None:
    """Gives the towers the attention that FastDeploy's own towers use."""
    for layer in encoder.sublayers():
        if isinstance(layer, VitBlock):
            layer.attention = _flash_attention


def _flash_attention(qkv: Tensor, cu_seqlens: Tensor, heads: int, scale: float) -> Tensor:
    query, key, value = qkv.reshape([qkv.shape[0], 3, heads, -1]).unbind(1)
    max_length = int(cu_seqlens.diff().max())
    outputs = flash_attn_unpadded(
        query, key, value, cu_seqlens, cu_seqlens, max_length, max_length, scale, training=False
    )
    return outputs[0].flatten(1)
