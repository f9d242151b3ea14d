"""Defines the sampling parameters. The server's fields and the command line's flags are made from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any

from fastdeploy_vl.core.constraints import CONSTRAINT_FIELDS, Constraint, constraint_of
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import boolean, brief, listed, number, whole_number

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_BAD_WORDS = 1024
MAX_LOGIT_BIASES = 1 << 16
MAX_NGRAM_SIZE = 1024  # Resuming a preempted reply takes a pass over the window for each token of an n-gram.
# These make up the rule against repeats. vLLM's clients send them within `vllm_xargs`.
NO_REPEAT_FIELDS = ("ngram_size", "window_size", "whitelist_token_ids")
_MAX_TEMPERATURE = 1e30  # A temperature must be finite in float32.
_MIN_SAMPLING_TEMPERATURE = 1e-5  # A lower one means greedy decoding.
_MAX_TOKEN_ID_DIGITS = 9  # A longer key of `logit_bias` is not read as a number.


def _option(default: object, kind: object, text: str, **bounds: float) -> Any:
    """Declares a parameter with its help text.

    `kind` is the type that HTTP and the command line take, and `bounds` are `ge` and `le`.
    """
    metadata = {"kind": kind, "text": text, "bounds": bounds}
    if kind == dict[str, Any]:  # A dict cannot be hashed.
        return field(default=default, metadata=metadata, hash=False)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Says how a reply is generated.

    Decoding is greedy unless one of the first five fields is given. Penalties apply first, and then those
    fields in order.
    """

    temperature: float | None = _option(
        None, float, "Default: 0, or 1 given top-k, top-p, min-p or seed.", ge=0
    )
    top_k: int | None = _option(None, int, "Keep this many tokens; 0 and -1 keep all.", ge=-1)
    top_p: float | None = _option(None, float, "Keep the likeliest tokens that add up to this.", ge=0, le=1)
    min_p: float | None = _option(None, float, "Drop tokens below this share of the likeliest.", ge=0, le=1)
    seed: int | None = _option(None, int, "Makes sampling repeatable.", ge=-(2**63))
    max_tokens: int | None = _option(None, int, "By default, until the context is full.", ge=1)
    min_tokens: int = _option(0, int, "Nothing ends the reply before it has this many.", ge=0)
    stop: str | Sequence[str] | None = _option(None, list[str], "End before any of these texts.")
    stop_token_ids: Sequence[int] | None = _option(None, list[int], "End at any of these tokens.")
    include_stop_str_in_output: bool = _option(False, bool, "Keep the stop string or token in the text.")
    ignore_eos: bool = _option(False, bool, "Go on past the model's own end.")
    logprobs: int | None = _option(None, int, "How many of each step's best tokens to report.", ge=0)
    prompt_logprobs: int | None = _option(None, int, "The same for each token of the prompt.", ge=0)
    repetition_penalty: float = _option(1.0, float, "Above 1, discourages repeats.", ge=0.01, le=100)
    frequency_penalty: float = _option(0.0, float, "Subtracted for each use in the reply.", ge=-2, le=2)
    presence_penalty: float = _option(0.0, float, "Subtracted for any use in the reply.", ge=-2, le=2)
    logit_bias: Mapping[Any, float] | None = _option(None, dict[str, Any], "Added to tokens' logits, by id.")
    bad_words: Sequence[str] | None = _option(None, list[str], "Words that the reply must not have.")
    ngram_size: int | None = _option(
        None, int, "Ban repeats of this many tokens in a row.", ge=1, le=MAX_NGRAM_SIZE
    )
    window_size: int = _option(100, int, "Look for those repeats in this many of the latest tokens.", ge=1)
    whitelist_token_ids: Sequence[int] | None = _option(None, list[int], "Tokens that may complete a repeat.")
    skip_special_tokens: bool | None = _option(None, bool, "By default only grounding markers are shown.")
    response_format: Mapping[str, Any] | None = _option(None, dict[str, Any], "As OpenAI's API takes it.")
    structured_outputs: Mapping[str, Any] | None = _option(None, dict[str, Any], "As vLLM takes it.")
    guided_json: Mapping[str, Any] | str | None = _option(None, dict[str, Any], "The reply's JSON schema.")
    guided_regex: str | None = _option(None, str, "A pattern that the whole reply matches.")
    guided_choice: Sequence[str] | None = _option(None, list[str], "The reply is one of these texts.")
    guided_grammar: str | None = _option(None, str, "The reply's grammar, in GBNF or Lark.")
    prediction: str | None = _option(None, str, "Text that a greedy reply may repeat, which makes it faster.")

    def __post_init__(self) -> None:
        for option in fields(self):
            self._check_scalar(option)
        self._set("stop", _stop_strings(self.stop))
        self._set("stop_token_ids", _token_ids("stop_token_ids", self.stop_token_ids))
        self._set("whitelist_token_ids", _token_ids("whitelist_token_ids", self.whitelist_token_ids))
        self._set("logit_bias", _biases(self.logit_bias))
        self._set("bad_words", _bad_words(self.bad_words))

        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens is more than the {self.max_tokens} tokens that the reply may have")
        constraint = self.constraint()
        if constraint is not None and (self.ignore_eos or self.min_tokens > 1):
            raise InputError(
                f"{constraint.subject}, which decides where the reply ends: "
                "leave out ignore_eos and min_tokens"
            )

    def _check_scalar(self, option: Field[Any]) -> None:
        """Checks a number, a boolean or a text. A number is stored as a plain float or int."""
        name = option.name
        kind = option.metadata["kind"]
        bounds = option.metadata["bounds"]
        value = getattr(self, name)
        may_be_none = option.default is None or kind is bool
        if value is None and may_be_none:
            return
        if kind is float:
            self._set(name, number(name, value, bounds["ge"], bounds.get("le", math.inf)))
        elif kind is int:
            self._set(name, whole_number(name, value, bounds["ge"], bounds.get("le")))
        elif kind is bool:
            boolean(name, value)
        elif kind is str and not isinstance(value, str):
            raise InputError(f"{name} must be text, not {brief(value)}")

    def _set(self, name: str, value: object) -> None:
        """Stores a checked value, although the class is frozen."""
        object.__setattr__(self, name, value)

    def constraint(self) -> Constraint | None:
        """Returns the structured output constraint, if there is one."""
        return constraint_of({name: getattr(self, name) for name in CONSTRAINT_FIELDS})

    def checked_biases(self, vocab_size: int) -> list[tuple[int, float]]:
        """Returns the pairs of `logit_bias`. Rejects a token that lies outside the vocabulary."""
        if not self.logit_bias:
            return []
        return [
            (whole_number("each of logit_bias's keys", token, 0, vocab_size - 1), bias)
            for token, bias in self.logit_bias.items()
        ]

    def effective_temperature(self, choices: int = 1) -> float:
        """Returns the temperature, or 0 for greedy decoding. Several choices also ask for sampling."""
        if self.temperature is not None:
            temperature = min(self.temperature, _MAX_TEMPERATURE)
        elif choices > 1 or (self.top_k, self.top_p, self.min_p, self.seed) != (None, None, None, None):
            temperature = 1.0
        else:
            temperature = 0.0
        is_greedy = temperature < _MIN_SAMPLING_TEMPERATURE or self.top_p == 0 or self.top_k == 1
        return 0.0 if is_greedy else temperature


