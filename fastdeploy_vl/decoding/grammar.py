"""Keeps a reply within a JSON schema or another grammar while it is decoded."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from fastdeploy_vl.dtypes import Array
from fastdeploy_vl.errors import InputError
from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.inputs.vocabulary import byte_vocabulary

SCHEMA_SUBJECT = "response_format has a schema"

# Bounded, or a model that wants to say something else emits white space until its context is full.
_SPACE = r"[ ]|\n[ \t]{0,20}"
# With forcing, fixed text must be spelt as the tokenizer would, which fails if it holds an added token.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# What an error says about the grammar's text, which the user may never have written.
_INTERNALS = re.compile(
    r"<non-verbose/>|^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*", re.DOTALL
)


def schema_grammar(schema: Mapping[str, Any]) -> str:
    """In llguidance's dialect of Lark."""
    try:
        LLMatcher.grammar_from_json_schema(dict(schema))  # refuses integers that parsing would round
    except ValueError as error:
        raise InputError(f"response_format has a bad schema: {error}") from None
    options = {"whitespace_pattern": _SPACE, "lenient": False}
    return "start: %json " + json.dumps({**schema, "x-guidance": options})


class Grammar:
    """Constructing it compiles `lark`, so do that on the caller's thread."""

    def __init__(
        self, lark: str, processor: Processor[Any], hidden: frozenset[int], subject: str = SCHEMA_SUBJECT
    ) -> None:
        """`hidden` tokens would be missing from the text, so they are never chosen. Errors name `subject`."""
        self._hidden, self._subject = np.fromiter(hidden, int), subject
        self._ends = sorted(processor.stop_ids)  # llguidance 1.3 knows only one
        self._matcher = LLMatcher(
            byte_vocabulary(processor.tokenizer, self._ends[0]),
            LLMatcher.grammar_from_lark(_OPTIONS + lark),
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),
        )
        self._mask: bytes | None = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InputError(f"{subject} that cannot be enforced: {self._reason()}")

    def copy(self) -> "Grammar":
        """For another reply, without compiling again."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def allowed(self, count: int) -> Array:
        """For each of `count` tokens, whether it may come next."""
        self._mask = bits = self._mask or self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InputError(f"{self._subject} that cannot be followed: {self._reason()}")
        mask: Array = np.unpackbits(np.frombuffer(bits, np.uint8), count=count, bitorder="little").view(bool)
        may_end = mask[self._ends[0]]
        mask[self._hidden[self._hidden < count]] = False
        mask[[token for token in self._ends if token < count]] = may_end
        if not mask.any():
            raise InputError(f"{self._subject} that this model's tokens cannot spell")
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = None

    def check_complete(self) -> None:
        """For a reply that has ended by itself."""
        if self._matcher.is_error() or not self._matcher.is_accepting():
            raise InputError(f"{self._subject} that the reply could not follow to its end")

    def _reason(self) -> str:
        return " ".join(_INTERNALS.sub("", self._matcher.get_error()).split())[:300]
