"""Applies each request's rules to the logits, and ends its reply where they say.

FastDeploy's guided decoding needs torch, and forgets a grammar when its request waits for a block or is
preempted. This reads the tokens that FastDeploy has copied to the host anyway, while the next step runs.
"""

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.decoding.rules import CompiledRules, ReplyRules, RuledReply
from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.plugin.tasks import RULES_KEY

_BITS_PER_BYTE = 8


class Steering:
    """One of FastDeploy's logits processors. It follows the reply in each slot of the batch."""

    def __init__(self, processor: Processor[Any], share_inputs: Any) -> None:
        self._processor = processor
        self._share_inputs = share_inputs
        self._replies: dict[int, RuledReply] = {}  # These are the unfinished ones, by slot.
        self._ended: set[int] = set()  # These slots' replies are over, so their next token is not wanted.
        # These are 1, 2, 4, ..., 128, with which `_keep_allowed` unpacks the masks on the device.
        self._bit_values = paddle.to_tensor((1 << np.arange(_BITS_PER_BYTE)).astype(np.uint8))

    def follow(self, request: Any) -> None:
        """Begins to follow a request before its last prefill chunk. A preempted one has part of its reply."""
        rules = ReplyRules(**request.get("logits_processors_args")[RULES_KEY])
        compiled = CompiledRules(rules, self._processor)
        self._replies[request.idx] = RuledReply(compiled, request.get("max_tokens"), needs_text=False)
        self._ended.discard(request.idx)
        for token in request.output_token_ids:
            self.advance(request.idx, token)

    def advance(self, slot: int, token: int) -> None:
        """Adds a token to the slot's reply, and ends the reply if its rules say so."""
        reply = self._replies.get(slot)
        if reply is None:
            return
        reply.add(token)
        if reply.finish_reason:
            self._end(slot)

    def has_ended(self, slot: int) -> bool:
        """Tells whether the rules have ended this slot's reply before FastDeploy did."""
        return slot in self._ended

    def forget(self, slot: int) -> None:
        self._replies.pop(slot, None)

    def update_state(self, _share_inputs: Any) -> None:
        """Does nothing. With overlapped scheduling FastDeploy calls it before the last tokens are known."""

    def apply(self, logits: Tensor) -> Tensor:
        """Adds each slot's logit biases, and masks the tokens that its rules forbid."""
        rows = logits.shape[0]
        steered = {
            slot: reply for slot, reply in self._replies.items() if slot < rows and reply.rules.changes_logits
        }
        logits = _add_biases(logits, steered)
        masks = self._masks(steered, logits.shape[1])
        if not masks:
            return logits
        return self._keep_allowed(logits, masks)

    def _end(self, slot: int) -> None:
        """Makes FastDeploy stop the slot in the step under way, as if it had reached `max_tokens`."""
        del self._replies[slot]
        self._ended.add(slot)
        self._share_inputs["max_dec_len"][slot : slot + 1] = 0

    def _masks(self, replies: dict[int, RuledReply], vocab_size: int) -> dict[int, Array]:
        """Returns the allowed tokens of each slot that has a restriction, as booleans over the vocabulary."""
        masks = {}
        for slot, reply in replies.items():
            try:
                mask = reply.allowed(vocab_size)
            except InputError:
                # No token may come next. The frontend finds the same, and tells the client.
                self._end(slot)
                continue
            if mask is not None:
                masks[slot] = mask
        return masks

    def _keep_allowed(self, logits: Tensor, masks: dict[int, Array]) -> Tensor:
        rows, vocab_size = logits.shape
        # The masks are uploaded as bits, which is quicker.
        packed = np.full((rows, math.ceil(vocab_size / _BITS_PER_BYTE)), 0xFF, np.uint8)
        for slot, mask in masks.items():
            packed[slot] = np.packbits(mask, bitorder="little")
        bits = paddle.to_tensor(packed).unsqueeze(-1) & self._bit_values
        allowed = bits.astype("bool").flatten(1)[:, :vocab_size].contiguous()
        return paddle.where(allowed, logits, paddle.full_like(logits, -np.inf))


def _add_biases(logits: Tensor, replies: dict[int, RuledReply]) -> Tensor:
    slots = []
    tokens = []
    biases = []
    for slot, reply in replies.items():
        for token, bias in reply.rules.logit_bias:
            slots.append(slot)
            tokens.append(token)
            biases.append(bias)
    if not biases:
        return logits
    indices = (paddle.to_tensor(np.array(slots)), paddle.to_tensor(np.array(tokens)))
    values = paddle.to_tensor(np.array(biases), "float32")
    return paddle.index_put(logits, indices, values, accumulate=True)
