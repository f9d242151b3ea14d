"""Pipeline parallelism: chooses the stages' devices, and divides the decoder's layers among them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core import devices
from fastdeploy_vl.core.dtypes import FLOAT16
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.engine.memory import MemoryNeeds, available_memory, longest_context
from fastdeploy_vl.engine.options import EngineOptions
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.layers.placement import Placement, choose_placement
from fastdeploy_vl.models.embedded import EmbeddedModel, Stage
from fastdeploy_vl.ops import native

logger = logging.getLogger(__name__)


def choose_placements(
    options: EngineOptions, layers: int, stored: Mapping[str, StoredTensor]
) -> list[Placement]:
    """Returns a placement for each stage: on consecutive GPUs from `device` on, or all on the CPU."""
    count = options.pipeline_parallel_size
    if count > layers:
        raise InputError(
            f"pipeline_parallel_size is {count}, but each stage needs a layer, and this decoder has {layers}"
        )
    if count == 1:
        return [choose_placement(options.device, options.dtype, stored)]
    if options.device == "cpu" or not native.gpus():
        placement = choose_placement(options.device, options.dtype, stored)
        if options.device == "auto":
            logger.warning("Paddle finds no GPU, so the %d stages share the CPU, and gain no memory", count)
        return [placement] * count

    placements = [choose_placement(gpu, options.dtype, stored) for gpu in _consecutive_gpus(options)]
    if len({placement.activations for placement in placements}) > 1:
        # Stages pass activations on, so they need one type. Old cards lack bfloat16, and all have float16.
        placements = [replace(placement, activations=FLOAT16, cache=FLOAT16) for placement in placements]
    return placements


def _consecutive_gpus(options: EngineOptions) -> list[str]:
    count = options.pipeline_parallel_size
    gpus = native.gpus()
    first = devices.gpu_index(options.device) if options.device.startswith("gpu:") else 0
    if first + count > len(gpus):
        raise InputError(
            f"pipeline_parallel_size={count} needs gpu:{first} to gpu:{first + count - 1}, "
            f"but Paddle finds only {', '.join(gpus)}"
        )
    return gpus[first : first + count]


def plan_stages(
    model: EmbeddedModel, placements: Sequence[Placement], options: EngineOptions, image_options: Options
) -> list[Stage]:
    """Divides the layers so that the KV cache can have the most blocks. `model` is only measured."""
    count = model.config.layers
    if placements[0].on_gpu:
        needs = MemoryNeeds(model, options, image_options, longest_context(model, options))
        free = [available_memory(each.device, options.gpu_memory_utilization) for each in placements]

        def room(stage: int, layers: range) -> float:
            """Returns the bytes for each layer's cache or, as a negative number, the bytes that lack."""
            spare = free[stage] - needs.weights(layers) - needs.working(layers)
            return spare / len(layers) if spare > 0 else spare

        runs = split_layers(count, len(placements), room)
    else:  # The stages share one memory, so any split will do.
        runs = split_layers(count, len(placements), lambda _stage, layers: -len(layers))
    return [
        Stage(placement, layers, is_last=layers.stop == count)
        for placement, layers in zip(placements, runs, strict=True)
    ]


class _Split(NamedTuple):
    """A division of the first layers among the first stages."""

    min_room: float
    runs: list[range]


def split_layers(layers: int, stages: int, room: Callable[[int, range], float]) -> list[range]:
    """Gives each stage a run of at least one layer, so that the smallest `room(stage, run)` is largest."""
    # This maps a number of layers to their best split among the stages so far.
    best = {end: _Split(room(0, range(end)), [range(end)]) for end in range(1, layers + 1)}
    for stage in range(1, stages):
        extended = {}
        for end in range(stage + 1, layers + 1):
            candidates = []
            for start in range(stage, end):
                run = range(start, end)
                min_room = min(best[start].min_room, room(stage, run))
                candidates.append(_Split(min_room, [*best[start].runs, run]))
            extended[end] = max(candidates, key=lambda split: split.min_room)
        best = extended
    return best[layers].runs
