"""Runs a step: from the chunks' token ids, through each pipeline stage, to their samples."""

from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.arrays import to_array
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.engine.buffers import StepBuffers, StepShape
from fastdeploy_vl.engine.memory import MemoryPlan
from fastdeploy_vl.engine.replays import Replay, Replays
from fastdeploy_vl.engine.request import Chunk, Draw, Sample
from fastdeploy_vl.engine.stage_runner import StageRunner, uses_int16
from fastdeploy_vl.models.embedded import EmbeddedModel


class Runner:
    """Runs steps on the engine's thread. Each step ends with `finish`, which may also start the next one."""

    def __init__(self, model: EmbeddedModel, plan: MemoryPlan) -> None:
        self._model = model
        self._placement = model.placement
        hidden_dtype = model.placement.activations if len(model.stages) > 1 else None
        self._buffers = StepBuffers(model.config, plan, hidden_dtype)
        self._stages = [StageRunner(model, stage, self._buffers, plan.blocks) for stage in model.stages]
        self._replays = Replays(self._buffers, self._stages, plan)
        # These belong to the step that has been started.
        self._draws: Sequence[Draw] = ()
        self._replay: Replay | None = None
        self._outputs: Sequence[Tensor] = ()

    @property
    def leaves_host_free(self) -> bool:
        """Tells whether the step is a CUDA graph, so that the next one is worth planning meanwhile."""
        return self._replay is not None and self._placement.on_gpu

    def uses_int16(self, chunk: Chunk) -> bool:
        """Tells whether a chunk uses the int16 GEMM.

        A step's chunks must agree in this, or a request's numbers would depend on the others.
        """
        return uses_int16(self._model, chunk)

    def start(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> None:
        """Starts a step, and waits for every stage but the last.

        `draws` has `logit_count` entries for each chunk, in order. The requests hold their images' features.
        """
        shape = self._buffers.fill(chunks, draws)
        self._draws = draws
        self._replay = None
        self._outputs = ()
        if all(chunk.decoding and chunk.logit_count for chunk in chunks):
            masked = any(draw.allowed is not None for draw in draws)
            self._replay = self._replays.start(shape, masked=masked)
        if not self._replay:
            self._outputs = self._run_eagerly(shape, chunks)

    def finish(self, following: Sequence[Chunk] = (), draws: Sequence[Draw] = ()) -> list[Sample]:
        """Waits for the step, and returns a sample for each of its draws.

        `following` and `draws` are the same replay's next step, which starts as soon as its ids are known.
        """
        if following and self._replay:
            self._buffers.fill(following, draws)
            self._replays.upload_description(self._replay, masked=False)
            outputs = self._results()
            sampled_ids = outputs[0][: len(following), 0]
            self._buffers.ids[: len(following)] = sampled_ids.clip(min=0)  # A failed draw gives -1.
            self._replays.launch(self._replay)
        else:
            outputs = self._results()

        finished_draws = self._draws
        self._draws = draws
        samples = []
        for draw, ids, logprobs in zip(finished_draws, *outputs, strict=False):  # Padding has no draws.
            top = draw.settings.top  # This is -1 for a draw without logprobs.
            samples.append(Sample(ids[: 1 + max(top, 0)].tolist(), logprobs[: 1 + top].tolist()))
        return samples

    def _run_eagerly(self, shape: StepShape, chunks: Sequence[Chunk]) -> list[Tensor]:
        """Runs the step op by op, and returns the last stage's outputs."""
        for runner in self._stages:
            with devices.using(runner.device):
                outputs = runner.forward(shape, self._buffers.tensors(shape, runner.stage), chunks)
                if not runner.stage.is_last:
                    self._buffers.hand_over([to_array(output) for output in outputs])
        return outputs

    def _results(self) -> list[Array]:
        """Waits for the step's ids and logprobs, and returns them on the host."""
        if self._replay is None:
            return [output.numpy() for output in self._outputs]
        recording = self._replay.stages[-1].recording
        if not self._placement.on_gpu:
            return [output.numpy() for output in recording.outputs]
        ids = recording.download(recording.outputs[0], np.int32)
        wants_logprobs = any(draw.settings.top >= 0 for draw in self._draws)
        if not wants_logprobs:
            return [ids, ids[:, :0]]  # Empty rows stand in for the logprobs, which saves a download.
        return [ids, recording.download(recording.outputs[1], np.float32)]
