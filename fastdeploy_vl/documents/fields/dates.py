"""Finds the dates in a text. The names of the months are Babel's."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, timedelta

from babel.dates import get_month_names

from fastdeploy_vl.documents.fields.conventions import Conventions
from fastdeploy_vl.documents.fields.keys import key_of
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.text import Span, bare_span
from fastdeploy_vl.documents.fields.vocabulary import LANGUAGES

# A year of two digits is in this century up to the first of these, and in the last one from the second on.
_LAST_SURE_YEAR = 39
_FIRST_SURE_PAST_YEAR = 69
_MIN_SHORT_LENGTH = len("01.02.31")  # Anything shorter may be a version or a street number, as in 1-4-15.
_MAX_DISTANCE = timedelta(days=93)  # A quarter's statement has no row that is further from its own dates.
_ERA_YEARS = {"令和": 2018, "平成": 1988, "昭和": 1925}  # A Japanese era counts from the year after this.

_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|[.º°])?"
_MONTH = r"(?P<name>[^\W\d_]{3,10})\.?"
_FORMS = (
    r"(?P<year>[12]\d{3})(?P<mark>[./-]) ?(?P<month>\d\d?)(?P=mark) ?(?P<day>\d\d?)",
    r"(?P<first>\d\d?)(?P<mark>[./-]) ?(?P<second>\d\d?)(?P=mark) ?(?P<year>[12]\d{3}|\d\d)",
    rf"{_DAY}(?: de | day of | of |[ /-])?{_MONTH}(?: del? |,? |[/-])(?P<year>\d{{4}}|(?<=[/-])\d\d)",
    rf"{_MONTH} {_DAY},? (?P<year>\d{{4}})",
    r"(?P<era>令和|平成|昭和)? ?(?P<year>\d{1,4}) ?年 ?(?P<month>\d\d?) ?月 ?(?P<day>\d\d?) ?日",
)
_PATTERNS = [re.compile(rf"(?<![\d/])(?<!\d[.-])(?<![A-Z]-){form}(?![\d/]|[.,-]\d)") for form in _FORMS]


def dates_in(span: Span, conventions: Conventions) -> list[Mention]:
    mentions = []
    for pattern in _PATTERNS:
        for match in pattern.finditer(span.text):
            readings = list(_readings(match, conventions))
            if not readings:
                continue
            doubt = ""
            if len(set(readings)) > 1:
                doubt = "its day and month could be the other way round"
            elif _has_unsure_century(match):
                doubt = "its century is not printed"
            mentions.append(Mention(readings[0], span.part(*match.span()).stripped(), doubt))
    return sorted(mentions, key=lambda mention: mention.span.start)


def date_without_year(span: Span, others: Sequence[date], conventions: Conventions) -> Mention | None:
    """Reads a cell such as "18 Dec", in the year that brings it nearest to the document's other dates."""
    day_and_month = span.text.rstrip(".")
    mark = re.fullmatch(r"\d\d?([./-])\d\d?", day_and_month)
    years = {other.year + offset for other in others for offset in (-1, 0, 1)}
    readings = []
    for year in sorted(years):
        for mention in dates_in(bare_span(f"{day_and_month}{mark[1] if mark else ' '}{year}"), conventions):
            assert isinstance(mention.value, date)
            distance = min(abs(mention.value - other) for other in others)
            readings.append((distance, Mention(mention.value, span, mention.doubt)))
    if not readings:
        return None
    distance, nearest = min(readings, key=lambda reading: reading[0])
    return nearest if distance <= _MAX_DISTANCE else replace(nearest, doubt="its year is not printed")


def _readings(match: re.Match[str], conventions: Conventions) -> Iterator[date]:
    """Yields the dates that a match may stand for, the likelier first."""
    parts = match.groupdict()
    if "first" in parts and parts["mark"] != "/" and len(match[0]) < _MIN_SHORT_LENGTH:
        return
    year = int(parts["year"])
    if parts.get("era"):
        year += _ERA_YEARS[parts["era"]]
    elif len(parts["year"]) <= 2:
        year += 2000 if year <= _LAST_SURE_YEAR else 1900

    if "name" in parts:
        orders = [(_months().get(key_of(parts["name"]), 0), int(parts["day"]))]
    elif "month" in parts:
        orders = [(int(parts["month"]), int(parts["day"]))]
    else:
        orders = _orders(int(parts["first"]), int(parts["second"]), parts["mark"], conventions)
    for month, day in orders:
        with contextlib.suppress(ValueError):
            yield date(year, month, day)


def _orders(first: int, second: int, mark: str, conventions: Conventions) -> list[tuple[int, int]]:
    """Gives the possible pairs of month and day. Nobody puts the month first between dots."""
    day_first = (second, first)
    month_first = (first, second)
    is_day_first = conventions.is_day_first
    if is_day_first is None and mark == ".":
        is_day_first = True
    if is_day_first is None or max(first, second) > len(get_month_names(locale="en")):
        return [day_first, month_first]
    return [day_first if is_day_first else month_first]


def _has_unsure_century(match: re.Match[str]) -> bool:
    return not match.groupdict().get("era") and _LAST_SURE_YEAR < int(match["year"]) < _FIRST_SURE_PAST_YEAR


@functools.cache
def _months() -> dict[str, int]:
    months: dict[str, int] = {}
    for language in LANGUAGES:
        for names in (
            get_month_names("wide", locale=language),
            get_month_names("abbreviated", locale=language),
        ):
            months |= {key_of(name): number for number, name in names.items()}
    return months
