"""Judges one reply against the reference's logprobs along the same tokens."""

import itertools
from dataclasses import dataclass

import numpy as np

from fastdeploy_vl import Reply


@dataclass(frozen=True)
class Verdict:
    passed: bool
    lines: list[str]  # the report to print


@dataclass(frozen=True)
class _Divergence:
    """A step at which the reference prefers another token."""

    step: int
    token: int
    preferred: int
    margin: float  # between the reference's logprobs of the two


def judge(reply: Reply, prompt_ids: list[int], logprobs: list[dict[int, float]], tolerance: float) -> Verdict:
    """Compares our reply with the reference's `prompt_ids`, and with its `logprobs` by token at each step.

    It passes if the prompts are equal, the reference scored every step, and all logprobs agree within the
    tolerance. The reference may prefer another token only in a near tie. That is a margin of at most twice
    the tolerance, since each of the two logprobs may be off by the tolerance.
    """
    lines = ["step    ours    logprob  reference    logprob  difference"]
    differences = []
    divergences = []
    steps = zip(reply.token_ids, reply.logprobs or [], logprobs, strict=False)
    for step, (token, ours, theirs) in enumerate(steps):
        best = max(theirs, key=theirs.__getitem__)
        difference = np.abs([ours[candidate] - theirs[candidate] for candidate in ours]).max()
        differences.append(difference)
        if best != token:
            divergences.append(_Divergence(step, token, best, theirs[best] - theirs[token]))
        mark = "" if difference <= tolerance else "  over"
        lines.append(
            f"{step:4} {token:7} {ours[token]:10.5f} {best:10} {theirs[best]:10.5f} {difference:11.1e}{mark}"
        )

    mismatch = _first_mismatch(reply.prompt_token_ids, prompt_ids)
    lines.append(f"prompt ids: {mismatch}" if mismatch else f"prompt ids: all {len(prompt_ids)} equal")
    lines.append(f"tokens: {len(differences) - len(divergences)} of {len(reply.token_ids)} equal")
    if divergences:
        first = divergences[0]
        lines.append(
            f"first divergence: step {first.step}, "
            f"where the reference prefers {first.preferred} to {first.token} by {first.margin:.1e}"
        )
    is_complete = len(logprobs) == len(reply.token_ids)
    if not is_complete:
        lines.append(f"the reference stopped after {len(logprobs)} tokens")
    max_difference = float(np.max(differences, initial=0))  # It is NaN if any difference is.
    lines.append(f"largest logprob difference: {max_difference:.1e} (tolerance {tolerance:g})")

    only_near_ties = all(divergence.margin <= 2 * tolerance for divergence in divergences)
    return Verdict(mismatch is None and is_complete and max_difference <= tolerance and only_near_ties, lines)


def _first_mismatch(our_ids: list[int], reference_ids: list[int]) -> str | None:
    for position, (ours, reference) in enumerate(itertools.zip_longest(our_ids, reference_ids)):
        if ours != reference:
            return f"differ at {position}: ours {ours}, reference {reference}"
    return None
