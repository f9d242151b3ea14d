"""Finds pages whose words differ from their PDF's text layer, although `parse` flagged nothing.

This needs no labels, but it trusts the text layer, and it sees neither reading order nor structure.
"""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from tools.accuracy import poppler
from tools.accuracy.folders import parsed_json

SUFFIX = ".pdf"

PageJson = Mapping[str, Any]

# pdftotext makes mistakes too, so a page may differ in this many tokens, or in this share if it is more.
_TOLERATED_TOKENS = 2
_TOLERATED_SHARE = 1 / 200
_SHOWN_TOKENS = 6  # A line of the report names at most this many missing tokens, and as many extra ones.

_NOT_PROSE = ("Picture", "Formula")  # The words inside these elements need not be read.

_CJK = r"\u2e80-\u9fff"  # These scripts have no spaces, so each character is a token.
_TOKEN = re.compile(rf"[{_CJK}]|\d+|[^\W\d_{_CJK}]+")
_HTML_TAG = r"</?(?:table|thead|tbody|tr|th|td|br|sub|sup|b|i)\b[^>]*>"
_LINK_TARGET = r"\]\([^)]*\)"
_CODE_FENCE = r"^```\w*"
_MARKUP = re.compile(f"{_HTML_TAG}|{_LINK_TARGET}|{_CODE_FENCE}", re.MULTILINE)
_INLINE_MATH = re.compile(r"\$[^$\n]+\$")
_LATEX_COMMAND = re.compile(r"\\[a-zA-Z]+")


class Verdict(Enum):
    """Says what a page counts as."""

    RIGHT = "right"
    FLAGGED = "flagged"  # The page failed or has a problem, whatever its words are.
    SILENTLY_WRONG = "silently wrong"
    NO_TEXT_LAYER = "without a text layer"
    NOT_PARSED = "not parsed"


@dataclass(frozen=True)
class Difference:
    """The tokens in which a reading differs from the text layer."""

    missing: list[str]  # in the text layer, but not in the reading
    extra: list[str]  # in the reading, but not in the text layer
    printed_count: int  # of the text layer's tokens, outside pictures and formulas

    @property
    def is_tolerated(self) -> bool:
        limit = max(_TOLERATED_TOKENS, _TOLERATED_SHARE * self.printed_count)
        return len(self.missing) + len(self.extra) <= limit

    def __str__(self) -> str:
        missing = f"{len(self.missing)} missing {self.missing[:_SHOWN_TOKENS]}"
        extra = f"{len(self.extra)} extra {self.extra[:_SHOWN_TOKENS]}"
        return f"{missing}, {extra}, of {self.printed_count}"


def report(pages: Path, output: Path) -> Iterator[str]:
    """Yields a line for each page of each PDF, and then the number of pages with each verdict."""
    counts = Counter[Verdict]()
    for pdf in sorted(pages.glob(f"*{SUFFIX}")):
        parsed = {page["page"]: page for page in parsed_json(output, pdf.stem).get("pages", ())}
        layers = poppler.text_layers(pdf)
        for number, layer in enumerate(layers, start=1):
            verdict, difference = judge(layer, parsed.get(number))
            counts[verdict] += 1
            label = pdf.stem if len(layers) == 1 else f"{pdf.stem}, page {number}"
            detail = f"; {difference}" if difference else ""
            yield f"{label}: {verdict.value}{detail}"

    judged = (Verdict.RIGHT, Verdict.FLAGGED, Verdict.SILENTLY_WRONG)
    shown = [verdict for verdict in Verdict if verdict in judged or counts[verdict]]
    yield "Pages by their words: " + ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in shown)


def judge(layer: poppler.TextLayer, page: PageJson | None) -> tuple[Verdict, Difference | None]:
    """Gives a page's verdict, and its difference from the text layer if the two can be compared."""
    if page is None:
        return Verdict.NOT_PARSED, None
    if page.get("error"):
        return Verdict.FLAGGED, None
    if not layer.words:
        return Verdict.NO_TEXT_LAYER, None

    difference = _compare(layer, page)
    if page["problems"]:
        return Verdict.FLAGGED, difference
    if difference.is_tolerated:
        return Verdict.RIGHT, difference
    return Verdict.SILENTLY_WRONG, difference


def _compare(layer: poppler.TextLayer, page: PageJson) -> Difference:
    pixels_per_point = max(page["width"], page["height"]) / layer.longer_side
    required = Counter[str]()
    optional = Counter[str]()
    for word in layer.words:
        if _is_in_picture_or_formula(word.x * pixels_per_point, word.y * pixels_per_point, page):
            optional.update(_tokens(word.text))
        else:
            required.update(_tokens(word.text))

    read = Counter(_tokens(_prose_of(page)))
    missing = required - read
    extra = read - required - optional
    return Difference(
        missing=_without_split_words(missing, extra),
        extra=_without_split_words(extra, missing),
        printed_count=required.total(),
    )


def _is_in_picture_or_formula(x: float, y: float, page: PageJson) -> bool:
    boxes = [element["box"] for element in page["elements"] if element["category"] in _NOT_PROSE]
    return any(left <= x <= right and top <= y <= bottom for left, top, right, bottom in filter(None, boxes))


def _prose_of(page: PageJson) -> str:
    """Gives the text of a page's elements without markup."""
    texts = [element["text"] or "" for element in page["elements"] if element["category"] not in _NOT_PROSE]
    text = _MARKUP.sub(" ", "\n".join(texts))
    text = html.unescape(text)
    return _INLINE_MATH.sub(lambda math: _LATEX_COMMAND.sub(" ", math[0]), text)


def _tokens(text: str) -> list[str]:
    """Splits a text into words and numbers, without case and accents."""
    decomposed = unicodedata.normalize("NFKD", text)
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    return _TOKEN.findall(unaccented.lower())


def _without_split_words(own: Counter[str], other: Counter[str]) -> list[str]:
    """Lists the tokens of `own`, except for words that one side has whole and the other in two parts.

    So "data" and "base" on one side, against "database" on the other, are no difference.
    """
    halves = set[str]()
    for whole in other:
        halves.update(_halves_among(whole, own))
    return [token for token in own.elements() if token not in halves and not _halves_among(token, other)]


def _halves_among(whole: str, tokens: Counter[str]) -> list[str]:
    """Lists both parts of each way to cut `whole` in two such that both parts are in `tokens`."""
    halves = []
    for cut in range(1, len(whole)):
        if whole[:cut] in tokens and whole[cut:] in tokens:
            halves += [whole[:cut], whole[cut:]]
    return halves
