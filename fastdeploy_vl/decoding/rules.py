"""The rules of a reply: which tokens may come next, what its text is, and where it ends.

The embedded engine and the FastDeploy plugin both follow a reply with `RuledReply`, so they cannot differ.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import FinishReason
from fastdeploy_vl.decoding.bans import completing_tokens, spellings
from fastdeploy_vl.decoding.repeats import RepeatWatcher, can_ban
from fastdeploy_vl.decoding.text import TextStream
from fastdeploy_vl.inputs.processor import Processor

if TYPE_CHECKING:
    from fastdeploy_vl.decoding.grammar import Grammar

_MAX_WINDOW_SIZE = 2**31 - 1  # This is beyond any reply, and still a number that every process can be sent.


@dataclass(frozen=True)
class ReplyRules:
    """A request's rules for its replies. The values are plain, so that they can travel as JSON."""

    grammar: str | None  # This is in llguidance's dialect of Lark.
    grammar_subject: str  # An error message begins with this, such as "guided_regex has a pattern".
    stop_strings: list[str]
    stop_ids: list[int]  # These include the model's own end tokens, unless the request ignores those.
    keep_stop: bool  # This tells whether the text keeps the string or token that stopped it.
    min_tokens: int
    banned_ids: list[int]  # These may never be chosen. Only the FastDeploy plugin sets them.
    banned_runs: list[list[int]]  # Each run spells a bad word. Its last token may not follow the others.
    # The next three are the rule against repeated n-grams, which `repeats.py` describes.
    ngram_size: int  # This is 0 if the reply may repeat itself.
    window_size: int
    repeatable_ids: list[int]
    logit_bias: list[tuple[int, float]]
    skip_special_tokens: bool | None

    @classmethod
    def of(cls, params: SamplingParams, processor: Processor[Any], vocab_size: int) -> "ReplyRules":
        stop_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids.update(processor.stop_ids)

        grammar = None
        grammar_subject = ""
        constraint = params.constraint()
        if constraint:
            # This import is late because `tools.gpu_check` runs the engine without llguidance.
            from fastdeploy_vl.decoding.guided import lark_of

            grammar = lark_of(constraint)
            grammar_subject = constraint.subject

        ngram_size = params.ngram_size or 0
        repeatable_ids = {token for token in params.whitelist_token_ids or () if token < vocab_size}
        return cls(
            grammar=grammar,
            grammar_subject=grammar_subject,
            stop_strings=list(params.stop or ()),
            stop_ids=sorted(token for token in stop_ids if token < vocab_size),
            keep_stop=params.include_stop_str_in_output,
            min_tokens=params.min_tokens,
            banned_ids=[],
            banned_runs=spellings(params.bad_words or (), processor.tokenizer),
            ngram_size=ngram_size if can_ban(ngram_size, params.window_size) else 0,
            window_size=min(params.window_size, _MAX_WINDOW_SIZE),
            repeatable_ids=sorted(repeatable_ids),
            logit_bias=params.checked_biases(vocab_size),
            skip_special_tokens=params.skip_special_tokens,
        )

    @property
    def steers(self) -> bool:
        """Tells whether there is a rule that must be consulted before every token.

        The rule against repeats does not count, since it can tell ahead which steps it will leave alone.
        """
        return bool(self.grammar or self.banned_ids or self.banned_runs or self.logit_bias or self.min_tokens)

    @property
    def changes_logits(self) -> bool:
        return self.steers or bool(self.ngram_size)

    def check_room(self, max_tokens: int) -> None:
        """Rejects a reply that is too short for `min_tokens`."""
        if self.min_tokens > max_tokens:
            raise InputError(f"min_tokens is more than the {max_tokens} tokens that the reply may have")


