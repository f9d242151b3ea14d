"""The image encoder across the ranks of a tensor-parallel group."""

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
        self._rank, self._ranks = parallel_config.tensor_parallel_rank, parallel_config.tensor_parallel_size
        self._group, self._hidden, self._dtype = parallel_config.tp_group, hidden, dtype

    def __call__(self, count: int, encode: Callable[[Sequence[int]], list[Tensor]]) -> list[Tensor]:
        indices = range(self._rank, count, self._ranks)
        own = dict(zip(indices, encode(indices), strict=True))
        rows = paddle.to_tensor(
            np.array([own[i].shape[0] if i in own else 0 for i in range(count)], np.int32)
        )
        paddle.distributed.all_reduce(rows, group=self._group)
        sizes = rows.tolist()
        # Adding zeros is exact, and needs no padding of unequal parts as a gather would.
        parts = [
            own[i] if i in own else paddle.zeros([size, self._hidden], self._dtype)
            for i, size in enumerate(sizes)
        ]
        joined = paddle.concat(parts)
        paddle.distributed.all_reduce(joined, group=self._group)
        return list(joined.split(sizes))


def use_paddle_flash_attention(encoder: nn.Layer) -> None:
    """Gives the towers the attention that FastDeploy's own towers use."""
    for layer in encoder.sublayers():
        if isinstance(layer, VitBlock):
            layer.attention = _flash_attention


def _flash_attention(qkv: Tensor, cu_seqlens: Tensor, heads: int, scale: float) -> Tensor:
    query, key, value = qkv.reshape([qkv.shape[0], 3, heads, -1]).unbind(1)
    longest = int(cu_seqlens.diff().max())
    return flash_attn_unpadded(
        query, key, value, cu_seqlens, cu_seqlens, longest, longest, scale, training=False
    )[0].flatten(1)
