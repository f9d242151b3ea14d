"""Reads the number that begins a heading, such as "2.1", "IV." or "Chapter 3"."""

import enum
import re
from typing import NamedTuple


class Rank(enum.IntEnum):
    """The customary order of numbering schemes, from the outermost."""

    PART = enum.auto()
    CHAPTER = enum.auto()
    SECTION = enum.auto()  # Some laws put articles in sections, and others sections in articles.
    CJK_ARTICLE = enum.auto()
    ROMAN = enum.auto()
    CJK_IN_BRACKETS = enum.auto()
    DECIMAL = enum.auto()  # Capital letters stand above decimal numbers as often as below them.
    DIGITS_IN_BRACKETS = enum.auto()
    SMALL_LETTER = enum.auto()


class Numbering(NamedTuple):
    """A heading's number."""

    scheme: str  # Headings that are numbered in the same way have the same scheme.
    rank: Rank
    numbers: tuple[str, ...]  # "2.1" has two.
    title: str  # This is the text after the number.

    @property
    def depth(self) -> int:
        return len(self.numbers)


DECIMAL = "decimal"
LETTER = "letter"

_CJK_NUMERAL = "[一二三四五六七八九十百千零\u3007两]+"
_OPENING = r"[(\uff08]"
_CLOSING = r"[)\uff09]"
_STOP = r"[.\u3001\uff0e]"
_SPELLED_NUMBER = "one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve"
_NUMBER_AFTER_WORD = rf"(?P<number>\d+(?:\.\d+)*[a-z]?|[IVXLC]+|[A-Z]|(?i:{_SPELLED_NUMBER}))\b"


def _named(words: str) -> str:
    return rf"(?i:{words})\s{_NUMBER_AFTER_WORD}"


def _ordinal(units: str) -> str:
    return rf"[第제]\s?(?P<number>\d+|{_CJK_NUMERAL})\s?(?:{units})"


_APPENDIX = "appendix|annexe?|schedule|exhibit|anhang|anlage|anexo"
# The first pattern that matches decides.
_SCHEMES = [
    ("part", Rank.PART, _named("part|book|teil|partie|parte")),
    ("part", Rank.PART, _ordinal("部分|[部编編篇卷편부]")),
    ("chapter", Rank.CHAPTER, _named(f"chapter|kapitel|chapitre|cap[ií]tulo|capitolo|глава|{_APPENDIX}")),
    ("chapter", Rank.CHAPTER, _ordinal("[章장]")),
    ("chapter", Rank.CHAPTER, rf"(?:附录|附錄|付録|附件)\s?(?P<number>\d+|[A-Z]|{_CJK_NUMERAL})"),
    ("section", Rank.SECTION, _named("section|abschnitt|secci[oó]n|sezione")),
    ("section", Rank.SECTION, _ordinal("[节節절]")),
    ("article", Rank.SECTION, _named(r"article|art\.|artikel|art[ií]culo|articolo|статья")),
    ("article", Rank.CJK_ARTICLE, _ordinal("[条條조]")),
    ("section sign", Rank.SECTION, rf"§\s?{_NUMBER_AFTER_WORD}"),
    (DECIMAL, Rank.DECIMAL, r"(?P<number>(?:\d{1,3}|[A-Z]|[IVX]+)(?:\.\d{1,2})+)(?![\d%])"),
    (DECIMAL, Rank.DECIMAL, rf"(?P<number>\d{{1,2}})(?:\s|{_STOP}(?!\d))"),
    ("roman", Rank.ROMAN, r"(?P<number>[IVX]+)\.\s"),
    ("roman", Rank.ROMAN, r"(?P<number>[IVX]{2,})\s"),
    (LETTER, Rank.DECIMAL, r"(?P<number>[A-Z])[.)]\s"),
    ("ideograph", Rank.ROMAN, rf"(?P<number>{_CJK_NUMERAL})\s?{_STOP}"),
    ("ideograph in brackets", Rank.CJK_IN_BRACKETS, rf"{_OPENING}(?P<number>{_CJK_NUMERAL}){_CLOSING}"),
    ("digits in brackets", Rank.DIGITS_IN_BRACKETS, rf"{_OPENING}?(?P<number>\d{{1,2}}){_CLOSING}"),
    ("small letter", Rank.SMALL_LETTER, rf"{_OPENING}?(?P<number>[a-z])(?:{_CLOSING}|\.\s)"),
]
_PATTERNS = [(scheme, rank, re.compile(pattern)) for scheme, rank, pattern in _SCHEMES]


def read_numbering(heading: str, previous_letter: str = "") -> Numbering | None:
    """Returns the number of a heading in plain text, if it has one.

    `previous_letter` numbered the last heading that had a letter. After "H.", "I." is no roman numeral.
    """
    for scheme, rank, pattern in _PATTERNS:
        match = pattern.match(heading)
        if match is None:
            continue
        number = match["number"]
        title = heading[match.end() :]
        if scheme == "roman" and previous_letter and number == chr(ord(previous_letter) + 1):
            return Numbering(LETTER, Rank.DECIMAL, (number,), title)
        return Numbering(scheme, rank, tuple(number.split(".")), title)
    return None
