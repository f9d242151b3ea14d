"""Compares a predictor's logprobs on the kernels with those that the plain references give its tokens."""

import contextlib
import logging
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.inputs.builder import Caller
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.recording import Recording
from tools.gpu_check.model_speed import Load, question

BATCH = 5
# Both sides round to bfloat16, and may settle a near tie between experts differently. Logits spread by 1.
_MEAN_ERROR, _LARGEST_ERROR = 0.05, 0.25


@dataclass
class Watch:
    warnings: list[str] = field(default_factory=list)  # the package warns when a kernel or graph is not used
    replays: int = 0


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    watch, handler, replay = Watch(), logging.Handler(logging.WARNING), Recording.replay

    def counted(recording: Recording) -> None:
        watch.replays += 1
        replay(recording)

    logging.getLogger("fastdeploy_vl").addHandler(handler)
    with (
        mock.patch.object(Recording, "replay", counted),
        mock.patch.object(handler, "emit", lambda record: watch.warnings.append(record.getMessage())),
    ):
        yield watch
    logging.getLogger("fastdeploy_vl").removeHandler(handler)


def compare(
    predictor: Predictor, gpu: str, load: Load, watch: Watch, seed: int
) -> tuple[str, dict[str, Any]]:
    """What is wrong, if anything, and the errors."""
    draw = random.Random(seed)

    def chat(letters: int, image: bool) -> list[dict[str, Any]]:
        size = (draw.randint(load.page[0] // 3, load.page[0] // 2), load.page[1] // 2) if image else None
        return question("".join(draw.choices(string.ascii_letters, k=letters)), size)

    # By scenario, each chat with its number of tokens. Short prompts show a wrong length or key best.
    scenarios = {
        "alone": [(chat(9, True), 10)],
        "batched": [(chat(3 + 20 * index, index % 2 == 0), 6 + 2 * index) for index in range(BATCH)],
        "chunked": [(chat(load.step_tokens + 90, True), 6)],
        "replayed at other lengths": [(chat(1, False), 68)],
    }
    errors = {}
    for name, chats in scenarios.items():
        params = [
            SamplingParams(seed=draw.getrandbits(32), max_tokens=count, logprobs=0, ignore_eos=True)
            for _, count in chats
        ]
        replays, replies = watch.replays, predictor.chat_batch([messages for messages, _ in chats], params)
        if watch.warnings or watch.replays == replays:
            return f"{name}: {'; '.join(watch.warnings) or 'no graph was replayed'}", {}
        with _references_only(gpu, watch):
            prompts = [
                predictor.engine.prompts(None, Caller(cache_scope=b"own features")).from_messages(messages)
                for messages, _ in chats
            ]
            expected = list(map(predictor.engine.score, prompts, (reply.token_ids for reply in replies)))
        found = [reply.token_logprobs or [] for reply in replies]
        gaps = np.abs(np.concatenate(found) - np.concatenate(expected))
        errors[name] = {"mean": float(gaps.mean()), "largest": float(gaps.max())}
    wrong = [
        f"{name}: logprobs differ by {error['mean']:.3f} on average, and up to {error['largest']:.3f}"
        for name, error in errors.items()
        if not (error["mean"] <= _MEAN_ERROR and error["largest"] <= _LARGEST_ERROR)
    ]
    return "; ".join(wrong), {"errors": errors, "mean_error": max(error["mean"] for error in errors.values())}


@contextlib.contextmanager
def _references_only(gpu: str, watch: Watch) -> Iterator[None]:
    """The same weights, with no kernel and no graph. The references' announcements are expected."""
    kernels = native.library()
    assert kernels, "there would have been a warning"
    with (
        mock.patch.dict(kernels.trusted, {gpu: set()}),
        mock.patch.object(watch, "warnings", []),
        mock.patch("fastdeploy_vl.engine.replays.Replays.start", return_value=None),
    ):
        yield
    native._announce_reference.cache_clear()
