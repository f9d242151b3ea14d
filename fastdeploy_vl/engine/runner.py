"""Runs a step: from the chunks' token ids to their samples."""

import logging
import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.arrays import HUGE_PAGE, aligned_zeros, to_tensor
from fastdeploy_vl.engine.buffers import StepBuffers, StepShape, StepTensors
from fastdeploy_vl.engine.memory import MemoryPlan
from fastdeploy_vl.engine.request import Chunk, Draw, Sample
from fastdeploy_vl.layers.attention import StepContext, cache_block_shapes
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.ops import native, sampling
from fastdeploy_vl.ops.recording import NotReplayable, Recording

logger = logging.getLogger(__name__)

_HUGE_PAGE_BLOCK_BYTES = 64 << 10  # huge pages speed attention up, but smaller blocks would leave them empty
_KEPT_RECORDINGS = 3  # each holds a step's activations, and making one costs little more than a plain step


class Runner:
    """Lives on the engine's thread."""

    def __init__(self, model: EmbeddedModel, plan: MemoryPlan) -> None:
        self._model, self._device = model, model.placement.device
        self._buffers = StepBuffers(model.config, plan)
        shapes = cache_block_shapes(model.config.attention)
        self._caches = [
            [self._cache(plan.blocks, shape) for shape in shapes] for _ in range(model.config.layers)
        ]
        self._lasting = [*model.parameters(), *(cache for layer in self._caches for cache in layer)]
        self._kernels = native.library() if model.placement.panel_width else None  # None: nothing is recorded
        self._recordings: OrderedDict[StepShape, Recording] = OrderedDict()
        self._replayable: set[StepShape] = set()

    def run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> list[Sample]:
        """`draws` are `logit_count` for each chunk, in order. The requests hold their images' features."""
        shape = self._buffers.fill(chunks, draws)
        decoding = all(chunk.decoding and chunk.logit_count for chunk in chunks)
        outputs = self._replay(shape) if decoding else ()
        outputs = outputs or self._forward(shape, self._buffers.tensors(shape, self._device), chunks)
        rows = zip(draws, *(output.numpy() for output in outputs), strict=True)
        return [
            Sample(ids[: 1 + max(draw.settings.top, 0)].tolist(), logprobs[: 1 + draw.settings.top].tolist())
            for draw, ids, logprobs in rows
        ]

    def _forward(self, shape: StepShape, tensors: StepTensors, chunks: Sequence[Chunk] = ()) -> list[Tensor]:
        """Without `chunks`, no token is an image's and each has a draw. That takes our kernels alone."""
        x, row, drawn = self._model.embed(tensors.ids), 0, list[int]()
        for chunk in chunks:
            request, start, end = chunk
            for rows, features in request.prompt.take_features(request.features, start, end):
                paddle.scatter_(x, to_tensor(rows + row - start, self._device), features)
            row += end - start
            drawn += range(row - chunk.logit_count, row)
        x = self._model.decoder(x, StepContext(tensors.step, tensors.cos_sin, self._caches))
        if not shape.draws:
            return []
        if shape.draws < shape.tokens:
            x = paddle.gather(x, to_tensor(np.array(drawn), self._device))
        settings, adjustments, masks = tensors.draws
        return sampling.sample(self._model.head(x).astype("float32"), settings, adjustments, masks, shape.top)

    def _replay(self, shape: StepShape) -> Sequence[Tensor]:
        """A decode step in one native call, recorded when its shape first occurs. Empty if it cannot be."""
        if recording := self._recordings.get(shape):
            self._recordings.move_to_end(shape)
            recording.replay()
            return recording.outputs
        if not self._kernels:
            return ()
        if len(self._recordings) == _KEPT_RECORDINGS:
            self._recordings.popitem(last=False)
        tensors = self._buffers.tensors(shape, self._device)
        inputs = *self._lasting, tensors.ids, tensors.cos_sin, *tensors.step, *tensors.draws
        try:
            self._recordings[shape] = Recording(
                self._kernels,
                lambda: self._forward(shape, tensors),
                None if shape in self._replayable else inputs,
            )
        except NotReplayable as error:
            logger.warning("Decoding is slower, since its steps cannot be replayed: %s", str(error))
            self._kernels = None
            return ()
        self._replayable.add(shape)
        return self._recordings[shape].outputs

    def _cache(self, blocks: int, shape: tuple[int, ...]) -> Tensor:
        dtype = self._model.placement.cache
        if self._device == "cpu" and math.prod(shape) * dtype.itemsize >= _HUGE_PAGE_BLOCK_BYTES:
            memory = aligned_zeros(blocks * math.prod(shape) * dtype.itemsize, HUGE_PAGE)
            return to_tensor(memory.view(dtype).reshape(blocks, *shape))
        return paddle.empty([blocks, *shape], dtype.name)
