"""Tells whether a value is printed in a text, in any usual format of a date or a number."""

import re
import unicodedata
from datetime import date
from decimal import Decimal

from babel.dates import format_date
from babel.numbers import get_currency_symbol

from tools.accuracy.matching import normalise
from tools.accuracy.zugferd.embedded import Value

_LOCALES = ("de", "fr", "en")
_DATE_FORMATS = (
    *("dd.MM.y", "d.M.y", "dd.MM.yy", "dd/MM/y", "d/M/y", "dd/MM/yy", "MM/dd/y", "M/d/y"),
    *("dd-MM-y", "y-MM-dd", "yMMdd", "d. MMMM y", "d MMMM y", "d MMM y", "MMMM d, y", "MMM d, y"),
)


class PrintedText:
    """The text of an invoice's pages."""

    def __init__(self, text: str) -> None:
        self._text = unicodedata.normalize("NFKC", text).casefold()

    def has(self, value: Value) -> bool:
        if isinstance(value, Decimal):
            return self._has_number(value)
        if isinstance(value, date):
            return self._has_date(value)
        return self._has_words(value)

    def has_currency(self, code: str) -> bool:
        symbol = get_currency_symbol(code, "en")
        return self._has_words(code) or symbol.casefold() in self._text

    def _has_words(self, words: str) -> bool:
        """Looks for a text with any spacing, but not as the middle of a longer word or number."""
        pattern = r"\s*".join(map(re.escape, normalise(words)))
        # A digit at either end must not touch another digit. Any other character must not touch a letter.
        start = r"(?<!\d)" if words[0].isdigit() else r"(?<![^\W\d])"
        end = r"(?!\d)" if words[-1].isdigit() else r"(?![^\W\d])"
        return re.search(start + pattern + end, self._text) is not None

    def _has_date(self, day: date) -> bool:
        spellings = {format_date(day, pattern, locale) for pattern in _DATE_FORMATS for locale in _LOCALES}
        return any(self._has_words(spelling) for spelling in spellings)

    def _has_number(self, number: Decimal) -> bool:
        """Looks for a number with its sign, any separators, and any count of trailing zeros."""
        whole, _, decimals = f"{abs(number):,f}".partition(".")
        decimals = decimals.rstrip("0")
        digits = whole.replace(",", "[.,' ]?")
        digits += f"[.,]{decimals}0*" if decimals else "(?:[.,]0+)?"
        # Digits on either side would make it part of another number, or of a date.
        alone = rf"(?<!\d)(?<!\d[.,]){digits}(?![.,]?\d)"
        minus = "[-\u2212\u2013]"  # a hyphen, a minus sign or an en dash
        if number < 0:
            return re.search(f"{minus} ?{alone}|{alone}{minus}", self._text) is not None
        return re.search(f"(?<!{minus}){alone}", self._text) is not None
