"""Checks of options and settings, with errors of one line."""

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

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80

# A typo gives this, and so does pathlib. As a path it would be a local folder such as `s3:`.
_URL_WITH_ONE_SLASH = re.compile(r"(s3a?|gs|gcs|az|abfss?|file):/(?!/)")


def brief(value: object) -> str:
    """A value as an error message quotes it: escaped, and short whatever its size."""
    return _BRIEF.repr(value)


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """`value` as an int, or an InputError. NumPy's integers count; booleans do not."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        whole = int(value)
        if whole >= least and (most is None or whole <= most):
            return whole
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise InputError(f"{name} must be a whole number {bounds}, not {brief(value)}")


def number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if least <= (real := float(value)) <= most and math.isfinite(real):
                return real
    bounds = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
    raise InputError(f"{name} must be a finite number {bounds}, not {brief(value)}")


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {brief(value)}")
    return value


def user_path(name: str, value: object) -> Path:
    """With `~` expanded. It need not exist."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fspath(value):
        raise InputError(f"{name} must be a path, not {brief(value)}")
    if _URL_WITH_ONE_SLASH.match(os.fspath(value)):
        raise InputError(f"{name} looks like a URL that lacks a slash: give it as text, with :// in it")
    return Path(os.path.expanduser(value))  # Path.expanduser raises for unknown users


def is_url(value: object) -> bool:
    """Tells whether a place is given with a protocol, as `s3://bucket/key` is."""
    return isinstance(value, str) and re.match(r"[A-Za-z][\w+.:-]*://", value) is not None


def listed(name: str, value: object) -> Sequence[Any]:
    """A string or a single item must not pass for a list."""
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list, not {brief(value)}")
    return value


def depth_exceeds(value: object, levels: int) -> bool:
    """Whether lists and dicts are nested more than `levels` deep. It takes no recursion."""
    containers: list[Any] = [[value]]
    for _ in range(levels + 1):
        members = (item for c in containers for item in (c.values() if isinstance(c, Mapping) else c))
        if not (containers := [item for item in members if isinstance(item, dict | list | tuple)]):
            return False
    return True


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
        raise error(": ".join(filter(None, (source, field, problem)))) from None
