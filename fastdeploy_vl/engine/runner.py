"""Runs the model on the chunks of a step."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.arrays import HUGE_PAGE, aligned_zeros, to_array, to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.engine.batch import Batch
from fastdeploy_vl.engine.memory import CachePlan
from fastdeploy_vl.engine.request import Chunk
from fastdeploy_vl.layers.attention import cache_block_shapes
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.features import ImageFeatures
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.step import BLOCK_SIZE

_HUGE_PAGE_BLOCK_BYTES = 64 << 10  # huge pages speed attention up, but smaller blocks would leave them empty
_KEPT_RECORDINGS = 3  # each holds a step's buffers, and making one costs no more than a plain step


class Runner:
    """Lives on the engine's thread."""

    def __init__(self, model: EmbeddedModel, plan: CachePlan) -> None:
        self._model, self._device = model, model.placement.device
        self.images = ImageFeatures(model.image_encoder, model.placement)
        self._max_blocks = math.ceil(plan.context / BLOCK_SIZE)
        shapes = cache_block_shapes(model.config.attention)
        self._caches = [
            [self._cache(plan.blocks, shape) for shape in shapes] for _ in range(model.config.layers)
        ]
        self._kernels = native.library() if model.placement.panel_width else None
        self._recordings: OrderedDict[int, tuple[Batch, native.Recording]] = OrderedDict()

    def run(self, chunks: Sequence[Chunk]) -> Array:
        """Float32 logits: `logit_count` rows for each chunk, in order. Their images must be provided."""
        if self._kernels and all(chunk.decoding and chunk.logit_count for chunk in chunks):
            return to_array(self._replay(self._kernels, chunks))
        ends = np.cumsum([chunk.end - chunk.start for chunk in chunks])
        ids, context = self._batch(chunks, int(ends[-1])).tensors(self._caches, self._device)
        embeddings = self._model.embed(ids)
        for chunk, end in zip(chunks, ends, strict=True):
            self._place_images(embeddings, chunk, int(end) - chunk.end)
        hidden = self._model.decoder(embeddings, context)
        rows = np.concatenate(
            [np.arange(end - chunk.logit_count, end) for chunk, end in zip(chunks, ends, strict=True)]
        )
        if not len(rows):
            return np.empty((0, 0), FLOAT32)
        return to_array(
            self._model.head(paddle.gather(hidden, to_tensor(rows, self._device))).astype("float32")
        )

    def _cache(self, blocks: int, shape: tuple[int, ...]) -> Tensor:
        dtype = self._model.placement.cache
        if self._device == "cpu" and math.prod(shape) * dtype.itemsize >= _HUGE_PAGE_BLOCK_BYTES:
            memory = aligned_zeros(blocks * math.prod(shape) * dtype.itemsize, HUGE_PAGE)
            return to_tensor(memory.view(dtype).reshape(blocks, *shape))
        return paddle.empty([blocks, *shape], dtype.name)

    def _batch(self, chunks: Sequence[Chunk], tokens: int) -> Batch:
        batch = Batch(len(chunks), tokens, self._max_blocks, self._model.config.rope)
        batch.fill(chunks)
        return batch

    def _place_images(self, embeddings: Tensor, chunk: Chunk, shift: int) -> None:
        """Overwrites placeholder rows; the request's position p is row p + shift."""
        request, start, end = chunk
        for rows, features in request.prompt.take_features(request.features, start, end):
            paddle.scatter_(embeddings, to_tensor(rows + shift, self._device), features)

    def _replay(self, kernels: native.Library, chunks: Sequence[Chunk]) -> Tensor:
        """A decode step in one native call, recorded the first time that its batch size occurs."""
        size, model = len(chunks), self._model
        if size in self._recordings:
            self._recordings.move_to_end(size)
            batch, recording = self._recordings[size]
            batch.fill(chunks)
            recording.replay()
            return recording.output
        if len(self._recordings) == _KEPT_RECORDINGS:
            self._recordings.popitem(last=False)
        batch = self._batch(chunks, size)
        ids, context = batch.tensors(self._caches, self._device)
        recording = native.Recording(kernels, lambda: model.head(model.decoder(model.embed(ids), context)))
        self._recordings[size] = batch, recording
        return recording.output
