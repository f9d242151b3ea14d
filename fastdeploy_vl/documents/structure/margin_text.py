"""Tells from its wording what a line in a page's margin is. Every function takes plain text."""

import re

# A sentence has at least this many words in lower case. A title or a citation has fewer.
_MIN_SENTENCE_WORDS = 3
# This is the same limit for scripts that have neither case nor spaces.
_MIN_SENTENCE_CHARACTERS = 10
_MAX_LINE_CHARACTERS = 300  # No line of a page is longer, and the limit bounds the work for a huge text.

_PAGE_WORD = r"(?:page|pg\.?|pp?\.|seite|s\.|p[aá]gina|p[aá]g\.|стр\.|slide|sheet|blatt)"
_OF_TOTAL = r"(?: ?(?:/|of|von|de|sur|di|из) ?\d{1,4})"
_ROMAN_NUMERAL = r"(?=[ivx])x{0,3}(?:ix|iv|v?i{0,3})"
_CJK_PAGE = r"第 ?\d{1,4} ?[页頁](?:\W*共 ?\d{1,4} ?[页頁])?|\d{1,4} ?(?:[页頁쪽]|ページ)"
_NAMED_PAGE = re.compile(rf"\b{_PAGE_WORD} ?\d{{1,4}}\b{_OF_TOTAL}?|{_CJK_PAGE}", re.IGNORECASE)
_ORNAMENT = r"[-\u2013\u2014\uff0d|·•~\[\]() ]*"
_PAGE_NUMBER = re.compile(
    rf"{_ORNAMENT}(?:{_NAMED_PAGE.pattern}"
    rf"|(?:[a-z]-?|\d\d?-)?\d{{1,5}}{_OF_TOTAL}?"  # These are "7", "A-5", "3-12" and "7 of 9".
    rf"|(?:{_PAGE_WORD} )?{_ROMAN_NUMERAL})\.?{_ORNAMENT}",
    re.IGNORECASE,
)
# Where the model saw no margin, a year, a negative amount or a code such as "B12" is no page number.
_UNMISTAKABLE_PAGE_NUMBER = re.compile(
    rf"(?i:{_NAMED_PAGE.pattern})|(?:[A-Z]-)?[1-9]\d{{0,2}}{_OF_TOTAL}?|{_ROMAN_NUMERAL}"
    r"|[-\u2013\u2014] ?\d{1,4} ?[-\u2013\u2014]"
)
_SEPARATOR = r"[|·•\u2013\u2014]"
_SEPARATED_NUMBER = re.compile(rf"\A\d{{1,3}} ?[|·•]| {_SEPARATOR} \d{{1,3}}\Z")

# A number after one of these names something other than the page.
_RECORD_LABEL = (
    r"\b(?:no|nr|number|invoice|order|receipt|ticket|ref|id|case|account|iban|vat|tel|phone|fax"
    r"|rechnung|konto|facture|factura)\b\.?|[#№]|[号號]"
)
_DIVISION_LABEL = r"\b(?:part|chapter|section|article|schedule|exhibit|form|question|step|day|week|unit)"
_LABEL_AT_END = re.compile(rf"(?:{_RECORD_LABEL}|{_DIVISION_LABEL}|[:\uff1a]) ?\Z", re.IGNORECASE)
_DATA = re.compile(
    rf"(?:{_RECORD_LABEL})\W{{0,3}}[A-Z]{{0,4}}-?\d"  # This is a labelled number,
    r"|[$€£¥] ?\d|\d[.,]\d\d ?(?:€|(?-i:[A-Z]{3})\b)|\d[.,]\d\d\Z"  # this an amount,
    r"|\w[:\uff1a] ?\d",  # and this any other value after a label.
    re.IGNORECASE,
)

_NOTICE = re.compile(
    r"\bdownloaded (?:from|by|on)\b|\bcontent downloaded\b|\blicensed use limited\b"
    r"|©|\bcopyright\W+(?:c\W+)?\d{4}|\ball rights reserved\b|\barxiv: ?\d|\bpreprint\b",
    re.IGNORECASE,
)
_CITATION = re.compile(
    r"\bdoi\b|\bissn\b|\bvol(?:\.|ume)? ?\d|\bet al\b|\bjournal\b|\bproceedings of\b"
    r"|\bopen access\b|\bavailable (?:online|at)\b|\bpublished (?:by|online|as)\b"
    r"|\b\d{4}; ?\d+ ?[:(]|\d \(\d{4}\),? \d",  # These are "2004;13:447" and "13 (2004) 447".
    re.IGNORECASE,
)
_WEB_ADDRESS = re.compile(r"(?:https?://|www\.)\S+", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\d.,])\d{1,4}(?![.,]?\d)")


def is_page_number(line: str) -> bool:
    """Tells whether a header or footer is nothing but a page number."""
    return bool(_PAGE_NUMBER.fullmatch(line))


def is_unmistakable_page_number(line: str) -> bool:
    """Tells whether a line that the model took for text can only be a page number."""
    return bool(_UNMISTAKABLE_PAGE_NUMBER.fullmatch(line))


def names_its_page(line: str) -> bool:
    """Tells whether a line has a page number among its words, as "Tides, page 3" and "Tides | 3" do."""
    return bool(_NAMED_PAGE.search(line) or _SEPARATED_NUMBER.search(line))


def without_outer_number(line: str) -> str:
    """Removes a number at a line's start or end, which may be the page's."""
    for number in possible_page_numbers(line):
        if number.start() == 0 or number.end() == len(line):
            return line[: number.start()] + line[number.end() :]
    return line


def possible_page_numbers(line: str) -> list[re.Match[str]]:
    """Returns the whole numbers in a line, except those with a label such as "Invoice" or "Article"."""
    line = line[:_MAX_LINE_CHARACTERS]
    return [number for number in _NUMBER.finditer(line) if not _LABEL_AT_END.search(line[: number.start()])]


def is_stamp(line: str) -> bool:
    """Tells whether a line is a publisher's: a download or copyright notice, a citation or a web address."""
    if _NOTICE.search(line):
        return True
    if is_sentence(line):
        return False
    if _CITATION.search(line):
        return True
    # With digits beside it, a web address may be part of a letterhead's street or bank details.
    rest, address_count = _WEB_ADDRESS.subn("", line)
    return address_count > 0 and not any(character.isdigit() for character in rest)


def is_content(line: str) -> bool:
    """Tells whether a line says something of its own: a sentence, an amount or a labelled number."""
    return is_sentence(line) or bool(_DATA.search(line))


def is_sentence(line: str) -> bool:
    """Tells whether a line has a sentence's words and its final punctuation."""
    if line.endswith("\N{IDEOGRAPHIC FULL STOP}"):
        return len(line) >= _MIN_SENTENCE_CHARACTERS
    # A word in a script without case counts as lower case.
    word_count = sum(1 for word in line.split() if word[0].isalpha() and not word[0].isupper())
    return line.endswith((".", "!", "?")) and word_count >= _MIN_SENTENCE_WORDS
