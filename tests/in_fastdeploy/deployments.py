"""Tries a model at every parallel size and quantization: `python -m tests.in_fastdeploy.deployments ...`.

The arguments are a checkpoint, its YAML and a file for the outcomes. Each attempt is a process that plays
the first rank, and the other ranks are taken to hold what it holds.
"""

import importlib
import itertools
import json
import math
import multiprocessing
import pickle
import sys
import traceback
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import paddle
import yaml

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.plugin.launch.command import plan_launch
from tests.in_fastdeploy.harness import Engine, configure, words
from tests.in_fastdeploy.shim.graphs import Graph
from tests.support import IMAGES

STEPPED = "it took its steps"


class Settings(NamedTuple):
    tensor_parallel_size: int
    enable_expert_parallel: bool
    quantization: str | None


def stand_in_for_other_ranks(ranks):
    def all_gather(parts, own, group=None):
        if isinstance(parts, list):
            parts.extend([own] * ranks)
        else:
            parts.copy_(paddle.concat([own] * ranks), False)

    collectives = paddle.distributed
    collectives.new_group = lambda _ranks: types.SimpleNamespace(rank=0, world_size=ranks, nranks=ranks)
    collectives.all_gather = collectives.all_gather_object = all_gather
    for name in ("all_reduce", "barrier", "broadcast", "broadcast_object_list"):
        setattr(collectives, name, lambda *_, **__: None)


def take_steps(checkpoint, flags, settings):
    if settings.tensor_parallel_size > 1:
        stand_in_for_other_ranks(settings.tensor_parallel_size)
    flags |= settings._asdict() | {
        "num_gpu_blocks_override": flags["max_model_len"] // 64 + 8,
        "graph_optimization_config": json.dumps({"cudagraph_capture_sizes": [flags["max_num_seqs"]]}),
    }
    try:
        engine = Engine(configure(checkpoint, **flags))
    except InputError as refusal:
        return str(refusal)
    content = [{"type": "text", "text": "Hi"}]
    if settings == (1, False, None):  # the others leave the tower as it is
        content.append({"type": "image_url", "image_url": {"url": str(IMAGES / "tiny.png")}})
    case = {
        "messages": [{"role": "user", "content": content}],
        "token_ids": [0, 0],
        "fields": {"min_tokens": 1},
    }
    replays, (reply,) = Graph.replays, engine.answer([case])
    assert len(reply.logprobs) == 2
    assert all(math.isfinite(value) for top in reply.logprobs for value in top.values())
    assert Graph.replays > replays
    return STEPPED


def attempt(checkpoint, flags, settings):
    try:
        plan_launch(str(checkpoint), words(settings._asdict(), "-"), ImageAccess())
    except InputError as refusal:
        return str(refusal)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        outcome = pool.submit(take_steps, checkpoint, flags, settings)
    return "".join(traceback.format_exception(error)) if (error := outcome.exception()) else outcome.result()


if __name__ == "__main__":
    checkpoint, config, output = map(Path, sys.argv[1:])
    flags = {"max_num_batched_tokens": 8192} | yaml.safe_load(config.read_text())
    for name in ("fastdeploy.model_executor.models", "fastdeploy_vl.plugin.frontend.processor"):
        importlib.import_module(name)  # once, and not in each attempt
    matrix = itertools.product((1, 2, 4, 8), (False, True), (None, "wint8", "wint4"))
    outcomes = {row: attempt(checkpoint, flags, Settings(*row)) for row in matrix if row[:2] != (1, True)}
    output.write_bytes(pickle.dumps(outcomes))
