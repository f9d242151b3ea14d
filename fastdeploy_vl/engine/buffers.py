"""The arrays that describe a step to the model. They never move, so a recording sees each new step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.params import MAX_LOGIT_BIASES
from fastdeploy_vl.engine.memory import MemoryPlan
from fastdeploy_vl.engine.request import Chunk, Draw
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.ops import sampling
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step

_USUAL_TOP = 20  # OpenAI's limit
_LEAST_ADJUSTMENTS = 4096


class StepShape(NamedTuple):
    slots: int
    tokens: int
    draws: int
    top: int  # the most best tokens that a draw reports
    adjustments: int  # room for those of all draws
    plain: bool = False  # every draw takes the largest logit, and wants nothing else
    adapted: bool = False  # some token has an adapter


class StepTensors(NamedTuple):
    ids: Tensor
    cos_sin: Tensor
    adapters: Tensor
    step: Step
    draws: list[Tensor]  # the arguments of `sampling.sample` that follow the logits

    def flat(self) -> list[Tensor]:
        return [self.ids, self.cos_sin, self.adapters, *self.step, *self.draws]


class StepBuffers:
    """Sized for the largest step. Their pages take memory only once they are used."""

    def __init__(self, config: DecoderConfig, plan: MemoryPlan) -> None:
        slots, tokens, self._rope = plan.step_slots, plan.step_tokens, config.rope
        self._vocab_size = config.vocab_size
        self.ids, self._positions = np.zeros(tokens, np.int32), np.zeros((3, tokens), np.int32)
        self._cos_sin = np.zeros((tokens, config.rope.width), FLOAT32)
        self._adapters = np.zeros(tokens, np.int32)
        self._starts = np.zeros(slots + 1, np.int32)
        self._lengths = np.zeros((3, slots), np.int32)  # this time, encoder, decoder
        self._tables = np.zeros((slots, math.ceil(plan.context / BLOCK_SIZE)), np.int32)
        self._settings = np.zeros(tokens, sampling.ROW)
        self._adjustments = np.zeros(
            slots * min(config.vocab_size, plan.context + MAX_LOGIT_BIASES) + 1, sampling.ADJUSTMENT
        )
        self._masks = np.zeros((tokens, 4 * math.ceil(config.vocab_size / 32)), np.uint8)

    def fill(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepShape:
        """A token that is still awaited gets its guess, or the id 0."""
        row = used = 0
        for slot, chunk in enumerate(chunks):
            request, start, end = chunk
            count = end - start
            self.ids[row : row + count] = request.token_ids[start:end] or request.guessed.get(start, 0)
            self._positions[:, row : row + count] = request.prompt.positions(start, end)
            self._adapters[row : row + count] = request.prompt.adapter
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
        room = min(max(1 << used.bit_length(), _LEAST_ADJUSTMENTS), len(self._adjustments)) if used else 1
        top = max([0, *(draw.settings.top for draw in draws)])
        plain, adapted = (
            all(draw.is_plain for draw in draws),
            any(c.request.prompt.adapter >= 0 for c in chunks),
        )
        return StepShape(len(chunks), row, len(draws), top, room, plain, adapted)

    def pad(self, shape: StepShape) -> StepShape:
        """Adds idle slots to a decode step, up to one of a few sizes: 1, 2, 4, 8, 16, 32, 48, 64, 96, ..."""
        busy, size = shape.slots, 1 << (shape.slots - 1).bit_length()
        size = min(size * 3 // 4 if 32 < busy <= size * 3 // 4 else size, len(self._tables))
        self.ids[busy:size] = self._lengths[:, busy:size] = 0
        self._adapters[busy:size] = -1
        self._starts[busy + 1 : size + 1], self._settings[busy:size] = busy, sampling.RowSettings()
        top = max(shape.top, min(_USUAL_TOP, self._vocab_size)) if shape.top else 0
        return StepShape(size, size, size, top, shape.adjustments, adapted=shape.adapted)

    def present_adapters(self, shape: StepShape) -> list[int]:
        return sorted(set(self._adapters[: shape.tokens].tolist()) - {-1})

    def arrays(self, shape: StepShape) -> list[Array]:
        """Contiguous views, in the order of `StepTensors.flat`. The masks come last."""
        slots, tokens, draws, _, adjustments, *_ = shape
        step = self._starts[: slots + 1], *self._lengths[:, :slots], self._tables[:slots]
        records = (
            (self._settings[:draws], self._adjustments[:adjustments], self._masks[:draws]) if draws else ()
        )
        return [
            self.ids[:tokens],
            self._cos_sin[:tokens],
            self._adapters[:tokens],
            *step,
            *map(sampling.as_words, records),
        ]

    def tensors(self, shape: StepShape, device: str) -> StepTensors:
        """On the CPU they are views of the buffers, and on a GPU copies."""
        ids, cos_sin, adapters, *others = (to_tensor(array, device) for array in self.arrays(shape))
        return StepTensors(ids, cos_sin, adapters, Step(*others[:5]), others[5:])
