"""Finds amounts and percentages in a text, as exact decimals."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

from babel.numbers import get_group_symbol, parse_decimal

from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.fields.conventions import Conventions
from fastdeploy_vl.documents.fields.dates import dates_in
from fastdeploy_vl.documents.fields.keys import key_of
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.text import Span
from fastdeploy_vl.documents.fields.vocabulary import vocabulary

_GROUP_DIGITS = 3
_MAX_DIGITS = 28  # A Decimal computes exactly with this many.

_SIGN = r"[-\u2212\u2013▲△]"
_SYMBOL = r"(?:[A-Z]{0,2}[$€£¥\uffe5₹]|[A-Z]{3}(?= ?\d))"
_DIGITS = (
    r"\d{1,3}(?:[ \u00a0\u202f'\u2019]\d{3})+(?:[.,]\d+)?(?!\d)"  # Spaces or apostrophes part the thousands,
    r"|\d+(?:[.,]\d+)*"  # or the other separator does.
)
_NUMBER = re.compile(
    rf"(?<![0-9A-Za-z./,#_-])(?P<bracket>\()?(?P<sign>{_SIGN} ?(?={_SYMBOL})|{_SIGN})?"
    rf"(?P<symbol>{_SYMBOL} ?)?(?P<inner_sign>{_SIGN} ?)?(?P<digits>{_DIGITS})(?![.,]?\d)"
    r"(?![/:_-]\d|-[A-Za-z])(?:[.,]-+)?(?P<percent> ?[%\uff05])?"
    r"(?P<scale> (?:million|billion)\b| ?[万億亿])?"
    r"(?(bracket)(?P<close> ?[€$£]?\))?)(?P<credit>-(?!\S)| CR\b)?"
)
_SCALES = {"million": 10**6, "billion": 10**9, "万": 10**4, "億": 10**8, "亿": 10**8}
_BOUNDS = ("<", ">", "≤", "≥", "<=", ">=")
_LOCALES = {".": "en", ",": "de"}  # Babel reads a number with each decimal separator in these.


def numbers_in(span: Span, conventions: Conventions, *, percentages: bool = False) -> Iterator[Mention]:
    """Yields the numbers that are no part of a date or a code, or else the percentages."""
    dates = [mention.span for mention in dates_in(span, conventions)]
    for match in _NUMBER.finditer(span.text):
        own = span.part(*match.span())
        if bool(match["percent"]) != percentages or any(map(own.overlaps, dates)):
            continue
        digits = unicodedata.normalize("NFKC", match["digits"])
        separator, doubt = _decimal_separator(digits, conventions)
        if not _is_well_grouped(digits, separator):
            continue
        value = parse_decimal(re.sub(r"[ '\u2019]", "", digits), locale=_LOCALES[separator])
        if " " in match["digits"] and "." in digits and not match["symbol"]:
            doubt = "it may be two numbers"
        if match["scale"]:
            value *= _SCALES[match["scale"].strip()]
        # Brackets are a minus in accounts with a decimal point, and elsewhere an aside.
        is_in_brackets = match["close"] and not percentages and separator == "."
        if match["sign"] or match["inner_sign"] or match["credit"] or is_in_brackets:
            value = -value
        yield Mention(value, own, doubt or _doubt_from_neighbours(own))


def _doubt_from_neighbours(number: Span) -> str:
    text = number.phrase.text
    if text[: number.start].rstrip().endswith(_BOUNDS):
        return "it is only a bound"
    following = re.match(r" ?([^\W\d]+)(?![\w/])", text[number.end :])
    if following and key_of(following[1]) in vocabulary().words["modifiers"]:
        return f"{brief(following[1])} follows it, which may change its size or sign"
    return ""


def _decimal_separator(digits: str, conventions: Conventions) -> tuple[str, str]:
    """Gives a number's decimal separator, and a doubt if it might as well part the thousands."""
    separators = re.findall(r"[.,]", digits)
    if not separators:
        return ".", ""
    last = separators[-1]
    other = "," if last == "." else "."
    if separators.count(last) > 1:
        return other, ""
    whole, _, fraction = digits.rpartition(last)
    may_be_group = len(fraction) == _GROUP_DIGITS and len(whole) <= _GROUP_DIGITS and int(whole) > 0
    if not may_be_group:
        return last, ""
    if conventions.decimal_separator:
        return conventions.decimal_separator, ""
    if last == get_group_symbol(conventions.locale):
        return other, ""
    return other, f'its "{last}" may part thousands or decimals'


def _is_well_grouped(digits: str, separator: str) -> bool:
    """Tells a number from a version or a section, such as 1.2.3. India groups by two digits."""
    whole, _, fraction = digits.partition(separator)
    groups = re.split(r"\D", whole)
    if len(digits) > _MAX_DIGITS or (fraction and not fraction.isdecimal()):
        return False
    has_middle_groups = all(len(group) in (_GROUP_DIGITS - 1, _GROUP_DIGITS) for group in groups[1:])
    return len(groups) == 1 or (has_middle_groups and len(groups[-1]) == _GROUP_DIGITS)


def as_decimal(number: float | Decimal) -> Decimal:
    return Decimal(str(number))
