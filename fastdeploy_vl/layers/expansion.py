"""Which of a step's slots MLA reads with expanded keys and values, on a GPU.

Absorbing takes 3.4 times the multiplications for each pair of a query and a key. Expanding has a price for
each key instead, cached ones included, so it pays for chunks of a prompt and not for decoding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.devices import device_of
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.layers.kit import Heads, LatentHeads
from fastdeploy_vl.ops import limits, native
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step

EXPANDED_KEYS = 16_384  # the most in a step, which bounds their memory
_MIN_TOKENS = 64  # for fewer, the further launches cost more than they save


class StepPart(NamedTuple):
    """Some slots, as a step of their own."""

    step: Step
    cos_sin: Tensor
    rows: Tensor | None = None  # theirs among the whole step's; None for all

    def of(self, x: Tensor) -> Tensor:
        return x if self.rows is None else paddle.gather(x, self.rows)


class Expansion(NamedTuple):
    part: StepPart
    key_rows: Tensor  # of the cache: all of the part's positions, slot by slot
    cu_seqlens_k: Tensor
    rest: StepPart | None
    order: Tensor  # where each of the step's rows lies among the part's and then the rest's


def plan_expansion(shape: Heads | LatentHeads, step: Step, cos_sin: Tensor) -> Expansion | None:
    """None if all slots absorb. It may read the step back, so it is not for a graph."""
    if isinstance(shape, Heads) or cos_sin.shape[0] < _MIN_TOKENS or not _has_kernel(shape, cos_sin):
        return None
    starts, new, prefilling, cached, tables = (tensor.numpy() for tensor in step)
    keys = cached + new
    chosen = (new >= _MIN_TOKENS) & (keys <= EXPANDED_KEYS) & (_saving(shape, cached, new) > 0)
    chosen &= np.cumsum(keys * chosen) <= EXPANDED_KEYS
    if not chosen.any():
        return None

    def put(values: Array) -> Tensor:
        return to_tensor(values.astype(np.int32), device_of(cos_sin))

    def rows_of(slots: Array) -> Array:
        return _joined([starts[slot] + np.arange(new[slot]) for slot in np.flatnonzero(slots)])

    def part(slots: Array, rows: Array) -> StepPart:
        arrays = np.cumsum([0, *new[slots]]), new[slots], prefilling[slots], cached[slots], tables[slots]
        indices = None if len(rows) == cos_sin.shape[0] else put(rows)
        own = StepPart(Step(*map(put, arrays)), cos_sin, indices)
        return own._replace(cos_sin=own.of(cos_sin))

    own, others = rows_of(chosen), rows_of(~chosen)
    others = _joined([others, np.setdiff1d(np.arange(cos_sin.shape[0]), _joined([own, others]))])  # padding
    places = (tables[chosen, :, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).reshape(chosen.sum(), -1)
    return Expansion(
        part(chosen, own),
        put(_joined([row[:count] for row, count in zip(places, keys[chosen], strict=True)])),
        put(np.cumsum([0, *keys[chosen]])),
        part(~chosen, others) if len(others) else None,
        put(np.argsort(_joined([own, others]))),
    )


def _has_kernel(shape: LatentHeads, tensor: Tensor) -> bool:
    fits = limits.widths(shape.rank) and limits.shared_keys(shape.nope_dim, shape.rope_dim, shape.value_dim)
    return fits and native.has_gpu_kernel("shared_key_attention", tensor)


def _saving(shape: LatentHeads, cached: Array, new: Array) -> Array:
    """By expanding, in multiplications for one head."""
    cached, new, expanded = cached.astype(float), new.astype(float), shape.nope_dim + shape.value_dim
    attending = new * (cached + new / 2) * (2 * shape.rank - expanded)
    absorbing = new * shape.rank * (expanded + shape.rope_dim)
    saving: Array = attending + absorbing - (cached + new) * (shape.rank + shape.rope_dim) * expanded
    return saving


def _joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int32), *arrays])
