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
_MAX_MEAN_ERROR = 0.05
_MAX_ERROR = 0.25

Chat = list[dict[str, Any]]


@dataclass
class Watch:
    """The package's warnings and graph replays so far."""

    warnings: list[str] = field(default_factory=list)  # The package warns if a kernel or graph is unused.
    replays: int = 0


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    watch = Watch()
    handler = logging.Handler(logging.WARNING)
    replay = Recording.replay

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
    """Returns what is wrong, if anything, and the errors of the logprobs."""
    draw = random.Random(seed)
    errors = {}
    for name, requests in _scenarios(load, draw).items():
        chats = [chat for chat, _ in requests]
        params = [
            SamplingParams(seed=draw.getrandbits(32), max_tokens=count, logprobs=0, ignore_eos=True)
            for _, count in requests
        ]
        replays_before = watch.replays
        replies = predictor.chat_batch(chats, params)
        if watch.warnings:
            return f"{name}: {'; '.join(watch.warnings)}", {}
        if watch.replays == replays_before:
            return f"{name}: no graph was replayed", {}

        with _references_only(gpu, watch):
            caller = Caller(cache_scope=b"own features")
            prompts = [predictor.engine.prompts(None, caller).from_messages(chat) for chat in chats]
            expected = [
                predictor.engine.score(prompt, reply.token_ids)
                for prompt, reply in zip(prompts, replies, strict=True)
            ]
        found = [reply.token_logprobs or [] for reply in replies]
        gaps = np.abs(np.concatenate(found) - np.concatenate(expected))
        errors[name] = {"mean": float(gaps.mean()), "largest": float(gaps.max())}

    wrong = [
        f"{name}: logprobs differ by {error['mean']:.3f} on average, and up to {error['largest']:.3f}"
        for name, error in errors.items()
        if not (error["mean"] <= _MAX_MEAN_ERROR and error["largest"] <= _MAX_ERROR)
    ]
    mean_error = max(error["mean"] for error in errors.values())
    return "; ".join(wrong), {"errors": errors, "mean_error": mean_error}


def _scenarios(load: Load, draw: random.Random) -> dict[str, list[tuple[Chat, int]]]:
    """Returns each scenario's chats, with the number of tokens to generate.

    Short prompts show a wrong length or key best.
    """
    page_width, page_height = load.page

    def chat(letters: int, *, image: bool) -> Chat:
        size = None
        if image:
            size = draw.randint(page_width // 3, page_width // 2), page_height // 2
        text = "".join(draw.choices(string.ascii_letters, k=letters))
        return question(text, size)

    return {
        "alone": [(chat(9, image=True), 10)],
        "batched": [(chat(3 + 20 * index, image=index % 2 == 0), 6 + 2 * index) for index in range(BATCH)],
        "chunked": [(chat(load.step_tokens + 90, image=True), 6)],
        "replayed at other lengths": [(chat(1, image=False), 68)],
    }


@contextlib.contextmanager
def _references_only(gpu: str, watch: Watch) -> Iterator[None]:
    """Runs the same weights with no kernel and no graph. The references' announcements are expected."""
    kernels = native.library()
    assert kernels, "there would have been a warning"
    with (
        mock.patch.dict(kernels.trusted, {gpu: set()}),
        mock.patch.object(watch, "warnings", []),
        mock.patch("fastdeploy_vl.engine.replays.Replays.start", return_value=None),
    ):
        yield
    native._announce_reference.cache_clear()
