"""Reads the JSON schema of a `response_format`, and keeps it within limits that its compiler survives."""

import json
from collections.abc import Mapping
from typing import Any

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief

# The schema compiler recurses along references, properties and patterns. A stack overflow ends the process.
MAX_SCHEMA_LENGTH = 1 << 17  # characters
MAX_SCHEMA_VALUES = 4000
MAX_SCHEMA_NODES = 1000  # objects and arrays
MAX_PATTERNS = 10  # Compiling an intersection of 20 takes seconds at least.
MAX_PATTERN_LENGTH = 2000  # characters


def json_schema(response_format: object) -> dict[str, Any] | None:
    """Returns a copy of the schema that a `response_format` asks for, or None for free text."""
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
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    wrapper = response_format.get("json_schema")
    if not isinstance(wrapper, Mapping) or not isinstance(wrapper.get("schema"), Mapping):
        raise InputError('response_format needs "json_schema": {"schema": {...}}')
    return _checked_copy(wrapper["schema"])


def _checked_copy(given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        text = json.dumps(dict(given), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"response_format has a schema that is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_LENGTH:
        raise InputError(
            f"response_format has too long a schema: the limit is {MAX_SCHEMA_LENGTH:,} characters"
        )
    schema: dict[str, Any] = json.loads(text)
    schema.pop("x-guidance", None)  # These options for the compiler could loosen the schema.
    _check_schema_size(schema)
    return schema


def _check_schema_size(schema: dict[str, Any]) -> None:
    keyed_values: list[tuple[str, Any]] = [("", schema)]
    patterns: list[str] = []
    for key, value in keyed_values:  # The list grows during the loop, so no recursion is needed.
        if isinstance(value, dict):
            keyed_values.extend(value.items())
            if key == "patternProperties":
                patterns.extend(value.keys())
        elif isinstance(value, list):
            items = value
            if key == "enum":  # Its plain choices are cheap, and do not count.
                items = [item for item in value if isinstance(item, dict | list)]
            keyed_values.extend(("", item) for item in items)
        elif isinstance(value, str) and key == "pattern":
            patterns.append(value)

    num_nodes = sum(isinstance(value, dict | list) for _, value in keyed_values)
    longest_pattern = max(map(len, patterns), default=0)
    _check_limit(len(keyed_values), MAX_SCHEMA_VALUES, "JSON values")
    _check_limit(num_nodes, MAX_SCHEMA_NODES, "objects and arrays")
    _check_limit(len(patterns), MAX_PATTERNS, "patterns")
    _check_limit(longest_pattern, MAX_PATTERN_LENGTH, "characters in a pattern")


def _check_limit(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"response_format has too large a schema: the limit is {limit:,} {unit}")