class CompiledRules:
    """Rules that are ready for any number of replies. Compiling a grammar can be slow, and can fail."""

    def __init__(self, rules: ReplyRules, processor: Processor[Any]) -> None:
        self.rules = rules
        self.decode = processor.tokenizer.decode
        self.stop_ids = frozenset(rules.stop_ids)
        self.banned_ids = np.array(rules.banned_ids, np.int64)
        self.repeatable_ids = frozenset(rules.repeatable_ids)
        self.hidden_ids = processor.hidden_ids(rules.skip_special_tokens)
        self.grammar: Grammar | None = None
        if rules.grammar:
            from fastdeploy_vl.decoding import grammar

            self.grammar = grammar.Grammar(rules.grammar, processor, self.hidden_ids, rules.grammar_subject)


class RuledReply:
    """One reply in the making. Call `allowed` before each token, and `add` until `finish_reason` is set."""

    def __init__(self, compiled: CompiledRules, max_tokens: int, *, needs_text: bool = True) -> None:
        """A caller that only wants to know where the reply ends can save the decoding of its text."""
        self.rules = compiled.rules
        self.max_tokens = max_tokens
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._compiled = compiled
        self._grammar = compiled.grammar.copy() if compiled.grammar else None
        self._decodes = needs_text or bool(self.rules.stop_strings)
        self._text = TextStream(compiled.decode, (), keep_stop=self.rules.keep_stop)
        self._repeats: RepeatWatcher | None = None
        if self.rules.ngram_size:
            self._repeats = RepeatWatcher(
                self.rules.ngram_size, self.rules.window_size, compiled.repeatable_ids, max_tokens
            )

    @property
    def text(self) -> str:
        return self._text.text

    def free_steps(self) -> int:
        """Counts the coming steps whose logits the rules leave alone, whichever tokens those steps give."""
        if self.rules.steers:
            return 0
        remaining = self.max_tokens - len(self.token_ids)
        if self._repeats is None:
            return remaining
        self._repeats.follow(self.token_ids)
        return min(remaining, self._repeats.free_steps())

    def allowed(self, vocab_size: int) -> Array | None:
        """Gives a mask of the tokens that may come next, or None if all may. It raises if none may."""
        mask = self._allowed_with_repeats(vocab_size)
        if self._repeats is None:
            return mask
        self._repeats.follow(self.token_ids)
        repeating = self._repeats.banned()
        if not repeating:
            return mask

        without_repeats = np.ones(vocab_size, bool) if mask is None else mask.copy()
        without_repeats[repeating] = False
        # If the other rules allow only tokens that repeat, the rule against repeats gives way.
        return without_repeats if without_repeats.any() else mask

    def _allowed_with_repeats(self, vocab_size: int) -> Array | None:
        banned = completing_tokens(self.rules.banned_runs, self.token_ids)
        if len(self.token_ids) < self.rules.min_tokens:
            banned += self.rules.stop_ids

        mask = self._grammar.allowed(vocab_size) if self._grammar else None
        if not banned and not self.rules.banned_ids:
            return mask
        if mask is None:
            mask = np.ones(vocab_size, bool)
        mask[[token for token in banned if token < vocab_size]] = False
        mask[self._compiled.banned_ids] = False
        if not mask.any():
            raise InputError("bad_words and min_tokens leave no token that may come next")
        return mask

    def add(self, token: int) -> str:
        """Takes the next token, and gives the text that has become certain with it."""
        self.token_ids.append(token)
        if len(self.token_ids) >= self.rules.min_tokens:
            self._text.stops = self.rules.stop_strings

        is_stop_token = token in self._compiled.stop_ids
        is_hidden = token in self._compiled.hidden_ids or (is_stop_token and not self.rules.keep_stop)
        piece = ""
        if self._decodes and not is_hidden:
            piece = self._text.add(token)

        if is_stop_token or self._text.stopped or len(self.token_ids) >= self.max_tokens:
            piece += self.flush()
            self.finish_reason = "stop" if is_stop_token or self._text.stopped else "length"
        elif self._grammar:
            self._grammar.advance(token)
        return piece

    def flush(self) -> str:
        """Gives the text that was held back because it might have begun a stop string or a character."""
        return self._text.flush()
