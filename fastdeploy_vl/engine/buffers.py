"""The arrays that describe a step to the model. They never move, so a recording sees each new step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32
from fastdeploy_vl.engine.memory import MemoryPlan
from fastdeploy_vl.engine.request import Chunk, Draw
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.ops import sampling
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step


class StepShape(NamedTuple):
    slots: int
    tokens: int
    draws: int
    top: int  # the most best tokens that a draw reports


class StepTensors(NamedTuple):
    ids: Tensor
    cos_sin: Tensor
    step: Step
    draws: list[Tensor]  # the arguments of `sampling.sample` that follow the logits


class StepBuffers:
    """Sized for the largest step. Their pages take memory only once they are used."""

    def __init__(self, config: DecoderConfig, plan: MemoryPlan) -> None:
        slots, tokens, self._rope = plan.step_slots, plan.step_tokens, config.rope
        self._ids, self._positions = np.zeros(tokens, np.int32), np.zeros((3, tokens), np.int32)
        self._cos_sin = np.zeros((tokens, config.rope.width), FLOAT32)
        self._starts = np.zeros(slots + 1, np.int32)
        self._lengths = np.zeros((3, slots), np.int32)  # this time, encoder, decoder
        self._tables = np.zeros((slots, math.ceil(plan.context / BLOCK_SIZE)), np.int32)
        self._settings = np.zeros(tokens, sampling.ROW)
        self._adjustments = np.zeros(slots * min(config.vocab_size, plan.context) + 1, sampling.ADJUSTMENT)
        self._masks = np.zeros((tokens, 4 * math.ceil(config.vocab_size / 32)), np.uint8)

    def fill(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepShape:
        row = used = 0
        for slot, chunk in enumerate(chunks):
            request, start, end = chunk
            count = end - start
            self._ids[row : row + count] = request.token_ids[start:end]
            self._positions[:, row : row + count] = request.prompt.positions(start, end)
            self._lengths[:, slot] = count, 0 if chunk.decoding else count, start
            self._tables[slot, : len(request.blocks)] = request.blocks
            self._starts[slot + 1] = row = row + count
        self._cos_sin[:row] = self._rope.cos_sin(self._positions[:, :row])
        for index, (settings, adjustments, allowed) in enumerate(draws):
            if adjustments is not None:
                settings = settings._replace(first_adjustment=used, end_adjustment=used + len(adjustments))
                self._adjustments[used : (used := settings.end_adjustment)] = adjustments
            if allowed is not None:
                settings, bits = settings._replace(masked=True), np.packbits(allowed, bitorder="little")
                self._masks[index, : len(bits)] = bits
            self._settings[index] = settings
        return StepShape(len(chunks), row, len(draws), max([0, *(draw.settings.top for draw in draws)]))

    def tensors(self, shape: StepShape, device: str) -> StepTensors:
        """On the CPU they are views of the buffers. Sampling's stay there, as it has no CUDA kernel."""
        slots, tokens, draws, _ = shape
        arrays = self._starts[: slots + 1], *self._lengths[:, :slots], self._tables[:slots]
        step = Step(*(to_tensor(array, device) for array in arrays))
        records = self._settings[:draws], self._adjustments, self._masks[:draws]
        words = [to_tensor(sampling.as_words(array)) for array in records] if draws else []
        ids, cos_sin = (to_tensor(array[:tokens], device) for array in (self._ids, self._cos_sin))
        return StepTensors(ids, cos_sin, step, words)
