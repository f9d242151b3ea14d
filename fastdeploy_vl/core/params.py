"""How a reply is generated."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import boolean, brief, number, whole_number

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
# The schema compiler recurses along references, properties and patterns. A stack overflow ends the process.
MAX_SCHEMA_LENGTH = 1 << 17
MAX_SCHEMA_VALUES = 4000
MAX_SCHEMA_NODES = 1000
MAX_PATTERNS = 10  # compiling an intersection of 20 takes seconds at least
MAX_PATTERN_LENGTH = 2000

_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
_LEAST = {"seed": -(2**63), "max_tokens": 1, "logprobs": 0}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Penalties apply first, then the temperature, `top_k`, `top_p` and `min_p`."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 keep all
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = None  # None: until the context is full
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    repetition_penalty: float = 1.0  # counts the prompt and the reply
    frequency_penalty: float = 0.0  # these two count the reply alone
    presence_penalty: float = 0.0
    skip_special_tokens: bool | None = None  # None: skip them, but for markers such as grounding's
    response_format: Mapping[str, Any] | None = field(default=None, hash=False)  # as OpenAI's API takes it

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            object.__setattr__(self, name, number(name, getattr(self, name), least, most))
        for name, lowest in _LEAST.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), lowest))
        object.__setattr__(self, "top_k", whole_number("top_k", self.top_k, -1))
        for name in ("ignore_eos", "skip_special_tokens"):
            if getattr(self, name) is not None:
                boolean(name, getattr(self, name))
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        if not isinstance(self.stop_token_ids, list | tuple | set | frozenset | None):
            raise InputError(f"stop_token_ids must be a list of ids, not {brief(self.stop_token_ids)}")
        ids = tuple(whole_number("each of stop_token_ids", token, 0) for token in self.stop_token_ids or ())
        object.__setattr__(self, "stop_token_ids", ids)
        if json_schema(self.response_format) is not None and self.ignore_eos:
            raise InputError("ignore_eos cannot go with a JSON response_format: nothing may follow the JSON")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_p == 0 or self.top_k == 1


def json_schema(response_format: object) -> dict[str, Any] | None:
    """A copy of the schema that a `response_format` asks for; None for free text."""
    if response_format is None:
        return None
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if not isinstance(response_format, Mapping) or kind not in ("text", "json_object", "json_schema"):
        raise InputError(
            f"response_format needs the type text, json_object or json_schema; got {brief(response_format)}"
        )
    for key, value in response_format.items():
        if value is not None and key not in ("type", kind):
            raise InputError(f"response_format of the type {kind} has no {brief(key)}")
    if kind != "json_schema":
        return None if kind == "text" else {"type": "object"}
    wrapper = response_format.get("json_schema")
    if not isinstance(wrapper, Mapping) or not isinstance(wrapper.get("schema"), Mapping):
        raise InputError('response_format needs "json_schema": {"schema": {...}}')
    try:
        text = json.dumps(dict(wrapper["schema"]), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"response_format has a schema that is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_LENGTH:
        raise InputError(
            f"response_format has too long a schema: the limit is {MAX_SCHEMA_LENGTH:,} characters"
        )
    schema: dict[str, Any] = json.loads(text)
    schema.pop("x-guidance", None)  # options for the compiler, which could loosen the schema
    _check_schema_size(schema)
    return schema


def _check_schema_size(schema: dict[str, Any]) -> None:
    values: list[tuple[str, Any]] = [("", schema)]
    patterns: list[str] = []
    for key, value in values:  # it grows
        if isinstance(value, dict):
            values += value.items()
            patterns += value if key == "patternProperties" else ()
        elif isinstance(value, list):  # an enum's plain choices are cheap
            values += [("", item) for item in value if key != "enum" or isinstance(item, dict | list)]
        elif isinstance(value, str) and key == "pattern":
            patterns.append(value)
    for size, most, unit in (
        (len(values), MAX_SCHEMA_VALUES, "JSON values"),
        (sum(isinstance(value, dict | list) for _, value in values), MAX_SCHEMA_NODES, "objects and arrays"),
        (len(patterns), MAX_PATTERNS, "patterns"),
        (max(map(len, patterns), default=0), MAX_PATTERN_LENGTH, "characters in a pattern"),
    ):
        if size > most:
            raise InputError(f"response_format has too large a schema: the limit is {most:,} {unit}")


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
        raise InputError(f"stop must be a non-empty string or a list of them, not {brief(stop)}")
    if len(strings) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_LENGTH for text in strings):
        raise InputError(f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters")
    return tuple(strings)
