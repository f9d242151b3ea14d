"""Chooses the slots of a step that MLA reads with expanded keys and values, on a GPU.

A slot is one sequence's place in the batch. To expand is to project its cached latents up to each head's keys
and values. To absorb is to apply that projection to the queries and outputs instead; see `latent.py`.

Absorbing takes 3.4 times the multiplications for each pair of a query and a key. Expanding has a price for
each key instead, cached ones included, so it pays for chunks of a prefill and not for decoding.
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

MAX_EXPANDED_KEYS = 16_384  # A step expands at most this many keys, which bounds their memory.
_MIN_TOKENS = 64  # With fewer new tokens, the extra launches cost more than they save.


class StepPart(NamedTuple):
    """Some slots, as a step of their own."""

    step: Step
    cos_sin: Tensor
    rows: Tensor | None = None  # their rows within the whole step, or None for all rows

    def of(self, x: Tensor) -> Tensor:
        """Returns this part's rows of a tensor that has the whole step's."""
        return x if self.rows is None else paddle.gather(x, self.rows)


class Expansion(NamedTuple):
    """A step, divided into the slots that expand and the rest, which absorb."""

    part: StepPart  # the slots that expand
    key_rows: Tensor  # the cache's rows for all of the part's positions, slot by slot
    cu_seqlens_k: Tensor  # where each slot starts within `key_rows`, and then the end of the last
    rest: StepPart | None  # the slots that absorb, with any rows of padding
    order: Tensor  # where each of the step's rows lies among the part's and then the rest's


def plan_expansion(shape: Heads | LatentHeads, step: Step, cos_sin: Tensor) -> Expansion | None:
    """Divides a step into the slots that expand and the rest, or returns None if all absorb.

    It may copy the step's tensors to the host, so it cannot run within a CUDA graph.
    """
    if isinstance(shape, Heads) or cos_sin.shape[0] < _MIN_TOKENS or not _has_kernel(shape, cos_sin):
        return None
    # `new` and `cached` count each slot's tokens: those of this step, and those already in the KV cache.
    starts, new, prefilling, cached, tables = (tensor.numpy() for tensor in step)
    key_counts = cached + new
    chosen = (new >= _MIN_TOKENS) & (key_counts <= MAX_EXPANDED_KEYS) & (_saving(shape, cached, new) > 0)
    chosen &= np.cumsum(np.where(chosen, key_counts, 0)) <= MAX_EXPANDED_KEYS
    if not chosen.any():
        return None

    def put(values: Array) -> Tensor:
        return to_tensor(values.astype(np.int32), device_of(cos_sin))

    def rows_of(slots: Array) -> Array:
        return _joined([starts[slot] + np.arange(new[slot]) for slot in np.flatnonzero(slots)])

    def make_part(slots: Array, rows: Array) -> StepPart:
        arrays = np.cumsum([0, *new[slots]]), new[slots], prefilling[slots], cached[slots], tables[slots]
        indices = None if len(rows) == cos_sin.shape[0] else put(rows)
        part = StepPart(Step(*map(put, arrays)), cos_sin, indices)
        return part._replace(cos_sin=part.of(cos_sin))

    expanded_rows = rows_of(chosen)
    absorbed_rows = rows_of(~chosen)
    padding_rows = np.setdiff1d(np.arange(cos_sin.shape[0]), _joined([expanded_rows, absorbed_rows]))
    other_rows = _joined([absorbed_rows, padding_rows])
    return Expansion(
        part=make_part(chosen, expanded_rows),
        key_rows=put(_cache_rows(tables[chosen], key_counts[chosen])),
        cu_seqlens_k=put(np.cumsum([0, *key_counts[chosen]])),
        rest=make_part(~chosen, other_rows) if len(other_rows) else None,
        order=put(np.argsort(_joined([expanded_rows, other_rows]))),
    )


def _cache_rows(block_tables: Array, key_counts: Array) -> Array:
    """Returns the rows of the flattened cache that hold these slots' keys, slot by slot."""
    rows = block_tables[:, :, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)
    rows_by_slot = rows.reshape(len(block_tables), -1)
    return _joined([slot_rows[:count] for slot_rows, count in zip(rows_by_slot, key_counts, strict=True)])


def _has_kernel(shape: LatentHeads, tensor: Tensor) -> bool:
    fits = limits.supports_widths(shape.rank) and limits.supports_shared_keys(
        shape.nope_dim, shape.rope_dim, shape.value_dim
    )
    return fits and native.has_gpu_kernel("shared_key_attention", tensor)


def _saving(shape: LatentHeads, cached: Array, new: Array) -> Array:
    """Returns the multiplications that expanding saves each slot, for one head."""
    cached = cached.astype(float)
    new = new.astype(float)
    expanded_dim = shape.nope_dim + shape.value_dim
    pairs = new * (cached + new / 2)
    saved_in_attention = pairs * (2 * shape.rank - expanded_dim)
    absorbing_cost = new * shape.rank * (expanded_dim + shape.rope_dim)
    expanding_cost = (cached + new) * (shape.rank + shape.rope_dim) * expanded_dim
    saving: Array = saved_in_attention + absorbing_cost - expanding_cost
    return saving


def _joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int32), *arrays])
