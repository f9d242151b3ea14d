"""A reply under its request's rules. The worker follows it to limit tokens, and the server for its text."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.decoding.bans import completing
from fastdeploy_vl.decoding.grammar import Grammar
from fastdeploy_vl.decoding.text import TextStream
from fastdeploy_vl.inputs.processor import Processor

RULES_KEY = "fastdeploy_vl"  # among a request's logits_processors_args, which reach the worker as they are


@dataclass(frozen=True)
class ReplyRules:
    """Plain values, since FastDeploy may send them as JSON."""

    grammar: str | None
    grammar_subject: str
    stop: list[str]
    stop_token_ids: list[int]
    min_tokens: int  # neither an end token nor a stop counts before this many
    ignore_eos: bool
    banned_ids: list[int]
    banned_runs: list[list[int]]  # the last token may not follow the others
    logit_bias: list[tuple[int, float]]
    skip_special_tokens: bool | None
    keep_stop: bool

    @property
    def steer(self) -> bool:
        """Whether the worker has any to apply. A `min_tokens` of 1 is left to FastDeploy."""
        limits = self.grammar, self.stop, self.stop_token_ids, self.banned_ids, self.banned_runs
        return any(limits) or bool(self.logit_bias) or self.ignore_eos or self.min_tokens > 1

    def compile_grammar(self, processor: Processor[Any]) -> Grammar | None:
        hidden = processor.hidden_ids(self.skip_special_tokens)
        return Grammar(self.grammar, processor, hidden, self.grammar_subject) if self.grammar else None


class RuledReply:
    def __init__(self, rules: ReplyRules, processor: Processor[Any], grammar: Grammar | None) -> None:
        self.rules, self._grammar = rules, grammar
        self._ends, self._hidden = processor.stop_ids, processor.hidden_ids(rules.skip_special_tokens)
        self._stream = TextStream(processor.tokenizer.decode, (), keep_stop=rules.keep_stop)
        self._stop_ids, self._banned = frozenset(rules.stop_token_ids), np.array(rules.banned_ids, int)
        self.token_ids: list[int] = []
        self.stopped = False  # by a stop string or token; the worker then adds an end token

    @property
    def text(self) -> str:
        return self._stream.text

    def add(self, token: int) -> str:
        """The text that is certain now."""
        self.token_ids.append(token)
        if self.stopped or token in self._ends:
            return ""
        if len(self.token_ids) >= self.rules.min_tokens:
            self._stream.stops, self.stopped = self.rules.stop, token in self._stop_ids
        if self._grammar:
            self._grammar.advance(token)
        if token in self._hidden or (self.stopped and not self.rules.keep_stop):
            return ""
        piece = self._stream.add(token)
        self.stopped |= self._stream.stopped
        return piece

    def flush(self) -> str:
        return self._stream.flush()

    def check_complete(self) -> None:
        """For a reply that ended before its limit: the worker also ends one for which no token is left."""
        if self._grammar and not self.stopped:
            self._grammar.check_complete()

    def allowed(self, count: int) -> Array:
        """For each of `count` tokens, whether it may come next. One always may."""
        mask, ends = np.zeros(count, bool) if self.stopped else self._grammar_mask(count), list(self._ends)
        mask[self._banned] = False
        mask[[token for token in completing(self.rules.banned_runs, self.token_ids) if token < count]] = False
        if len(self.token_ids) < self.rules.min_tokens:
            mask[[*ends, *self._stop_ids]] = False
        elif self.rules.ignore_eos:
            mask[ends] = False
        if not mask.any():
            mask[ends] = True
        return mask

    def _grammar_mask(self, count: int) -> Array:
        try:
            return self._grammar.allowed(count) if self._grammar else np.ones(count, bool)
        except InputError:
            return np.zeros(count, bool)
