"""The description of a step's sequences, as FastDeploy's ForwardMeta has it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core.dtypes import Array

BLOCK_SIZE = 64  # A block of the KV cache holds this many tokens.


class Sequence(NamedTuple):
    """One busy slot, read back to the host for the references."""

    tokens: slice  # its packed rows
    cached: int  # tokens in the KV cache before this step
    blocks: Array  # the cache block of each position, cached or new
    offsets: Array  # each position's place in its block


class Step(NamedTuple):
    """The int32 arrays of `FdvlStep` in fdvl_ops.h. A slot is one sequence's place in the batch."""

    cu_seqlens_q: Tensor  # the row at which each slot's new tokens start, and then the end of the last
    seq_lens_this_time: Tensor  # each slot's new tokens; 0 if it is idle
    seq_lens_encoder: Tensor  # the same for a prefill, but 0 for a slot that decodes
    seq_lens_decoder: Tensor  # each slot's tokens in the KV cache before this step
    block_tables: Tensor  # [slots, blocks]: each slot's blocks of the KV cache, in order

    def sequences(self) -> Iterator[Sequence]:
        starts, counts, _, cached, tables = (tensor.numpy() for tensor in self)
        for slot in np.flatnonzero(counts):
            positions = np.arange(cached[slot] + counts[slot])
            indices, offsets = np.divmod(positions, BLOCK_SIZE)
            blocks = tables[slot, indices].astype(np.int64)
            tokens = slice(int(starts[slot]), int(starts[slot] + counts[slot]))
            yield Sequence(tokens, int(cached[slot]), blocks, offsets)
