"""Reads one page: finds which way is up, gets a first reading, and runs the passes over it."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from fastdeploy_vl.documents.backends.asking import Asker, RegionReading
from fastdeploy_vl.documents.reading.audit.report import audit
from fastdeploy_vl.documents.reading.draft import Draft, Sheet
from fastdeploy_vl.documents.reading.passes import run_passes
from fastdeploy_vl.documents.reading.pieces import pieces_of
from fastdeploy_vl.documents.reading.scans.suspicion import fit_boxes, quality_of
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

    sheet = Sheet(page)
    if not page.words and sheet.ink.is_blank:
        return PageResult(page.number, page.image.size, doubts=page.doubts)

    attempt = _best_attempt(sheet, asker)
    draft = run_passes(attempt.draft)
    return replace(audit(draft), rotation=attempt.rotation)


def _read_unchecked(page: Page, asker: Asker) -> PageResult:
    elements = []
    doubts = list(page.doubts)
    for reading in _first_reading(page, asker):
        elements += reading.elements
        doubts += reading.doubts
    return PageResult(page.number, page.image.size, elements, doubts)


def _best_attempt(sheet: Sheet, asker: Asker) -> _Attempt:
    """Reads the page at its likely turns, until one reads well."""
    attempts: list[_Attempt] = []
    for rotation in _likely_turns(sheet):
        turned = Sheet(sheet.page.turned(rotation)) if rotation else sheet
        draft = fit_boxes(Draft(turned, asker, _first_reading(turned.page, asker)))
        quality = quality_of(draft)
        bonus = 0 if attempts else _LIKELIEST_BONUS
        attempts.append(_Attempt(draft, rotation, quality + bonus))
        if quality >= _MIN_QUALITY:
            break
    return max(attempts, key=lambda attempt: attempt.score)


def _likely_turns(sheet: Sheet) -> list[int]:
    """Lists the clockwise turns that may make the page upright, the likeliest first."""
    word_count = len(sheet.page.words)
    if word_count < max(_MIN_WORDS, _MIN_WORDS_PER_LINE * len(sheet.ink.lines)):
        return sheet.ink.likely_turns()
    [(turn, count)] = Counter(word.turn for word in sheet.page.words).most_common(1)
    return [turn] if count > _MIN_AGREEING_SHARE * word_count else [0]


def _first_reading(page: Page, asker: Asker) -> list[RegionReading]:
    questions = []
    for box in pieces_of(page.image):
        questions += asker.recipe.questions(page, box)
    return asker.read(questions, page)
