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

# A padded step reports at least this many top logprobs, if it reports any. It is OpenAI's limit.
_USUAL_TOP = 20
_MIN_ADJUSTMENTS = 4096  # A step that adjusts any logit has room for at least this many adjustments.
_MAX_PLAIN_PADDING = 32  # Beyond this many slots, there is a padded size between each two powers of two.
_NO_ADAPTER = -1


class StepShape(NamedTuple):
    """The sizes of a step's arrays. Steps of one shape can share a recording."""

    slots: int
    tokens: int
    draws: int
    top: int  # This is the largest number of top logprobs that a draw reports.
    adjustments: int  # There is room for this many, in all draws together.
    adapted: bool = False  # This tells whether any token has an adapter.


class StepTensors(NamedTuple):
    """A step on one pipeline stage's device."""

    tokens: list[Tensor]  # The first stage gets the ids, and any other the hidden states and the residual.
    cos_sin: Tensor
    adapters: Tensor
    step: Step
    draws: list[Tensor]  # The last stage gets the arguments of `sampling.sample` that follow the logits.

    def description(self) -> list[Tensor]:
        """Returns all tensors but the tokens."""
        return [self.cos_sin, self.adapters, *self.step, *self.draws]


class StepBuffers:
    """The host's arrays, sized for the largest step. Their pages take memory only once they are used."""

    def __init__(self, config: DecoderConfig, plan: MemoryPlan, hidden_dtype: DType | None = None) -> None:
        """`hidden_dtype` is the type of what the stages hand over, if there are several."""
        slots = plan.step_slots
        tokens = plan.step_tokens
        self._rope = config.rope
        self._vocab_size = config.vocab_size

        # These describe each token.
        self.ids = np.zeros(tokens, np.int32)
        self._positions = np.zeros((3, tokens), np.int32)
        self._cos_sin = np.zeros((tokens, config.rope.width), FLOAT32)
        self._adapters = np.zeros(tokens, np.int32)

        # These describe each slot.
        self._starts = np.zeros(slots + 1, np.int32)
        self._lengths = np.zeros((3, slots), np.int32)  # [this time | encoder | decoder, slots]
        self._block_tables = np.zeros((slots, math.ceil(plan.context / BLOCK_SIZE)), np.int32)

        # These describe each draw.
        self._settings = np.zeros(tokens, sampling.ROW)
        max_adjustments = min(config.vocab_size, plan.context + MAX_LOGIT_BIASES)
        self._adjustments = np.zeros(slots * max_adjustments + 1, sampling.ADJUSTMENT)
        mask_bytes = 4 * math.ceil(config.vocab_size / 32)  # Each token has a bit, in whole 32-bit words.
        self._masks = np.zeros((tokens, mask_bytes), np.uint8)

        self._handed_over: list[Array] = []  # These are the hidden states and the residual.
        if hidden_dtype is not None:
            self._handed_over = [np.zeros((tokens, config.hidden), hidden_dtype) for _ in range(2)]

    def fill(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepShape:
        """Writes a step into the buffers, with a slot for each chunk, and returns its shape."""
        tokens = self._fill_chunks(chunks)
        adjustments = self._fill_draws(draws)
        top = max([0, *(draw.settings.top for draw in draws)])
        adapted = any(chunk.request.prompt.adapter >= 0 for chunk in chunks)
        return StepShape(len(chunks), tokens, len(draws), top, self._room_for(adjustments), adapted)

    def _fill_chunks(self, chunks: Sequence[Chunk]) -> int:
        """Writes the tokens and the slots, and returns the number of tokens."""
        row = 0
        for slot, chunk in enumerate(chunks):
            request, start, end = chunk
            count = end - start
            rows = slice(row, row + count)
            if start < len(request.token_ids):
                self.ids[rows] = request.token_ids[start:end]
            else:  # The token is yet to be sampled, so it gets its draft or the id 0.
                self.ids[rows] = request.draft_tokens.get(start, 0)
            self._positions[:, rows] = request.prompt.positions(start, end)
            self._adapters[rows] = request.prompt.adapter

            prefill_count = 0 if chunk.decoding else count
            self._lengths[:, slot] = count, prefill_count, start
            self._block_tables[slot, : len(request.blocks)] = request.blocks
            row += count
            self._starts[slot + 1] = row
        self._cos_sin[:row] = self._rope.cos_sin(self._positions[:, :row])
        return row

    def _fill_draws(self, draws: Sequence[Draw]) -> int:
        """Writes what the sampler reads, and returns the number of adjustments."""
        used = 0
        for index, (settings, adjustments, allowed) in enumerate(draws):
            if adjustments is not None:
                end = used + len(adjustments)
                settings = settings._replace(first_adjustment=used, end_adjustment=end)
                self._adjustments[used:end] = adjustments
                used = end
            if allowed is not None:
                settings = settings._replace(masked=True)
                bits = np.packbits(allowed, bitorder="little")
                self._masks[index, : len(bits)] = bits
            self._settings[index] = settings
        return used

    def _room_for(self, adjustments: int) -> int:
        """Rounds a number of adjustments up, so that steps have few different shapes."""
        if not adjustments:
            return 1
        next_power_of_two = 1 << adjustments.bit_length()
        return min(max(next_power_of_two, _MIN_ADJUSTMENTS), len(self._adjustments))

    def pad(self, shape: StepShape) -> StepShape:
        """Adds idle slots to a decode step, up to one of a few sizes, and returns its new shape."""
        busy = shape.slots
        size = min(_padded_size(busy), len(self._block_tables))
        self.ids[busy:size] = 0
        self._lengths[:, busy:size] = 0
        self._adapters[busy:size] = _NO_ADAPTER
        self._starts[busy + 1 : size + 1] = busy
        self._settings[busy:size] = sampling.RowSettings()
        top = 0
        if shape.top:
            top = max(shape.top, min(_USUAL_TOP, self._vocab_size))
        return StepShape(size, size, size, top, shape.adjustments, adapted=shape.adapted)

    def present_adapters(self, shape: StepShape) -> list[int]:
        """Returns the indices of the adapters that the step's tokens use."""
        return sorted(set(self._adapters[: shape.tokens].tolist()) - {_NO_ADAPTER})

    def hand_over(self, outputs: Sequence[Array]) -> None:
        """Keeps a stage's hidden states and residual, as the next stage's `tokens`.

        They go through the host, which works for any two GPUs. Paddle's direct copy is queued on the target
        GPU, and does not wait for the source GPU's stream.
        """
        for buffer, values in zip(self._handed_over, outputs, strict=True):
            buffer[: len(values)] = values

    def tokens(self, shape: StepShape, stage: Stage) -> list[Array]:
        """Returns contiguous views of what `StepTensors.tokens` holds."""
        if stage.is_first:
            return [self.ids[: shape.tokens]]
        return [buffer[: shape.tokens] for buffer in self._handed_over]

    def description(self, shape: StepShape, stage: Stage) -> list[Array]:
        """Returns contiguous views, in the order of `StepTensors.description`. The masks come last."""
        arrays = [
            self._cos_sin[: shape.tokens],
            self._adapters[: shape.tokens],
            self._starts[: shape.slots + 1],
            *self._lengths[:, : shape.slots],
            self._block_tables[: shape.slots],
        ]
        if shape.draws and stage.is_last:
            arrays.append(sampling.as_words(self._settings[: shape.draws]))
            arrays.append(sampling.as_words(self._adjustments[: shape.adjustments]))
            arrays.append(sampling.as_words(self._masks[: shape.draws]))
        return arrays

    def tensors(self, shape: StepShape, stage: Stage) -> StepTensors:
        """Returns the step's tensors: views of the buffers on the CPU, and the stage's copies on a GPU."""
        device = stage.placement.device
        tokens = [to_tensor(array, device) for array in self.tokens(shape, stage)]
        cos_sin, adapters, *others = (to_tensor(array, device) for array in self.description(shape, stage))
        step = Step(*others[:5])
        return StepTensors(tokens, cos_sin, adapters, step, draws=others[5:])


def _padded_size(slots: int) -> int:
    """Rounds up to one of 1, 2, 4, 8, 16, 32, 48, 64, 96, 128 and so on."""
    power_of_two = 1 << (slots - 1).bit_length()
    three_quarters = power_of_two * 3 // 4
    if _MAX_PLAIN_PADDING < slots <= three_quarters:
        return three_quarters
    return power_of_two
