"""Keeps a reply within a JSON schema while it is decoded."""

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

# Bounded, or a model that wants to say something else emits white space until its context is full.
_SPACE = r"[ ]|\n[ \t]{0,20}"
# With forcing, fixed text must be spelt as the tokenizer would, which fails if it holds an added token.
_GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json '
# What an error says about that grammar, which the user never wrote.
_INTERNALS = re.compile(
    r"<non-verbose/>|^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +1 \| %llg.*", re.DOTALL
)


class Grammar:
    """Constructing it compiles the schema, so do that on the caller's thread."""

    def __init__(self, schema: Mapping[str, Any], processor: Processor[Any], hidden: frozenset[int]) -> None:
        """`hidden` tokens would be missing from the text, so they are never chosen."""
        self._hidden = np.fromiter(hidden - processor.stop_ids, int)
        vocabulary = byte_vocabulary(processor.tokenizer, processor.stop_ids)
        options = {"whitespace_pattern": _SPACE, "lenient": False}
        source = LLMatcher.grammar_from_lark(_GRAMMAR + json.dumps({**schema, "x-guidance": options}))
        try:
            LLMatcher.grammar_from_json_schema(dict(schema))  # refuses integers that parsing would round
        except ValueError as error:
            raise InputError(f"response_format has a bad schema: {error}") from None
        self._matcher = LLMatcher(
            vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        self._mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InputError(f"response_format has a schema that cannot be enforced: {self._reason()}")

    def allowed(self, count: int) -> Array:
        """For each of `count` tokens, whether it may come next."""
        if self._matcher.is_error():
            raise InputError(f"response_format has a schema that cannot be followed: {self._reason()}")
        mask: Array = np.unpackbits(np.frombuffer(self._mask, np.uint8), count=count, bitorder="little").view(
            bool
        )
        mask[self._hidden[self._hidden < count]] = False
        if not mask.any():
            raise InputError("response_format has a schema that this model's tokens cannot spell")
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = self._matcher.compute_bitmask()

    def _reason(self) -> str:
        return " ".join(_INTERNALS.sub("", self._matcher.get_error()).split())[:300]
