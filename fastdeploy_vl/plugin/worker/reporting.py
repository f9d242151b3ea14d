"""Turns a step's tokens into the messages that the scheduler gets.

When a slot reaches `max_tokens`, FastDeploy writes the closing token over the token that was sampled. So
that token is kept beforehand, and sent in a message of its own. This costs no further step of the model.
"""

from typing import Any

import numpy as np
import paddle
from fastdeploy.config import PREEMPTED_TOKEN_ID

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.plugin.worker.steering import Steering

_NO_TOKEN = -1  # FastDeploy's value for a slot that took no step.


class TokenReports:
    """Keeps each step's sampled tokens, and builds the step's messages from them."""

    def __init__(self, steering: Steering, slots: int, closing_token: int) -> None:
        self._steering = steering
        self._closing_token = closing_token
        self._sampled = paddle.full([slots, 1], _NO_TOKEN, "int64").pin_memory()

    def keep_sampled(self, _sampler: Any, _inputs: Any, sampler_output: Any) -> None:
        """Starts to copy the sampled tokens to the host. This is a hook after the sampler.

        The copy is complete once FastDeploy's own later copy to the host is.
        """
        self._sampled.copy_(sampler_output.sampled_token_ids, False)

    def messages(self, step_tokens: Array, preempted: Array) -> list[Array]:
        """Gives one or two arrays with a token for each slot, and tells the steering of the tokens.

        `step_tokens` are as FastDeploy left them, and `preempted` marks the slots that it has just emptied.
        """
        tokens = np.where(preempted, PREEMPTED_TOKEN_ID, step_tokens)
        overwritten = []
        for slot, token in enumerate(tokens.tolist()):
            if token == self._closing_token:
                if not self._steering.has_ended(slot):
                    overwritten.append(slot)
                self._steering.forget(slot)
            elif token >= 0:
                self._steering.advance(slot, token)
        if not overwritten:
            return [tokens]

        tokens[overwritten] = self._sampled.numpy().ravel()[overwritten]
        closing = np.full_like(tokens, _NO_TOKEN)
        closing[overwritten] = self._closing_token
        return [tokens, closing]
