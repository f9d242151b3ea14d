"""Judges one reply against the reference's logprobs along the same tokens."""

import itertools
from dataclasses import dataclass

import numpy as np

from fastdeploy_vl import Reply


@dataclass(frozen=True)
class Verdict:
    passed: bool
    lines: list[str]


def judge(reply: Reply, prompt_ids: list[int], logprobs: list[dict[int, float]], tolerance: float) -> Verdict:
    """Another choice of token passes only as a near tie: one that errors within the tolerance can turn."""
    lines = ["step    ours    logprob  reference    logprob  difference"]
    differences, divergences = [], []
    steps = zip(reply.token_ids, reply.logprobs or [], logprobs, strict=False)
    for step, (token, ours, theirs) in enumerate(steps):
        best = max(theirs, key=theirs.__getitem__)
        differences.append(difference := np.abs([ours[one] - theirs[one] for one in ours]).max())
        if best != token:
            divergences.append((step, token, best, theirs[best] - theirs[token]))
        lines.append(
            f"{step:4} {token:7} {ours[token]:10.5f} {best:10} {theirs[best]:10.5f} {difference:11.1e}"
            + ("" if difference <= tolerance else "  over")
        )

    pairs = enumerate(itertools.zip_longest(reply.prompt_token_ids, prompt_ids))
    mismatch = next((f"differ at {at}: ours {a}, reference {b}" for at, (a, b) in pairs if a != b), None)
    lines.append(f"prompt ids: {mismatch or f'all {len(prompt_ids)} equal'}")
    lines.append(f"tokens: {len(differences) - len(divergences)} of {len(reply.token_ids)} equal")
    if divergences:
        step, token, best, margin = divergences[0]
        lines.append(
            f"first divergence: step {step}, where the reference prefers {best} to {token} by {margin:.1e}"
        )
    if not (complete := len(logprobs) == len(reply.token_ids)):
        lines.append(f"the reference stopped after {len(logprobs)} tokens")
    worst = float(np.max(differences, initial=0))  # NaN if any is
    lines.append(f"largest logprob difference: {worst:.1e} (tolerance {tolerance:g})")
    ties = all(margin <= 2 * tolerance for *_, margin in divergences)
    return Verdict(mismatch is None and complete and worst <= tolerance and ties, lines)
