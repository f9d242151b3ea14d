"""Makes each draw depend only on its request's seed, its choice and its place in the reply.

FastDeploy gives all of a request's choices one seed, and restarts it after a preemption. It also advances a
slot's seed in the steps that the slot sits out, so a busy scheduler would change a seeded reply.
"""

from typing import Any

import paddle

_SEED_STEP = 4  # FastDeploy leaves this much between the seeds of two tokens.
_CHOICE_SEED_STEP = 1 << 32  # The seeds of a request's choices lie this far apart, so that they never meet.


class Seeds:
    """Keeps the seed of each slot's first token, and derives each step's seeds from those."""

    def __init__(self, slots: int) -> None:
        self._first_seeds = paddle.zeros([slots, 1], "int64")

    def follow(self, request: Any) -> None:
        """Notes the first seed of a request that begins. Over HTTP its id ends in its choice's number."""
        number = request.request_id.rpartition("_")[2]
        choice = int(number) % request.get("n") if number.isdecimal() else 0
        first_seed = request.get("seed") + choice * _CHOICE_SEED_STEP
        self._first_seeds[request.idx : request.idx + 1] = first_seed

    def set_for_step(self, _sampler: Any, inputs: tuple[Any, ...]) -> None:
        """Sets the step's seeds. This is a hook before the sampler."""
        metadata = inputs[1]
        # `step_idx` counts the tokens that each slot's reply has so far.
        metadata.seed = self._first_seeds + metadata.step_idx * _SEED_STEP
