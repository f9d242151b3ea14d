"""Runs the audit's checks, and turns what they find into messages.

A finding is a sentence about what is wrong with one element, or an empty string if nothing is. A `Doubt` is a
flag on the page's result. Each finding is reported in one.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import CHART, CODE, FORMULA, MARGINS, TABLE, Element
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.reading.audit.cells import misplaced_cell
from fastdeploy_vl.documents.reading.audit.words import word_differences
from fastdeploy_vl.documents.reading.draft import MAX_SECOND_READINGS, Draft
from fastdeploy_vl.documents.reading.letters import (
    UNKNOWN_CHARACTER,
    element_letters,
    element_stretches,
    folded,
    letters_of,
    shown_text,
)
from fastdeploy_vl.documents.reading.lines import Line, lies_in, words_in
from fastdeploy_vl.documents.reading.merging.transcripts import blocks_of, is_near_transcription
from fastdeploy_vl.documents.reading.scans.vetting import MIN_CONFIDENCE
from fastdeploy_vl.documents.records import Cause, Doubt, PageResult

_MAX_NAMED_WORDS = 8
_MAX_NAMED_BOXES = 5
_PLAIN_IN_LATEX = re.compile(r"[0-9a-z+-]")
_DESCRIPTION = re.compile(
    r"Th(e|is) (text (on|in) th(e|is) )?(page|image) (is|contains|shows|reads|appears)\b"
)


def audit(draft: Draft) -> PageResult:
    """Gives the page's result, with a doubt for everything that does not add up."""
    findings = [each.doubt or finding_in(each, draft) for each in draft.elements]
    page_doubts = list(draft.doubts)
    if draft.transcribes and draft.lines:
        for index, lacking, added in word_differences(draft.elements, draft.lines, draft.ink):
            if index is None:
                page_doubts.append(Doubt(Cause.WORDS, f"no element has the printed words {_sample(lacking)}"))
            else:
                findings[index] = findings[index] or _difference_in_words(lacking, added)
    elif is_near_transcription(draft):
        page_doubts += _doubts_about_own_prompt(draft)

    elements = [replace(each, doubt=finding) for each, finding in zip(draft.elements, findings, strict=True)]
    doubts = [*draft.page.doubts, *_reply_doubts(draft, findings)]
    doubts += _element_doubts(findings, doubts)
    doubts += [*page_doubts, *_unread_doubts(draft)]
    return PageResult(
        draft.page.number, draft.page.image.size, elements, list(dict.fromkeys(doubts)), draft.checks
    )


def _doubts_about_own_prompt(draft: Draft) -> list[Doubt]:
    """Says how the reply to a user's prompt differs from the PDF, which may be what was asked for."""
    blocks = [block for element in draft.elements for block in blocks_of(element)]
    text = " ".join(shown_text(element_stretches(block)) for block in blocks)
    differences = word_differences([Element(CODE, text, draft.page.box)], draft.lines, draft.ink)
    return [
        Doubt(Cause.WORDS, f"the reply differs from the PDF: {_difference_in_words(lacking, added)}")
        for _, lacking, added in differences
    ]


def finding_in(element: Element, draft: Draft) -> str:
    """Says what is wrong with one element by itself, or gives an empty string."""
    lines = [line for line in draft.lines if element.box and lies_in(line.box, element.box)]
    if UNKNOWN_CHARACTER in element.text:
        return f"it has characters that could not be read, shown as {UNKNOWN_CHARACTER}"
    if draft.transcribes and lines:
        if element.category == FORMULA:
            return _finding_in_formula(element, lines, draft)
        if element.category == CHART and _digits(element_letters(element)) - _printed_digits(lines):
            return "the chart's values are the model's estimates, as they are not printed"
        if element.category == TABLE:
            cell = misplaced_cell(element, lines)
            if cell:
                return f"the cell {brief(cell)} is printed in another row or column"

    if element.typeset or not element.text:
        return ""
    if (element.confidence or 1) < MIN_CONFIDENCE and element.category not in MARGINS:
        return "the model was unsure of it"
    if draft.transcribes and not draft.recipe.has_layout and _DESCRIPTION.match(element.text):
        return "the model described the page instead of copying it"
    return ""


