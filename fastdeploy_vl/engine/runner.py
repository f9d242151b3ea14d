"""Runs a step: from the chunks' token ids to their samples."""

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.arrays import HUGE_PAGE, aligned_zeros, to_tensor
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.engine.buffers import StepBuffers, StepShape, StepTensors
from fastdeploy_vl.engine.memory import MemoryPlan
from fastdeploy_vl.engine.replays import Replay, Replays
from fastdeploy_vl.engine.request import Chunk, Draw, Sample
from fastdeploy_vl.layers.adapters import factor_tensors
from fastdeploy_vl.layers.attention import StepContext, cache_block_shapes
from fastdeploy_vl.layers.expansion import plan_expansion
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.ops import native, sampling
from fastdeploy_vl.ops.low_rank import Selection, selecting

_HUGE_PAGE_BLOCK_BYTES = 64 << 10  # huge pages speed attention up, but smaller blocks would leave them empty


class Runner:
    """Lives on the engine's thread. Each `start` is followed by `finish`, until that is given no more."""

    def __init__(self, model: EmbeddedModel, plan: MemoryPlan) -> None:
        self._model, self._device = model, model.placement.device
        self._buffers = StepBuffers(model.config, plan)
        shapes = cache_block_shapes(model.config.attention)
        with devices.using(self._device):
            self._caches = [
                [self._cache(plan.blocks, shape) for shape in shapes] for _ in range(model.config.layers)
            ]
        self._sketch = sketch = model.sketch()
        lasting = [
            *model.parameters(),
            *factor_tensors(model),
            *(cache for layer in self._caches for cache in layer),
        ]
        lasting += (sketch.words, sketch.variances) if sketch else ()
        self._replays = Replays(self._buffers, model.placement, plan, lasting)
        # Of the step that has been started:
        self._draws: Sequence[Draw] = ()
        self._replay: Replay | None = None
        self._outputs: Sequence[Tensor] = ()

    @property
    def leaves_host_free(self) -> bool:
        """Whether the step is a graph on a GPU, so that the next one is worth planning meanwhile."""
        return self._replay is not None and self._model.placement.on_gpu

    def is_narrow(self, chunk: Chunk) -> bool:
        """A step's chunks must agree in this, or a request's numbers would depend on the others."""
        return self._model.placement.narrow and not (chunk.decoding or chunk.request.exact)

    def start(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> None:
        """`draws` are `logit_count` for each chunk, in order. The requests hold their images' features."""
        shape, self._draws, self._replay, self._outputs = self._buffers.fill(chunks, draws), draws, None, ()
        with devices.using(self._device):
            if all(chunk.decoding and chunk.logit_count for chunk in chunks):
                masked = any(draw.allowed is not None for draw in draws)
                self._replay = self._replays.start(shape, self._forward, masked=masked)
            if not self._replay:
                self._outputs = self._forward(shape, self._buffers.tensors(shape, self._device), chunks)

    def finish(self, following: Sequence[Chunk] = (), draws: Sequence[Draw] = ()) -> list[Sample]:
        """Waits for the step. `following` is the same replay's next, which starts once its ids are known."""
        replay, finished = self._replay, self._draws
        if following and replay:
            self._buffers.fill(following, draws)
            self._replays.upload(replay, slice(1, -1))
        outputs = self._results()
        if following and replay:
            self._buffers.ids[: len(following)] = outputs[0][: len(following), 0].clip(min=0)
            self._replays.upload(replay, slice(1))
            replay.recording.replay()
        self._draws = draws
        return [
            Sample(ids[: 1 + max(draw.settings.top, 0)].tolist(), logprobs[: 1 + draw.settings.top].tolist())
            for draw, ids, logprobs in zip(finished, *outputs, strict=False)  # padding has no draws
        ]

    def _results(self) -> list[Array]:
        if not (self._replay and self._model.placement.on_gpu):
            return [
                output.numpy()
                for output in (self._replay.recording.outputs if self._replay else self._outputs)
            ]
        recording = self._replay.recording
        ids = recording.download(recording.outputs[0], np.int32)
        asked = any(draw.settings.top >= 0 for draw in self._draws)
        return [ids, recording.download(recording.outputs[1], np.float32) if asked else ids[:, :0]]

    def _forward(self, shape: StepShape, tensors: StepTensors, chunks: Sequence[Chunk] = ()) -> list[Tensor]:
        """Without `chunks`, no token is an image's and each has a draw. That takes our kernels alone."""
        x, row, drawn = self._model.embed(tensors.ids), 0, list[int]()
        for chunk in chunks:
            request, start, end = chunk
            for rows, features in request.prompt.take_features(request.features, start, end):
                paddle.scatter_(x, to_tensor(rows + row - start, self._device), features)
            row += end - start
            drawn += range(row - chunk.logit_count, row)
        selection = expansion = None
        if shape.adapted:
            selection = Selection(tensors.adapters, self._buffers.present_adapters(shape))
        elif chunks:
            expansion = plan_expansion(self._model.config.attention, tensors.step, tensors.cos_sin)
        with native.narrowed(self.is_narrow(chunks[0]) if chunks else False), selecting(selection):
            x = self._model.decoder(x, StepContext(tensors.step, tensors.cos_sin, self._caches, expansion))
        if not shape.draws:
            return []
        if shape.draws < shape.tokens:
            rows = to_tensor(np.array(drawn), self._device)
            x, selection = paddle.gather(x, rows), selection and selection.of_rows(rows)
        settings, adjustments, masks = tensors.draws
        sketch = self._sketch if shape.plain and not (selection and self._model.head.weight.factors) else None
        with selecting(selection):
            logits = sketch.best_logits(x) if sketch else self._model.head(x)
        return sampling.sample(logits, settings, adjustments, masks, shape.top)

    def _cache(self, blocks: int, shape: tuple[int, ...]) -> Tensor:
        dtype = self._model.placement.cache
        if self._device == "cpu" and math.prod(shape) * dtype.itemsize >= _HUGE_PAGE_BLOCK_BYTES:
            memory = aligned_zeros(blocks * math.prod(shape) * dtype.itemsize, HUGE_PAGE)
            return to_tensor(memory.view(dtype).reshape(blocks, *shape))
        return paddle.empty([blocks, *shape], dtype.name, device=self._device)
