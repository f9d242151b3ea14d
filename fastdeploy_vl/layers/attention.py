"""The embedded kit's plain attention over the paged cache, and what a step tells attention layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paddle import Tensor, nn

from fastdeploy_vl.layers.expansion import Expansion
from fastdeploy_vl.layers.kit import Heads, LatentHeads
from fastdeploy_vl.ops import attention, rope
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step


@dataclass(frozen=True)
class StepContext:
    step: Step
    cos_sin: Tensor
    # A layer's index gives its caches, as `cache_block_shapes` lists them. A pipeline stage has only its own.
    caches: Sequence[Sequence[Tensor]] | Mapping[int, Sequence[Tensor]]
    expansion: Expansion | None = None


def cache_block_shapes(shape: Heads | LatentHeads) -> list[tuple[int, int, int]]:
    """Returns the shape of one block in each of a layer's caches: keys and values, or the latent alone."""
    if isinstance(shape, LatentHeads):
        return [(1, BLOCK_SIZE, shape.rank + shape.rope_dim)]
    return [(shape.kv_heads, BLOCK_SIZE, shape.head_dim)] * 2


class PagedAttention(nn.Layer):
    def __init__(self, index: int, shape: Heads) -> None:
        super().__init__()
        self.index = index
        self.scale = shape.head_dim**-0.5

    def forward(self, qkv: Tensor, context: StepContext) -> Tensor:
        keys, values = context.caches[self.index]
        query = rope.rope_cache(qkv, context.cos_sin, keys, values, context.step)
        return attention.paged_attention(query, keys, values, context.step, self.scale)
