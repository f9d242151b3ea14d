"""Decides once how a document writes its numbers and dates."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from babel import Locale

_MONTHS = 12

# Only a decimal separator has one or two digits after it, or follows the other separator.
_DECIMAL = re.compile(r"(?<![\d.,/-])(?:\d+|\d{1,3}(?:[.,]\d{3})+)([.,])\d\d(?![\d/-]|[.,] ?\d)")
_DAY_AND_MONTH = re.compile(r"(?<![\d./-])(\d\d?)([/.-])(\d\d?)\2(?:19|20)?\d\d(?![\d/-])")
_US_ADDRESS = re.compile(
    r"[a-z],? (?:A[KLRZ]|C[AOT]|D[CE]|FL|GA|HI|I[ADLN]|K[SY]|LA|M[ADEINOST]"
    r"|N[CDEHJMVY]|O[HKR]|PA|RI|S[CD]|T[NX]|UT|V[AT]|W[AIVY]),? \d{5}\b"
)
_EUROPEAN_MONEY = re.compile(r"[£€]|\b(?:GBP|EUR)\b")


@dataclass(frozen=True)
class Conventions:
    """The document's language and formats. None means that it does not tell, or is inconsistent."""

    language: str
    decimal_separator: str | None
    is_day_first: bool | None
    is_american: bool

    @property
    def locale(self) -> Locale:
        return Locale(self.language)


def conventions_of(lines: Iterable[str], language: str) -> Conventions:
    text = "\n".join(lines)
    is_american = language == "en" and bool(_US_ADDRESS.search(text))
    separators = Counter(match[1] for match in _DECIMAL.finditer(text))
    return Conventions(
        language, _majority(separators), _is_day_first(text, language, is_american), is_american
    )


def _majority(separators: Counter[str]) -> str | None:
    """A few numbers of the other form may be versions or sections."""
    for separator, count in separators.most_common(1):
        if count > 2 * (separators.total() - count):
            return separator
    return None


def _is_day_first(text: str, language: str, is_american: bool) -> bool | None:
    """Goes by the dates that can be read in only one way, and else by the language and the country."""
    shown = set()
    for match in _DAY_AND_MONTH.finditer(text):
        first_is_month = int(match[1]) <= _MONTHS
        second_is_month = int(match[3]) <= _MONTHS
        if first_is_month != second_is_month:
            shown.add(second_is_month)
    if shown:
        return shown.pop() if len(shown) == 1 else None

    if language != "en":
        pattern = Locale(language).date_formats["short"].pattern
        return True if pattern.startswith("d") else None
    is_european = bool(_EUROPEAN_MONEY.search(text))
    return is_european if is_european != is_american else None
