"""Numbers, dates and names as documents write them, and whether a text has one."""

import contextlib
import datetime
import functools
import re
import unicodedata
from collections.abc import Iterator

_NUMBER = re.compile(
    r"(?<![\d.,])(?P<minus>(?<![\w-])[-\u2013\u2212](?: ?[$€£¥])?)?(?P<bracket>\([$€£¥]?)?"
    r"(?P<digits>\d(?:[\d']|[.,](?=\d))*)(?P<percent> ?%)?(?: ?(?P<scale>thousand|million|billion|bn)\b)?"
    r"(?P<credit>(?<=[.,]\d\d)(?(bracket)\)|(?:-(?![\w-]| ?[$€£¥]?\d)| ?CR\b)))?"
)
_SCALES = {"thousand": "e3", "million": "e6", "billion": "e9", "bn": "e9"}
_EUROS = re.compile("€|EUR")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3})+(?!\d)")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?"
_DAY, _YEAR = r"(?P<day>\d{1,2})(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4})"
_DATES = [
    re.compile(rf"(?<!\d){pattern}(?!\d)", re.IGNORECASE)
    for pattern in (
        _YEAR + r" ?[-/.年] ?(?P<month>\d{1,2}) ?[-/.月] ?(?P<day>\d{1,2})日?",
        rf"{_DAY}[ -](?:of )?{_MONTH},?[ -]{_YEAR}",
        rf"\b{_MONTH} {_DAY},? {_YEAR}",
        r"(?P<day>\d{1,2})[-/.](?P<month>\d{1,2})[-/.](?P<year>\d{4}|\d\d)",
        r"(?P<month>\d{1,2})[-/](?P<day>\d{1,2})[-/](?P<year>\d{4}|\d\d)",
    )
]
_CURRENCIES = {"usd": "$", "eur": "€", "gbp": "£", "jpy": "¥", "cny": "¥", "inr": "₹"}
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+|[$€£¥₹]")


def amounts_in(text: str, *, percent: bool = False) -> list[float]:
    """Each in its likeliest reading. Percentages count only if `percent`, and then first."""
    found = sorted(_NUMBER.finditer(_joined(text)), key=lambda match: not match["percent"])
    wanted = (match for match in found if (percent or not match["percent"]) and not _is_in_code(match))
    return [own[0] for match in wanted if (own := _readings(match))]


def _is_in_code(match: re.Match[str]) -> bool:
    """Such as GB123456789, but not EUR120 or Rs500."""
    before = match.string[max(match.start() - 4, 0) : match.start()]
    return len(match["digits"]) > 7 and match["digits"].isdigit() and before[-1:].isalpha()


def _joined(text: str) -> str:
    return _SPACED_THOUSANDS.sub(lambda match: match[0].replace(" ", ""), text)


def _readings(match: re.Match[str]) -> list[float]:
    """1,234 is a thousand in some countries and a decimal in others."""
    digits, sign = match["digits"].replace("'", ""), -1 if match["minus"] or match["credit"] else 1
    whole, mark, last = re.fullmatch(r"(.*?)(?:([.,])(\d+))?", digits).groups("")  # type: ignore[union-attr]
    if len(digits) > 30:
        return []
    plain = re.sub(r"\D", "", whole)
    decimal = [] if mark and mark in whole else [f"{plain}.{last}"]
    grouped = [plain + last] if len(last) == 3 and not set(whole) & set(".,") - {mark} and int(plain) else []
    in_euros = not match["scale"] and _EUROS.search(match.string, max(match.start() - 4, 0), match.end() + 4)
    likeliest_first = grouped + decimal if mark == "," or in_euros else decimal + grouped
    scales = [_SCALES[match["scale"]], ""] if match["scale"] else [""]
    return [sign * float(value + scale) for scale in scales for value in likeliest_first]


def dates_in(text: str) -> Iterator[tuple[str, str]]:
    """Each as it is written and as YYYY-MM-DD. One like 03/04/2026 comes in both readings."""
    for match in (match for pattern in _DATES for match in pattern.finditer(text)):
        month, year = match["month"].lower(), int(match["year"])
        with contextlib.suppress(ValueError):
            number = int(month) if month.isdigit() else _MONTHS.index(month) + 1
            yield match[0], datetime.date(year + 2000 * (year < 100), number, int(match["day"])).isoformat()


def words_of(text: str) -> str:
    return " ".join(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


class Text:
    """Says whether it has a value, whatever the case, the punctuation and the way of writing it."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __contains__(self, value: object) -> bool:
        if isinstance(value, int | float):
            return value in self._numbers or -abs(value) in self._numbers  # a discount of -5 is one of 5
        words = words_of(str(value))
        return bool(words) and (
            f" {words} " in self._words or value in self._dates or _CURRENCIES.get(words, "\0") in self.text
        )

    @functools.cached_property
    def _words(self) -> str:
        return f" {words_of(self.text)} "

    @functools.cached_property
    def _numbers(self) -> set[float]:
        matches = (match for text in (self.text, _joined(self.text)) for match in _NUMBER.finditer(text))
        return {
            sign * value
            for match in matches
            for value in _readings(match)
            for sign in (1, -1 if match["bracket"] else 1)
        }

    @functools.cached_property
    def _dates(self) -> set[str]:
        return {iso for _, iso in dates_in(self.text)}
