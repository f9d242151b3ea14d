"""Reads a PDF's text layer with Poppler's pdftotext, which shares no code with `parse`."""

import html
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

MISSING = "pdftotext is not on PATH; install poppler-utils"

_PAGE = re.compile(
    r'<page width="(?P<width>[^"]+)" height="(?P<height>[^"]+)">(?P<words>.*?)</page>', re.DOTALL
)
_WORD = re.compile(r'<word xMin="([^"]+)" yMin="([^"]+)" xMax="([^"]+)" yMax="([^"]+)">(.*?)</word>')


class Word(NamedTuple):
    """A word, with its centre in points from the top left of the page."""

    text: str
    x: float
    y: float


class TextLayer(NamedTuple):
    """The words of one page."""

    longer_side: float  # This is in points.
    words: list[Word]


def is_installed() -> bool:
    return shutil.which("pdftotext") is not None


def plain_text(pdf: Path) -> str:
    return _pdftotext(pdf)


def text_layers(pdf: Path) -> list[TextLayer]:
    """Returns the words of each page."""
    layers = []
    # The listing is XHTML, but no XML parser takes the control characters that some fonts yield.
    for page in _PAGE.finditer(_pdftotext(pdf, "-cropbox", "-bbox")):
        longer_side = max(float(page["width"]), float(page["height"]))
        words = [_word(match) for match in _WORD.finditer(page["words"])]
        layers.append(TextLayer(longer_side, words))
    return layers


def _word(match: re.Match[str]) -> Word:
    *edges, text = match.groups()
    left, top, right, bottom = map(float, edges)
    return Word(html.unescape(text), (left + right) / 2, (top + bottom) / 2)


def _pdftotext(pdf: Path, *options: str) -> str:
    if not is_installed():
        raise FileNotFoundError(MISSING)
    command = ["pdftotext", "-enc", "UTF-8", *options, str(pdf.absolute()), "-"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if result.returncode:
        raise ValueError(f"pdftotext cannot read {pdf}: {result.stderr.strip()}")
    return result.stdout
