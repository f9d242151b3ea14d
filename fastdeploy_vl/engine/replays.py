"""Replays decode steps, in one native call for each pipeline stage.

A step is recorded when its shape first occurs. On a GPU, each stage's recording is a CUDA graph.
"""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from paddle import Tensor

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.arrays import to_array
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.engine.buffers import StepBuffers, StepShape
from fastdeploy_vl.engine.drafts import STEP_ROWS
from fastdeploy_vl.engine.memory import GRAPH_ROWS_PER_SLOT, MemoryPlan
from fastdeploy_vl.engine.stage_runner import StageRunner
from fastdeploy_vl.models.embedded import Stage
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.recording import NotReplayable, Recording

logger = logging.getLogger(__name__)

# The CPU keeps few recordings, since each holds a step's activations, and making one costs little more than
# an eager step. It keeps more only while they have no more rows than one request's steps, with and without
# draft tokens.
_MAX_CPU_RECORDINGS = 3
_MAX_CPU_ROWS = 1 + sum(STEP_ROWS)


class StageReplay(NamedTuple):
    """One stage's recording, with the tensors that it reads as `StepBuffers` groups them."""

    stage: Stage
    tokens: list[Tensor]
    description: list[Tensor]
    recording: Recording


class Replay(NamedTuple):
    """The recordings of all stages for one shape of step."""

    shape: StepShape
    stages: list[StageReplay]


class Replays:
    """A cache of recordings by the shape of their step."""

    def __init__(self, buffers: StepBuffers, runners: Sequence[StageRunner], plan: MemoryPlan) -> None:
        placement = runners[0].stage.placement
        self._buffers = buffers
        self._runners = runners
        self._lasting = [runner.lasting_tensors() for runner in runners]
        self._on_gpu = placement.on_gpu
        self._kernels = native.library() if placement.panel_width or placement.on_gpu else None
        self._graph_rows = GRAPH_ROWS_PER_SLOT * plan.step_slots
        self._kept: OrderedDict[StepShape, Replay] = OrderedDict()  # The least recently used is first.
        self._checked: set[StepShape] = set()  # A recording's inputs are checked once for each shape.

    def start(self, shape: StepShape, *, masked: bool) -> Replay | None:
        """Starts the step in the buffers. Returns None if it cannot be replayed, and must run eagerly."""
        if not self._kernels:
            return None
        if self._on_gpu:
            shape = self._buffers.pad(shape)
        replay = self._kept.get(shape)
        if replay:
            self._kept.move_to_end(shape)
            self.upload_description(replay, masked=masked)
            self.launch(replay)
            return replay

        while self._kept and self._lacks_room_for(shape):
            self._kept.popitem(last=False)
        try:
            stages = [
                self._record(self._kernels, shape, runner, lasting)
                for runner, lasting in zip(self._runners, self._lasting, strict=True)
            ]
        except NotReplayable as error:
            logger.warning("Decoding is slower, since its steps cannot be replayed: %s", str(error))
            self._kernels = None
            return None
        self._checked.add(shape)
        replay = Replay(shape, stages)
        self._kept[shape] = replay
        return replay

    def upload_description(self, replay: Replay, *, masked: bool) -> None:
        """Brings all of the graphs' inputs but the tokens up to date with the buffers."""
        if not self._on_gpu:
            return
        for stage, _, description, recording in replay.stages:
            arrays = self._buffers.description(replay.shape, stage)
            count = len(arrays)
            if stage.is_last and not masked:
                count -= 1  # The masks come last, and no draw reads them.
            _upload(recording, description[:count], arrays[:count])

    def launch(self, replay: Replay) -> None:
        """Replays each stage on the tokens in the buffers. It waits for every stage but the last."""
        for stage, tokens, _, recording in replay.stages:
            if self._on_gpu:
                _upload(recording, tokens, self._buffers.tokens(replay.shape, stage))
            recording.replay()
            if not stage.is_last:
                self._hand_over(stage, recording)

    def _record(
        self, kernels: native.Library, shape: StepShape, runner: StageRunner, lasting: Sequence[Tensor]
    ) -> StageReplay:
        """Runs a stage's part of the step, and records it."""
        stage = runner.stage
        with devices.using(runner.device):
            tensors = self._buffers.tensors(shape, stage)
            inputs = None
            if shape not in self._checked:
                inputs = [*lasting, *tensors.tokens, *tensors.description()]
            recording = Recording(kernels, lambda: runner.forward(shape, tensors), inputs)
        if not stage.is_last:
            self._hand_over(stage, recording)
        return StageReplay(stage, tensors.tokens, tensors.description(), recording)

    def _hand_over(self, stage: Stage, recording: Recording) -> None:
        if self._on_gpu:
            dtype = stage.placement.activations.type
            self._buffers.hand_over([recording.download(output, dtype) for output in recording.outputs])
        else:
            self._buffers.hand_over([to_array(output) for output in recording.outputs])

    def _lacks_room_for(self, new: StepShape) -> bool:
        rows = sum(shape.slots for shape in (*self._kept, new))
        if self._on_gpu:
            return rows > self._graph_rows
        return len(self._kept) >= _MAX_CPU_RECORDINGS and rows > _MAX_CPU_ROWS


def _upload(recording: Recording, tensors: Sequence[Tensor], arrays: Sequence[Array]) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        recording.upload(tensor, array)
