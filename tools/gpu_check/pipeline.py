"""Implements the part `pipeline`, which runs small models in two stages on two GPUs, and then on one GPU."""

from functools import partial

import numpy as np
import torch

from tools.gpu_check import build, models
from tools.gpu_check.run import Checks, Outcome, Run

_FIXTURES = "deepseek-vl2-mha", "deepseek-vl2-mla"
# Cards of two kinds may round differently. One token with another token's hidden state is far beyond this.
_MAX_LOGPROB_ERROR = 0.25
_IMAGE_SIZE = 56, 56


def checks(run: Run) -> Checks:
    """Lists the cases. A machine with one GPU has none."""
    if not run.emulated and torch.cuda.device_count() < 2:
        return {}
    return {f"{fixture}, two stages": partial(check, run, fixture) for fixture in _FIXTURES}


def check(run: Run, fixture: str) -> Outcome:
    _, framework = models.use_a_gpu(run)
    from fastdeploy_vl import Predictor, SamplingParams
    from tools.gpu_check.model_answers import watching
    from tools.gpu_check.model_speed import question

    checkpoint = build.ROOT / "tests" / "golden" / fixture / "checkpoint"
    load = partial(Predictor, checkpoint, device="gpu:0", max_model_len=1024, max_num_batched_tokens=256)
    chats = [question("Hi", None), question("What is it?", _IMAGE_SIZE), question("Count to ten.", None)]
    params = [
        SamplingParams(seed=run.seed + index, max_tokens=8 + 4 * index, logprobs=0, ignore_eos=True)
        for index in range(len(chats))
    ]
    with watching() as watch:
        with load(pipeline_parallel_size=2) as predictor:
            replies = predictor.chat_batch(chats, params)
        replays = watch.replays
        with load() as predictor:
            expected = [
                predictor.score(chat, reply.token_ids) for chat, reply in zip(chats, replies, strict=True)
            ]

    found = [reply.token_logprobs or [] for reply in replies]
    error = float(np.abs(np.concatenate(found) - np.concatenate(expected)).max())
    faults = list(watch.warnings)
    if not replays:
        faults.append("no graph was replayed")
    if not error <= _MAX_LOGPROB_ERROR:
        faults.append(f"logprobs differ from one GPU's by up to {error:.3f}")
    return Outcome("; ".join(faults), {"framework": framework, "largest_error": error, "replays": replays})
