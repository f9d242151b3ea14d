"""Finds the one structured output constraint that a request may have, under whichever field it comes."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.schemas import MAX_PATTERN_LENGTH, MAX_SCHEMA_LENGTH, json_schema
from fastdeploy_vl.core.validation import boolean, brief, listed

CONSTRAINT_FIELDS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)
_CHARACTERS_AROUND_CHOICE = 5  # The grammar adds two quotes and " | " to each choice.


class Constraint(NamedTuple):
    """A limit on the form of a reply."""

    kind: Literal["schema", "pattern", "texts", "grammar"]
    value: Any
    field: str  # This is the request's field that gave it.

    @property
    def subject(self) -> str:
        """Returns the words that begin an error message, such as "guided_regex has a pattern"."""
        article = "" if self.kind == "texts" else "a "
        return f"{self.field} has {article}{self.kind}"


def constraint_of(fields: Mapping[str, Any]) -> Constraint | None:
    """Returns the constraint among a request's fields, if it has one. Rejects a request with several."""
    given = {name: fields[name] for name in CONSTRAINT_FIELDS if fields.get(name) is not None}
    structured_outputs = given.pop("structured_outputs", {})
    given.update(_flatten_structured_outputs(structured_outputs))

    found = []
    for name, value in given.items():
        kind = name.removeprefix("guided_").removeprefix("structured_outputs.")
        constraint = _PARSERS[kind](name, value)
        if constraint is not None:
            found.append(constraint)
    if len(found) > 1:
        raise InputError(f"a request takes only one of {found[0].field} and {found[1].field}")
    return found[0] if found else None


def _flatten_structured_outputs(outputs: object) -> dict[str, Any]:
    """Returns the options that are turned on, under names such as "structured_outputs.regex".

    vLLM's clients also send its other options, turned off.
    """
    if not isinstance(outputs, Mapping):
        raise InputError(f"structured_outputs must be a dict such as {{'regex': ...}}, not {brief(outputs)}")
    flattened = {}
    for key, value in outputs.items():
        if value is None or value is False:
            continue
        if key not in _PARSERS or key == "response_format":
            raise InputError(
                f"structured_outputs takes json, json_object, regex, choice or grammar, not {brief(key)}"
            )
        flattened[f"structured_outputs.{key}"] = value
    return flattened


def _response_format(name: str, response_format: object) -> Constraint | None:
    schema = json_schema(response_format)
    return None if schema is None else Constraint("schema", schema, name)


def _json(name: str, schema: object) -> Constraint | None:
    try:
        if isinstance(schema, str):
            schema = json.loads(schema)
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
    text = _checked_text(name, pattern, MAX_PATTERN_LENGTH)
    without_escaped_backslashes = text.replace("\\\\", "")
    if without_escaped_backslashes.endswith("\\"):  # The conversion to Lark would drop it.
        raise InputError(f"{name} ends in the middle of an escape")
    return Constraint("pattern", text, name)


def _choice(name: str, choices: object) -> Constraint:
    texts = [_checked_text(f"each of {name}", choice, MAX_SCHEMA_LENGTH) for choice in listed(name, choices)]
    grammar_length = sum(len(text) + _CHARACTERS_AROUND_CHOICE for text in texts)
    if not texts or grammar_length > MAX_SCHEMA_LENGTH:
        raise InputError(f"{name} takes at least one text, and {MAX_SCHEMA_LENGTH:,} characters in all")
    return Constraint("texts", texts, name)


def _grammar(name: str, grammar: object) -> Constraint:
    return Constraint("grammar", _checked_text(name, grammar, MAX_SCHEMA_LENGTH), name)


def _checked_text(name: str, value: object, max_length: int) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= max_length:
        raise InputError(f"{name} must be a text of 1 to {max_length:,} characters, not {brief(value)}")
    if value.encode(errors="replace").decode() != value:
        raise InputError(f"{name} is not valid Unicode: it has a lone surrogate")
    return value


# Each takes a field's name and value, and checks the value.
_PARSERS: dict[str, Callable[[str, object], Constraint | None]] = {
    "response_format": _response_format,
    "json": _json,
    "json_object": _json_object,
    "regex": _regex,
    "choice": _choice,
    "grammar": _grammar,
}