def _finding_in_formula(formula: Element, lines: Sequence[Line], draft: Draft) -> str:
    """Says how a formula differs from its printed characters, or gives an empty string.

    It compares only what LaTeX writes in one way: digits, Latin letters, and plus and minus.
    """
    assert formula.box
    words = words_in(lines)
    read = Counter(_PLAIN_IN_LATEX.findall(folded(shown_text(element_stretches(formula)))))
    printed = Counter(_PLAIN_IN_LATEX.findall(folded(" ".join(word.text for word in words if word.sound))))
    if printed - read:
        return f"the formula lacks the printed {_sample(sorted(printed - read))}"

    has_other_ink = draft.ink.has_letters_in(formula.box) or not all(word.sound for word in words)
    added = sorted(filter(str.isdigit, read - printed))
    if added and not has_other_ink:
        return f"the formula has {_sample(added)}, which is not printed"
    return ""


def _digits(text: str) -> Counter[str]:
    return Counter(filter(str.isdigit, text))


def _printed_digits(lines: Sequence[Line]) -> Counter[str]:
    return _digits("".join(letters_of(word.text) for word in words_in(lines) if word.sound))


def _difference_in_words(lacking: Sequence[str], added: Sequence[str]) -> str:
    parts = []
    if lacking:
        parts.append(f"lacks the printed words {_sample(lacking)}")
    if added:
        parts.append(f"has {_sample(added)}, which is not printed")
    return f"it {', and '.join(parts)}"


def _sample(words: Sequence[str]) -> str:
    return brief(" ".join(words[:_MAX_NAMED_WORDS]))


def _reply_doubts(draft: Draft, findings: Sequence[str]) -> Iterator[Doubt]:
    """Yields what was wrong with the first replies, unless the page has been made whole since."""
    for reading in draft.first:
        # A reply is mended if its cut-off element was read again or the PDF's words gave the text,
        # provided that no element still has its doubt and no ink is left unread.
        is_cut = reading.unfinished is not None
        still_shows = reading.unfinished is not None and reading.unfinished.message in findings
        was_replaced = is_cut and any(each.doubt for each in reading.elements[-1:])
        is_written_from_print = any(each.typeset for each in draft.elements)
        is_mended = (was_replaced or is_written_from_print) and not still_shows and not draft.unread
        if not is_mended:
            yield from reading.doubts


def _element_doubts(findings: Sequence[str], earlier: Sequence[Doubt]) -> list[Doubt]:
    """Gives one doubt for each finding, with the numbers of the elements that have it."""
    said = {doubt.message for doubt in earlier}
    numbers: dict[str, list[str]] = {}
    for number, finding in enumerate(findings, 1):
        if finding and finding not in said:
            numbers.setdefault(finding, []).append(str(number))
    return [Doubt(Cause.ELEMENT, f"element {', '.join(own)}: {finding}") for finding, own in numbers.items()]


def _unread_doubts(draft: Draft) -> Iterator[Doubt]:
    """Yields the doubts about text that no reading gave, and about second readings that were not made."""
    if draft.unread:
        boxes = ", ".join(str(list(box)) for box in draft.unread[:_MAX_NAMED_BOXES])
        yield Doubt(Cause.UNREAD, f"text at {boxes} could not be read")
    elif not draft.lines and not any(each.text for each in draft.elements):
        yield Doubt(Cause.UNREAD, "the page is not blank, but no text was found on it")
    if draft.is_over_budget:
        yield Doubt(
            Cause.UNREAD,
            f"the page needed more than the {MAX_SECOND_READINGS} second readings that it may have",
        )
    if draft.interruption:
        yield draft.interruption
