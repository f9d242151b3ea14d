"""The arrays that describe a step to the model. They never move, so a recording sees each new step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array, DType
from fastdeploy_vl.core.params import MAX_LOGIT_BIASES
from fastdeploy_vl.engine.memory import MemoryPlan
from fastdeploy_vl.engine.request import Chunk, Draw
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.embedded import Stage
from fastdeploy_vl.ops import sampling
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step

_USUAL_TOP = 20  # OpenAI's limit
_MIN_ADJUSTMENTS = 4096


class StepShape(NamedTuple):
    slots: int
    tokens: int
    draws: int
    top: int  # the most best tokens that a draw reports
    adjustments: int  # room for those of all draws
    adapted: bool = False  # some token has an adapter


class StepTensors(NamedTuple):
    """A step on one pipeline stage's device."""

    tokens: list[Tensor]  # the ids for the first stage, and hidden states and residual for any other
    cos_sin: Tensor
    adapters: Tensor
    step: Step
    draws: list[Tensor]  # the arguments of `sampling.sample` that follow the logits, for the last stage

    def description(self) -> list[Tensor]:
        return [self.cos_sin, self.adapters, *self.step, *self.draws]


class StepBuffers:
    """Sized for the largest step. Their pages take memory only once they are used."""

    def __init__(self, config: DecoderConfig, plan: MemoryPlan, hidden_dtype: DType | None = None) -> None:
        """`hidden_dtype` is that of what the stages hand over, if there are several."""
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
        self._handed_over: list[Array] = []  # hidden states and residual
        if hidden_dtype is not None:
            self._handed_over = [np.zeros((tokens, config.hidden), hidden_dtype) for _ in range(2)]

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
        room = min(max(1 << used.bit_length(), _MIN_ADJUSTMENTS), len(self._adjustments)) if used else 1
        top = max([0, *(draw.settings.top for draw in draws)])
        adapted = any(chunk.request.prompt.adapter >= 0 for chunk in chunks)
        return StepShape(len(chunks), row, len(draws), top, room, adapted)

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

    def hand_over(self, outputs: Sequence[Array]) -> None:
        """Keeps a stage's hidden states and residual, as the next stage's `tokens`.

        They go through the host, which works for any two GPUs. Paddle's direct copy is queued on the target
        GPU, and does not wait for the source GPU's stream.
        """
        for buffer, values in zip(self._handed_over, outputs, strict=True):
            buffer[: len(values)] = values

    def tokens(self, shape: StepShape, stage: Stage) -> list[Array]:
        """Contiguous views of `StepTensors.tokens`."""
        if stage.is_first:
            return [self.ids[: shape.tokens]]
        return [buffer[: shape.tokens] for buffer in self._handed_over]

    def description(self, shape: StepShape, stage: Stage) -> list[Array]:
        """Contiguous views, in the order of `StepTensors.description`. The masks come last."""
        slots, tokens, draws, _, adjustments, *_ = shape
        step = self._starts[: slots + 1], *self._lengths[:, :slots], self._tables[:slots]
        arrays = [self._cos_sin[:tokens], self._adapters[:tokens], *step]
        if draws and stage.is_last:
            records = self._settings[:draws], self._adjustments[:adjustments], self._masks[:draws]
            arrays += map(sampling.as_words, records)
        return arrays

    def tensors(self, shape: StepShape, stage: Stage) -> StepTensors:
        """On the CPU they are views of the buffers, and on a GPU the stage's own copies."""
        device = stage.placement.device
        tokens = [to_tensor(array, device) for array in self.tokens(shape, stage)]
        cos_sin, adapters, *others = (to_tensor(array, device) for array in self.description(shape, stage))
        return StepTensors(tokens, cos_sin, adapters, Step(*others[:5]), others[5:])
