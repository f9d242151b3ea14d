"""Reads one page: from its PDF where that is plain, and otherwise by a model's reading and the passes."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from fastdeploy_vl.documents.backends.asking import Asker, RegionReading
from fastdeploy_vl.documents.reading.audit.report import audit
from fastdeploy_vl.documents.reading.detected import printed_readings, with_polygon
from fastdeploy_vl.documents.reading.draft import Draft, Sheet
from fastdeploy_vl.documents.reading.from_print import read_plain_page, read_with_regions
from fastdeploy_vl.documents.reading.ink.crops import small_print_of
from fastdeploy_vl.documents.reading.layout.analysis import layout_of
from fastdeploy_vl.documents.reading.layout.block import NotPlain
from fastdeploy_vl.documents.reading.passes import run_passes
from fastdeploy_vl.documents.reading.pieces import pieces_of
from fastdeploy_vl.documents.reading.scans.suspicion import fit_boxes, quality_of
from fastdeploy_vl.documents.records import Check, PageResult, Reader
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.models.recipe import Question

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
    reader: Reader


def read_page(page: Page, asker: Asker, *, check: bool, auto: bool) -> PageResult:
    """Reads a page. With `auto`, the model gets only what the PDF cannot tell.

    Without `check`, the result is one pass of the model, unchanged.
    """
    if not (check or page.given):
        return _read_unchecked(page, asker)
    sheet = Sheet(page)
    result = _read_without_layout(sheet)
    if result:
        return result
    if not (auto and sheet.page.words):
        return _read_whole(sheet, asker, auto=False)

    try:
        return _read_by_layout(sheet, asker)
    except NotPlain as reason:
        result = _read_whole(sheet, asker, auto=True)
        return replace(result, checks=[Check("whole page", None, str(reason), ""), *result.checks])


def read_without_model(page: Page) -> PageResult | None:
    """Reads a page as `read_page` does with `auto`, or gives None if that would ask the model."""
    if page.printed.pictures and not page.words:
        return None  # It is a scan, and its ink need not be searched twice.
    sheet = Sheet(page)
    try:
        return _read_without_layout(sheet) or _read_by_layout(sheet, None)
    except NotPlain:
        return None


def _read_without_layout(sheet: Sheet) -> PageResult | None:
    """Gives the result of a page that is blank, or that has its content as data."""
    page = sheet.page
    if page.given:
        return PageResult(page.number, page.image.size, page.given, page.doubts, read_by=Reader.PDF)
    if not page.words and sheet.ink.is_blank:
        return PageResult(page.number, page.image.size, doubts=page.doubts, read_by=Reader.NOBODY)
    return None


def _read_by_layout(sheet: Sheet, asker: Asker | None) -> PageResult:
    rotation = _likely_turns(sheet)[0] if sheet.lines else 0
    if rotation:
        sheet = Sheet(sheet.page.turned(rotation))
    blocks = layout_of(sheet)
    doubts = [block.doubt for block in blocks if block.doubt]
    if not doubts:
        result = read_plain_page(sheet, blocks)
    elif asker:
        result = read_with_regions(sheet, blocks, asker)
    else:
        raise NotPlain(doubts[0])
    return replace(result, rotation=rotation)


def _read_whole(sheet: Sheet, asker: Asker, *, auto: bool) -> PageResult:
    attempt = _best_attempt(sheet, asker, auto=auto)
    draft = run_passes(attempt.draft)
    return replace(audit(draft), rotation=attempt.rotation, read_by=attempt.reader)


def _read_unchecked(page: Page, asker: Asker) -> PageResult:
    elements = []
    doubts = list(page.doubts)
    for reading in _ask(_first_questions(page, asker), page, asker):
        elements += reading.elements
        doubts += reading.doubts
    return PageResult(page.number, page.image.size, elements, doubts)


def _best_attempt(sheet: Sheet, asker: Asker, *, auto: bool) -> _Attempt:
    """Reads the page at its likely turns, until one reads well."""
    attempts: list[_Attempt] = []
    for rotation in _likely_turns(sheet):
        turned = Sheet(sheet.page.turned(rotation)) if rotation else sheet
        readings, reader = _first_reading(turned, asker, auto=auto)
        draft = fit_boxes(Draft(turned, asker, readings))
        quality = quality_of(draft)
        bonus = 0 if attempts else _LIKELIEST_BONUS
        attempts.append(_Attempt(draft, rotation, quality + bonus, reader))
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


def _first_reading(sheet: Sheet, asker: Asker, *, auto: bool) -> tuple[list[RegionReading], Reader]:
    """Asks about each region. With `auto`, the PDF answers for a detector's regions of sound text."""
    is_scan = not sheet.page.words
    questions = _first_questions(sheet.page, asker, small_print_of(sheet.ink.lines) if is_scan else 0)
    printed = printed_readings(questions, sheet) if auto else [None] * len(questions)
    open_questions = [question for question, known in zip(questions, printed, strict=True) if not known]
    answers = iter(_ask(open_questions, sheet.page, asker))
    readings = [known or next(answers) for known in printed]
    return readings, Reader.BOTH if any(printed) else Reader.MODEL


def _ask(questions: list[Question], page: Page, asker: Asker) -> list[RegionReading]:
    readings = asker.read(questions, page)
    return [
        with_polygon(reading, question.region) for reading, question in zip(readings, questions, strict=True)
    ]


def _first_questions(page: Page, asker: Asker, small_print: float = 0) -> list[Question]:
    questions = []
    for box in pieces_of(page.image):
        questions += asker.recipe.questions(page, box, small_print)
    return questions
