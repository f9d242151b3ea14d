"""The JSON schema of a `response_format`, within limits that its compiler survives."""

import json
from collections.abc import Mapping
from typing import Any

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief

# The schema compiler recurses along references, properties and patterns. A stack overflow ends the process.
MAX_SCHEMA_LENGTH = 1 << 17
MAX_SCHEMA_VALUES = 4000
MAX_SCHEMA_NODES = 1000
MAX_PATTERNS = 10  # compiling an intersection of 20 takes seconds at least
MAX_PATTERN_LENGTH = 2000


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
