"""A value as it stands in the text."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from fastdeploy_vl.documents.fields.text import Span


@dataclass(frozen=True)
class Mention:
    """A value, and the characters that give it."""

    value: str | Decimal | date
    span: Span
    doubt: str = ""  # This says why the characters might mean another value.
    has_check_digit: bool = False  # It has one, and that is right.
