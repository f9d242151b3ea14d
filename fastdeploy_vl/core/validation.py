"""Checks options and settings, and raises errors of one line."""

import contextlib
import math
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fastdeploy_vl.core.errors import FastDeployVLError, InputError

Model = TypeVar("Model", bound=BaseModel)

_MAX_QUOTED_CHARACTERS = 80
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _MAX_QUOTED_CHARACTERS
_BRIEF.maxother = _MAX_QUOTED_CHARACTERS

# A typo gives this, and so does pathlib. As a path it would be a local folder such as `s3:`.
_URL_WITH_ONE_SLASH = re.compile(r"(s3a?|gs|gcs|az|abfss?|file):/(?!/)")


def brief(value: object) -> str:
    """Quotes a value for an error message. The result is escaped, and short whatever the value's size."""
    return _BRIEF.repr(value)


def whole_number(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as an int within the bounds. NumPy's integers count, and booleans do not."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        whole = int(value)
        if whole >= minimum and (maximum is None or whole <= maximum):
            return whole
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise InputError(f"{name} must be a whole number {bounds}, not {brief(value)}")


def number(name: str, value: object, minimum: float, maximum: float) -> float:
    """Returns `value` as a finite float within the bounds. Booleans do not count."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            real = float(value)
            if minimum <= real <= maximum and math.isfinite(real):
                return real
    bounds = f"from {minimum} to {maximum}" if maximum < math.inf else f"of at least {minimum}"
    raise InputError(f"{name} must be a finite number {bounds}, not {brief(value)}")


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {brief(value)}")
    return value


def user_path(name: str, value: object) -> Path:
    """Returns `value` as a path, with `~` expanded. The path need not exist."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fspath(value):
        raise InputError(f"{name} must be a path, not {brief(value)}")
    if _URL_WITH_ONE_SLASH.match(os.fspath(value)):
        raise InputError(f"{name} looks like a URL that lacks a slash: give it as text, with :// in it")
    return Path(os.path.expanduser(value))  # `Path.expanduser` raises for unknown users.


def is_url(value: object) -> bool:
    """Tells whether a place is given with a protocol, as `s3://bucket/key` is."""
    return isinstance(value, str) and re.match(r"[A-Za-z][\w+.:-]*://", value) is not None


def listed(name: str, value: object) -> Sequence[Any]:
    """Returns `value` if it is a list or a tuple. A string or a single item must not pass for a list."""
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list, not {brief(value)}")
    return value


def depth_exceeds(value: object, levels: int) -> bool:
    """Tells whether lists and dicts are nested more than `levels` deep. It needs no recursion."""
    containers: list[Any] = [[value]]
    for _ in range(levels + 1):
        containers = _containers_within(containers)
        if not containers:
            return False
    return True


def _containers_within(containers: list[Any]) -> list[Any]:
    """Returns the lists and dicts that lie one level further down."""
    inner = []
    for container in containers:
        members = container.values() if isinstance(container, Mapping) else container
        for member in members:
            if isinstance(member, dict | list | tuple):
                inner.append(member)
    return inner


def parse(
    schema: type[Model], values: Mapping[str, object], source: str, error: type[FastDeployVLError]
) -> Model:
    """Validates `values`; a failure becomes an `error` that names `source` and the first bad field."""
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        first = failure.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            problem = f"unknown option; the options are {', '.join(schema.model_fields)}"
        elif first["loc"] and not isinstance(first["input"], Mapping):
            problem += f" (got {brief(first['input'])})"
        field = ".".join(map(str, first["loc"]))
        message = ": ".join(part for part in (source, field, problem) if part)
        raise error(message) from None
