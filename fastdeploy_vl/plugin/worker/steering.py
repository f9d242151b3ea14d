"""Applies requests' rules to the logits in a worker.

FastDeploy's guided decoding needs torch, and forgets a grammar when its request waits for a block or is
preempted. This reads the tokens that FastDeploy has copied to the host anyway, while the next step runs.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.plugin.replies import RULES_KEY, ReplyRules, RuledReply


class Steering:
    """One of FastDeploy's logits processors."""

    def __init__(self, processor: Processor[Any]) -> None:
        self._processor = processor
        self._replies: dict[int, RuledReply] = {}  # by slot
        self._bits = paddle.to_tensor((1 << np.arange(8)).astype(np.uint8))

    def follow(self, request: Any) -> None:
        """Before a prompt's last chunk. A request that was preempted has part of its reply already."""
        if values := (request.get("logits_processors_args") or {}).get(RULES_KEY):
            rules = ReplyRules(**values)
            reply = RuledReply(rules, self._processor, rules.compile_grammar(self._processor))
            for token in request.output_token_ids:
                reply.add(token)
            self._replies[request.idx] = reply

    def forget(self, slot: int) -> None:
        self._replies.pop(slot, None)

    def advance(self, sampled: Tensor) -> None:
        """`sampled` is on the host, and negative for a slot that took no step."""
        tokens: Iterable[int] = sampled.numpy().ravel().tolist() if self._replies else ()
        for slot, token in enumerate(tokens):
            if token in self._processor.stop_ids:
                self.forget(slot)
            elif token >= 0 and slot in self._replies:
                self._replies[slot].add(token)

    def update_state(self, _share_inputs: Any) -> None:
        """Too early for us: with overlapped scheduling the last tokens are not known yet."""

    def apply(self, logits: Tensor) -> Tensor:
        rows, count = logits.shape
        if not (replies := {slot: reply for slot, reply in self._replies.items() if slot < rows}):
            return logits
        if biases := [(slot, *pair) for slot, reply in replies.items() for pair in reply.rules.logit_bias]:
            slots, tokens, values = map(np.array, zip(*biases, strict=True))
            places = paddle.to_tensor(slots), paddle.to_tensor(tokens)
            logits = paddle.index_put(logits, places, paddle.to_tensor(values, "float32"), accumulate=True)
        masks = np.full((rows, -(-count // 8)), 0xFF, np.uint8)  # in bits, which are quicker to upload
        for slot, reply in replies.items():
            masks[slot] = np.packbits(reply.allowed(count), bitorder="little")
        allowed = (paddle.to_tensor(masks).unsqueeze(-1) & self._bits).astype("bool").flatten(1)[:, :count]
        return paddle.where(allowed, logits, paddle.full_like(logits, -np.inf))
