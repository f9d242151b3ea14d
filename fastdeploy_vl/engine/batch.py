"""The arrays that describe one step to the model."""

from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32
from fastdeploy_vl.engine.request import Chunk
from fastdeploy_vl.layers.attention import StepContext
from fastdeploy_vl.models.decoder_config import Rope
from fastdeploy_vl.ops.step import Step


class Batch:
    """Host buffers for a fixed number of slots and tokens. On the CPU its tensors are views of them."""

    def __init__(self, slots: int, tokens: int, max_blocks: int, rope: Rope) -> None:
        self._rope = rope
        self._ids, self._positions = np.zeros(tokens, np.int32), np.zeros((3, tokens), np.int32)
        self._cos_sin = np.zeros((tokens, rope.width), FLOAT32)
        self._starts = np.zeros(slots + 1, np.int32)
        self._lengths = np.zeros((3, slots), np.int32)  # this time, encoder, decoder
        self._tables = np.full((slots, max_blocks), -1, np.int32)

    def fill(self, chunks: Sequence[Chunk]) -> None:
        row = 0
        for slot, chunk in enumerate(chunks):
            request, start, end = chunk
            count = end - start
            self._ids[row : row + count] = request.token_ids[start:end]
            self._positions[:, row : row + count] = request.prompt.positions(start, end)
            self._lengths[:, slot] = count, 0 if chunk.decoding else count, start
            self._tables[slot, : len(request.blocks)] = request.blocks
            self._starts[slot + 1] = row = row + count
        self._cos_sin[:] = self._rope.cos_sin(self._positions)

    def tensors(self, caches: Sequence[Sequence[Tensor]], device: str) -> tuple[Tensor, StepContext]:
        """The token ids, and what the layers need."""
        step = Step(*(to_tensor(array, device) for array in (self._starts, *self._lengths, self._tables)))
        return to_tensor(self._ids, device), StepContext(step, to_tensor(self._cos_sin, device), caches)
