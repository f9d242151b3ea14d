"""From one request's logits to its next token."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.params import SamplingParams


def check_finite(peak: float) -> None:
    """NaN is the maximum of any row that has one."""
    if not np.isfinite(peak):
        raise FastDeployVLError(
            "the model computed NaN or infinity: its weights are damaged, or overflow this dtype"
        )


def log_softmax(logits: Array) -> Array:
    check_finite(peak := logits.max())
    shifted: Array = logits - peak
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def best_entries(logprobs: Array, count: int) -> dict[int, float]:
    count = min(count, len(logprobs))
    ids = np.argpartition(logprobs, -count)[len(logprobs) - count :]
    ids = ids[np.lexsort((ids, -logprobs[ids]))]
    return dict(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))


class Sampler:
    """Has a random generator of its own, so that other requests cannot affect its draws."""

    def __init__(self, params: SamplingParams, prompt_ids: Sequence[int]) -> None:
        self._params = params
        self._random = np.random.default_rng(None if params.seed is None else params.seed % 2**64)
        self._prompt_ids = np.unique(prompt_ids) if params.repetition_penalty != 1 else None
        self._counts: dict[int, int] = {}

    def sample(self, logits: Array, allowed: Array | None = None) -> int:
        logits = self._penalized(logits)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        token = int(logits.argmax())
        check_finite(logits[token])
        if not self._params.greedy:
            token = self._draw(
                np.exp((logits - logits[token]) / np.float32(min(self._params.temperature, 1e30)))
            )
        self._counts[token] = self._counts.get(token, 0) + 1
        return token

    def _penalized(self, logits: Array) -> Array:
        params = self._params
        if self._prompt_ids is None and not (params.frequency_penalty or params.presence_penalty):
            return logits
        logits = logits.copy()
        generated = np.fromiter(self._counts, int)
        if self._prompt_ids is not None:
            seen = np.concatenate([self._prompt_ids, generated])
            logits[seen] *= np.where(
                logits[seen] > 0, 1 / params.repetition_penalty, params.repetition_penalty
            )
        logits[generated] -= (
            params.frequency_penalty * np.fromiter(self._counts.values(), int) + params.presence_penalty
        )
        return logits

    def _draw(self, weights: Array) -> int:
        """`weights` are relative to the best token's. Tokens that tie with the last one kept stay in."""
        params = self._params
        floor = np.partition(weights, -params.top_k)[-params.top_k] if 0 < params.top_k < len(weights) else 0
        if params.top_p < 1:
            kept = np.sort(weights[weights >= floor])[::-1]
            totals = kept.cumsum(dtype=np.float64)
            floor = kept[np.searchsorted(totals, params.top_p * totals[-1])]
        # A race of exponential clocks. Unlike a draw along the cumulative sum, its winner seldom
        # changes when the logits do in their last bits. The clocks are float64: one float32 clock in
        # 2**23 is zero, and would win whatever its weight.
        clocks = self._random.standard_exponential(len(weights))
        return int(np.where(weights >= max(floor, params.min_p, 1e-45), weights / clocks, -1).argmax())
