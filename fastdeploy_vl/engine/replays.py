"""Decode steps in one native call each: recorded when a shape first occurs, and on a GPU a CUDA graph."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paddle import Tensor

from fastdeploy_vl.engine.buffers import StepBuffers, StepShape, StepTensors
from fastdeploy_vl.engine.drafts import STEP_ROWS
from fastdeploy_vl.engine.memory import GRAPH_ROWS_PER_SLOT, MemoryPlan
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.recording import NotReplayable, Recording

logger = logging.getLogger(__name__)

_KEPT_ON_THE_CPU = 3  # each holds a step's activations, and making one costs little more than a plain step


class Replay(NamedTuple):
    shape: StepShape
    inputs: list[Tensor]
    recording: Recording


class Replays:
    def __init__(
        self, buffers: StepBuffers, placement: Placement, plan: MemoryPlan, lasting: Sequence[Tensor]
    ) -> None:
        """`lasting` are the weights and caches."""
        self._buffers, self._placement, self._lasting = buffers, placement, lasting
        self._kernels = native.library() if placement.panel_width or placement.on_gpu else None
        self._graph_rows = GRAPH_ROWS_PER_SLOT * plan.step_slots
        self._kept: OrderedDict[StepShape, Replay] = OrderedDict()  # the least recently used first
        self._checked: set[StepShape] = set()

    def start(
        self, shape: StepShape, forward: Callable[[StepShape, StepTensors], Sequence[Tensor]], *, masked: bool
    ) -> Replay | None:
        """Sets the step in the buffers going. None if it cannot be replayed, and must be run plainly."""
        if not self._kernels:
            return None
        shape = self._buffers.pad(shape) if self._placement.on_gpu else shape
        if replay := self._kept.get(shape):
            self._kept.move_to_end(shape)
            self.upload(replay, slice(None if masked else -1))
            replay.recording.replay()
            return replay
        while self._kept and self._too_many(shape):
            self._kept.popitem(last=False)
        tensors = self._buffers.tensors(shape, self._placement.device)
        inputs = None if shape in self._checked else [*self._lasting, *tensors.flat()]
        try:
            recording = Recording(self._kernels, lambda: forward(shape, tensors), inputs)
        except NotReplayable as error:
            logger.warning("Decoding is slower, since its steps cannot be replayed: %s", str(error))
            self._kernels = None
            return None
        self._checked.add(shape)
        return self._kept.setdefault(shape, Replay(shape, tensors.flat(), recording))

    def upload(self, replay: Replay, which: slice) -> None:
        """Brings some of a graph's inputs up to date with the buffers."""
        if self._placement.on_gpu:
            for tensor, array in zip(
                replay.inputs[which], self._buffers.arrays(replay.shape)[which], strict=True
            ):
                replay.recording.upload(tensor, array)

    def _too_many(self, new: StepShape) -> bool:
        if self._placement.on_gpu:
            return sum(shape.slots for shape in (*self._kept, new)) > self._graph_rows
        rows = sum(shape.slots for shape in (*self._kept, new))
        return len(self._kept) >= _KEPT_ON_THE_CPU and rows > 1 + sum(STEP_ROWS)
