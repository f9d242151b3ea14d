"""Reads one page: finds which way is up, gets a first reading, and runs the passes over it."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from fastdeploy_vl.documents.backends.asking import Asker, RegionReading
from fastdeploy_vl.documents.reading.checks.checking import judge, result_of
from fastdeploy_vl.documents.reading.checks.draft import Draft
from fastdeploy_vl.documents.reading.checks.ink import Ink
from fastdeploy_vl.documents.reading.passes import run_passes
from fastdeploy_vl.documents.reading.pieces import pieces_of
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.sources.page import Page

_MIN_QUALITY = 0.5  # Below this score of a first reading, from 0 to 1, another turn of the page is tried.
_LIKELIEST_BONUS = 0.1  # Another turn must beat the likeliest one by this much.

# A PDF's words say which way is up, unless they are few beside the ink, as a stamp on a scan is.
_MIN_WORDS = 3
_MIN_WORDS_PER_LINE = 0.5
_MIN_AGREEING_SHARE = 0.7  # A page is turned only if more than this share of its words lie the same way.


class _Attempt(NamedTuple):
    """A first reading of the page at one turn."""

    draft: Draft
    rotation: int
    score: float


def read_page(page: Page, asker: Asker, *, check: bool) -> PageResult:
    """Reads a page. Without `check`, the result is one pass of the model, unchanged."""
    if page.given:
        return PageResult(page.number, page.image.size, page.given, page.doubts)
    if not check:
        return _read_unchecked(page, asker)

    ink = Ink(page.image)
    if not page.words and ink.is_blank:
        return PageResult(page.number, page.image.size, doubts=page.doubts)

    attempt = _best_attempt(page, ink, asker)
    draft = run_passes(attempt.draft)
    return replace(result_of(draft), rotation=attempt.rotation)


def _read_unchecked(page: Page, asker: Asker) -> PageResult:
    elements = []
    doubts = list(page.doubts)
    for reading in _first_reading(page, asker):
        elements += reading.elements
        doubts += reading.doubts
    return PageResult(page.number, page.image.size, elements, doubts)


def _best_attempt(page: Page, ink: Ink, asker: Asker) -> _Attempt:
    """Reads the page at its likely turns, until one reads well."""
    attempts: list[_Attempt] = []
    for rotation in _likely_turns(page, ink):
        turned = page.turned(rotation)
        turned_ink = Ink(turned.image) if rotation else ink
        draft = Draft(turned, turned_ink, asker, _first_reading(turned, asker))
        quality = judge(draft)
        bonus = 0 if attempts else _LIKELIEST_BONUS
        attempts.append(_Attempt(draft, rotation, quality + bonus))
        if quality >= _MIN_QUALITY:
            break
    return max(attempts, key=lambda attempt: attempt.score)


def _likely_turns(page: Page, ink: Ink) -> list[int]:
    """Lists the clockwise turns that may make the page upright, the likeliest first."""
    word_count = len(page.words)
    if word_count < max(_MIN_WORDS, _MIN_WORDS_PER_LINE * len(ink.lines)):
        return ink.likely_turns()
    [(turn, count)] = Counter(word.turn for word in page.words).most_common(1)
    return [turn] if count > _MIN_AGREEING_SHARE * word_count else [0]


def _first_reading(page: Page, asker: Asker) -> list[RegionReading]:
    questions = []
    for box in pieces_of(page.image):
        questions += asker.recipe.questions(page, box)
    return asker.read(questions, page)
