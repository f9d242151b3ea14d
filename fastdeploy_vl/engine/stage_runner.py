"""Runs one pipeline stage's part of a step. Without pipeline parallelism, that is all of the step."""

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.arrays import HUGE_PAGE, aligned_zeros, to_tensor
from fastdeploy_vl.engine.buffers import StepBuffers, StepShape, StepTensors
from fastdeploy_vl.engine.request import Chunk
from fastdeploy_vl.layers.adapters import factor_tensors
from fastdeploy_vl.layers.attention import StepContext, cache_block_shapes
from fastdeploy_vl.layers.expansion import plan_expansion
from fastdeploy_vl.models.embedded import EmbeddedModel, Stage
from fastdeploy_vl.ops import native, sampling
from fastdeploy_vl.ops.low_rank import Selection, selecting

# Huge pages speed attention up, but blocks that are smaller than this would leave them empty.
_MIN_HUGE_PAGE_BLOCK_BYTES = 64 << 10

# Rounding a matrix to int16 pays from about 16 rows on. The published models send a tenth of the tokens to
# each expert, so a shorter prompt than this is faster in float32.
_MIN_INT16_TOKENS_WITH_EXPERTS = 128


def uses_int16(model: EmbeddedModel, chunk: Chunk) -> bool:
    """Tells whether a chunk uses the int16 GEMM. That depends on no other request."""
    request = chunk.request
    if not model.placement.use_int16 or chunk.decoding or request.exact:
        return False
    return model.config.mixture is None or request.prefill_length >= _MIN_INT16_TOKENS_WITH_EXPERTS


class StageRunner:
    """Owns the KV caches of a stage's layers. A block has the same number in every stage."""

    def __init__(self, model: EmbeddedModel, stage: Stage, buffers: StepBuffers, blocks: int) -> None:
        self.stage = stage
        self.device = stage.placement.device
        self._model = model
        self._buffers = buffers
        shapes = cache_block_shapes(model.config.attention)
        with devices.using(self.device):
            self._caches = {
                layer: [self._new_cache(blocks, shape) for shape in shapes] for layer in stage.layers
            }

    def lasting_tensors(self) -> list[Tensor]:
        """Returns the weights and KV caches that this stage may read."""
        tensors = [*self._model.parameters(), *factor_tensors(self._model)]
        for caches in self._caches.values():
            tensors += caches
        return tensors

    def forward(self, shape: StepShape, tensors: StepTensors, chunks: Sequence[Chunk] = ()) -> list[Tensor]:
        """Returns the samples from the last stage, and the hidden states and residual from any other.

        The stage's device must be current. Without `chunks`, no token is an image's and each has a draw.
        Such a step uses only our own kernels, so it can be recorded.
        """
        if self.stage.is_first:
            [ids] = tensors.tokens
            x = self._embed(ids, chunks)
            residual = None
        else:
            x, residual = tensors.tokens

        selection = None
        expansion = None
        if shape.adapted:
            selection = Selection(tensors.adapters, self._buffers.present_adapters(shape))
        elif chunks:
            expansion = plan_expansion(self._model.config.attention, tensors.step, tensors.cos_sin)
        context = StepContext(tensors.step, tensors.cos_sin, self._caches, expansion)
        use_int16 = bool(chunks) and uses_int16(self._model, chunks[0])

        decoder = self._model.decoder
        with native.int16_gemm(use_int16), selecting(selection):
            if not self.stage.is_last:
                return list(decoder.run_layers(self.stage.layers, x, residual, context))
            x = decoder.norm(*decoder.run_layers(self.stage.layers, x, residual, context))[0]
        if not shape.draws:
            return []
        if shape.draws < shape.tokens:
            rows = to_tensor(np.array(_drawn_rows(chunks)), self.device)
            x = paddle.gather(x, rows)
            if selection:
                selection = selection.of_rows(rows)
        return self._sample(x, shape, tensors, selection)

    def _embed(self, ids: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        """Looks the tokens up, and puts the images' features in their rows."""
        x = self._model.embed(ids)
        first_row = 0
        for request, start, end in chunks:
            for rows, features in request.prompt.take_features(request.features, start, end):
                paddle.scatter_(x, to_tensor(rows + first_row - start, self.device), features)
            first_row += end - start
        return x

    def _sample(
        self, x: Tensor, shape: StepShape, tensors: StepTensors, selection: Selection | None
    ) -> list[Tensor]:
        settings, adjustments, masks = tensors.draws
        with selecting(selection):
            logits = self._model.head(x)
        return sampling.sample(logits, settings, adjustments, masks, shape.top)

    def _new_cache(self, blocks: int, shape: tuple[int, ...]) -> Tensor:
        dtype = self.stage.placement.cache
        block_bytes = math.prod(shape) * dtype.itemsize
        if self.device == "cpu" and block_bytes >= _MIN_HUGE_PAGE_BLOCK_BYTES:
            memory = aligned_zeros(blocks * block_bytes, HUGE_PAGE)
            return to_tensor(memory.view(dtype).reshape(blocks, *shape))
        return paddle.empty([blocks, *shape], dtype.name, device=self.device)


def _drawn_rows(chunks: Sequence[Chunk]) -> list[int]:
    """Returns the rows whose logits are wanted, which are the last ones of each chunk."""
    rows: list[int] = []
    end_row = 0
    for chunk in chunks:
        end_row += chunk.end - chunk.start
        rows += range(end_row - chunk.logit_count, end_row)
    return rows
