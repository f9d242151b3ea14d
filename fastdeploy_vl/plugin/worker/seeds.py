"""Makes each draw depend only on its request's seed, its choice and its place in the reply.

FastDeploy gives all of a request's choices one seed, and restarts it after a preemption. It also advances a
slot's seed in the steps that the slot sits out, so a busy scheduler would change a seeded reply.
"""

from typing import Any

import paddle

_SEED_STEP = 4  # FastDeploy leaves this much between the seeds of two tokens.
_CHOICE_SEED_STEP = 1 << 32  # The seeds of a request's choices lie this far apart, so that they never meet.


class Seeds:
    def __init__(self, slots: int) -> None:
        self._first_seeds = paddle.zeros([slots, 1], "int64")

    def follow(self, request: Any) -> None:
        number = request.request_id.rpartition("_")[2]
        choice = int(number) % request.get("n") if number.isdecimal() else 0
        self._first_seeds[request.idx : request.idx + 1] = request.get("seed") + choice * _CHOICE_SEED_STEP

    def set_for_step(self, _sampler: Any, inputs: tuple[Any, ...]) -> None:
        """A hook before the sampler. `step_idx` counts the tokens that each slot's reply has so far."""
        metadata = inputs[1]
        metadata.seed = self._first_seeds + metadata.step_idx * _SEED_STEP
