"""Keeps a reply within a JSON schema or another grammar while it is decoded."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.inputs.processor import Processor

_JSON = "start: %json "
# JSON must also match this, or a model that wants to say something else emits white space until its context
# is full. llguidance 1.3 has no such bound: it repeats its `whitespace_pattern`.
_BOUNDED_SPACE = r"""
start: TEXT
TEXT: SPACE? ((/"([^"\\]|\\.)*"/ | /[^" \t\r\n]/) SPACE?)*
SPACE: / |\n[ \t]{0,20}/
"""
# By default llguidance forces a grammar's fixed text to be split into tokens as the tokenizer would split it.
# That fails if the text holds one of the tokenizer's added tokens.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# This matches what an error says about the grammar's text, which the user may never have written.
_INTERNALS = re.compile(
    r"<non-verbose/>|^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*", re.DOTALL
)
_MAX_REASON_CHARACTERS = 300


def schema_grammar(schema: Mapping[str, Any], field: str) -> str:
    """Returns a JSON schema's grammar, in llguidance's dialect of Lark. Errors name `field`."""
    try:
        LLMatcher.grammar_from_json_schema(dict(schema))  # It rejects integers that parsing would round
    except ValueError as error:
        raise InputError(f"{field} has a bad schema: {error}") from None
    # A lenient llguidance would ignore the keywords that it cannot enforce, instead of rejecting them.
    return _JSON + json.dumps({**schema, "x-guidance": {"lenient": False}})


class Grammar:
    """Follows one reply through a grammar. Making it compiles `lark`, so do that on the caller's thread."""

    def __init__(self, lark: str, processor: Processor[Any], hidden: frozenset[int], subject: str) -> None:
        """`hidden` tokens would be missing from the text, so they are never chosen.

        Error messages begin with `subject`, which is a phrase such as "guided_regex has a pattern".
        """
        self._hidden = np.fromiter(hidden, int)
        self._subject = subject
        # llguidance 1.3 knows only one end token. It gets the first, and `allowed` treats the others alike.
        self._end_ids = sorted(processor.stop_ids)
        grammars = [lark]
        if lark.startswith(_JSON):
            grammars.append(_BOUNDED_SPACE)
        self._matchers = [
            LLMatcher(
                processor.tokenizer.byte_vocabulary(self._end_ids[0]),
                LLMatcher.grammar_from_lark(_OPTIONS + text),
                log_level=0,
                limits=LLParserLimits(verbose_errors=False),
            )
            for text in grammars
        ]
        self._bits: Array | None = self._next_bits("enforced")

    def copy(self) -> "Grammar":
        """Returns a copy for another reply, without compiling again."""
        other = copy.copy(self)
        other._matchers = [matcher.deep_copy() for matcher in self._matchers]  # noqa: SLF001
        return other

    def allowed(self, count: int) -> Array:
        """Returns a mask that tells which of the first `count` tokens may come next."""
        if self._bits is None:
            self._bits = self._next_bits("followed")
        mask: Array = np.unpackbits(self._bits, count=count, bitorder="little").view(bool)
        may_end = mask[self._end_ids[0]]
        mask[self._hidden[self._hidden < count]] = False
        mask[[token for token in self._end_ids if token < count]] = may_end
        if not mask.any():
            raise InputError(f"{self._subject} that this model's tokens cannot spell")
        return mask

    def advance(self, token: int) -> None:
        for matcher in self._matchers:
            matcher.consume_token(token)
        self._bits = None

    def _next_bits(self, verb: str) -> Array:
        """Returns the bitmask of the tokens that all matchers allow.

        If a matcher has failed, the error says that the grammar "cannot be `verb`".
        """
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
        for matcher in self._matchers:
            if matcher.is_error():
                message = _INTERNALS.sub("", matcher.get_error())
                reason = " ".join(message.split())[:_MAX_REASON_CHARACTERS]
                raise InputError(f"{self._subject} that cannot be {verb}: {reason}")
        return masks[0] & masks[-1]  # There are one or two.