def _stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
        raise InputError(f"stop must be a non-empty string or a list of them, not {brief(stop)}")
    if len(strings) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_LENGTH for text in strings):
        raise InputError(f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters")
    return tuple(strings)


def _token_ids(name: str, ids: object) -> tuple[int, ...]:
    if ids is None:
        return ()
    if not isinstance(ids, list | tuple | set | frozenset):
        raise InputError(f"{name} must be a list of ids, not {brief(ids)}")
    return tuple(whole_number(f"each of {name}", token, 0) for token in ids)


def _biases(biases: object) -> dict[int, float] | None:
    """Returns a checked copy of `logit_bias` with integer keys. JSON has the ids as strings."""
    if biases is None:
        return None
    if not isinstance(biases, Mapping) or len(biases) > MAX_LOGIT_BIASES:
        raise InputError(
            f"logit_bias must map up to {MAX_LOGIT_BIASES:,} token ids to numbers, not be {brief(biases)}"
        )
    checked = {}
    for key, bias in biases.items():
        if isinstance(key, str) and key.isdecimal() and len(key) <= _MAX_TOKEN_ID_DIGITS:
            key = int(key)
        token = whole_number("each of logit_bias's keys", key, 0)
        checked[token] = number("each value of logit_bias", bias, -100, 100)
    return checked


def _bad_words(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    words = listed("bad_words", given)
    if len(words) > MAX_BAD_WORDS or not all(map(_is_word, words)):
        raise InputError(
            f"bad_words takes at most {MAX_BAD_WORDS} words of 1 to {MAX_STOP_LENGTH} characters"
        )
    return tuple(words)


def _is_word(word: object) -> bool:
    return isinstance(word, str) and word.strip() != "" and len(word) <= MAX_STOP_LENGTH
