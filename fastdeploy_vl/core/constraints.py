"""The one limit on a reply's form that a request may have, under whichever field it comes."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.schemas import MAX_PATTERN_LENGTH, MAX_SCHEMA_LENGTH, json_schema
from fastdeploy_vl.core.validation import boolean, brief, listed

CONSTRAINT_FIELDS = (
    *("response_format", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


class Constraint(NamedTuple):
    kind: Literal["schema", "pattern", "texts", "grammar"]
    value: Any
    field: str

    @property
    def subject(self) -> str:
        """How an error begins."""
        return f"{self.field} has {'' if self.kind == 'texts' else 'a '}{self.kind}"


def constraint_of(fields: Mapping[str, Any]) -> Constraint | None:
    given = {name: value for name in CONSTRAINT_FIELDS if (value := fields.get(name)) is not None}
    given |= _structured(given.pop("structured_outputs", {}))
    found = [
        constraint
        for name, value in given.items()
        if (constraint := _KINDS[name.removeprefix("guided_").rpartition(".")[2]](name, value))
    ]
    if len(found) > 1:
        raise InputError(f"a request takes only one of {found[0].field} and {found[1].field}")
    return found[0] if found else None


def _structured(outputs: object) -> dict[str, Any]:
    """vLLM's clients also send its other options, turned off."""
    if not isinstance(outputs, Mapping):
        raise InputError(f"structured_outputs must be a dict such as {{'regex': ...}}, not {brief(outputs)}")
    asked = {key: value for key, value in outputs.items() if value is not None and value is not False}
    if unknown := [key for key in asked if key not in _KINDS or key == "response_format"]:
        raise InputError(
            f"structured_outputs takes json, json_object, regex, choice or grammar, not {brief(unknown[0])}"
        )
    return {f"structured_outputs.{key}": value for key, value in asked.items()}


def _response_format(name: str, response_format: object) -> Constraint | None:
    schema = json_schema(response_format)
    return None if schema is None else Constraint("schema", schema, name)


def _json(name: str, schema: object) -> Constraint | None:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    try:
        return _response_format(name, {"type": "json_schema", "json_schema": {"schema": schema}})
    except InputError as error:
        raise InputError(f"{name} is checked as a response_format, and {error}") from None


def _json_object(name: str, wanted: object) -> Constraint:
    boolean(name, wanted)
    return Constraint("schema", {"type": "object"}, name)


def _regex(name: str, pattern: object) -> Constraint:
    text = _text(name, pattern, MAX_PATTERN_LENGTH)
    if text.replace("\\\\", "").endswith("\\"):  # which the conversion to Lark would drop
        raise InputError(f"{name} ends in the middle of an escape")
    return Constraint("pattern", text, name)


def _choice(name: str, choices: object) -> Constraint:
    texts = [_text(f"each of {name}", choice, MAX_SCHEMA_LENGTH) for choice in listed(name, choices)]
    if not 0 < sum(len(text) + 5 for text in texts) <= MAX_SCHEMA_LENGTH:
        raise InputError(f"{name} takes at least one text, and {MAX_SCHEMA_LENGTH:,} characters in all")
    return Constraint("texts", texts, name)


def _grammar(name: str, grammar: object) -> Constraint:
    return Constraint("grammar", _text(name, grammar, MAX_SCHEMA_LENGTH), name)


def _text(name: str, value: object, most: int) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= most:
        raise InputError(f"{name} must be a text of 1 to {most:,} characters, not {brief(value)}")
    if value.encode(errors="replace").decode() != value:
        raise InputError(f"{name} is not valid Unicode: it has a lone surrogate")
    return value


_KINDS: dict[str, Callable[[str, object], Constraint | None]] = {
    "response_format": _response_format,
    "json": _json,
    "json_object": _json_object,
    "regex": _regex,
    "choice": _choice,
    "grammar": _grammar,
}
