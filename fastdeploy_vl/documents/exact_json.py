"""JSON in which no number is rounded. A number that a float cannot hold is a Decimal."""

from decimal import Decimal
from typing import Any

import simplejson


def plain_number(number: Decimal) -> float | int | Decimal:
    """Gives a float if that has all the number's digits."""
    if Decimal(repr(float(number))) == number:
        return float(number)
    return int(number) if number == number.to_integral_value() else number


def dumps(value: object, *, ensure_ascii: bool = True) -> str:
    return simplejson.dumps(value, ensure_ascii=ensure_ascii, allow_nan=True, namedtuple_as_object=False)


def loads(text: bytes) -> Any:
    return simplejson.loads(text, parse_float=lambda digits: plain_number(Decimal(digits)), allow_nan=True)
