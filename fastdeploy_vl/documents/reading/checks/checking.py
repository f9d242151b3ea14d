"""Checks a page's first reading against its ink and its PDF words, and says what stays doubtful."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import FORMULA, MARGINS, PICTURE, Element, area, common, grown
from fastdeploy_vl.documents.reading.checks import layout
from fastdeploy_vl.documents.reading.checks.alignment import Alignment, latin_width, plain_letters, repeats
from fastdeploy_vl.documents.reading.checks.draft import Draft
from fastdeploy_vl.documents.reading.checks.ink import extent, long_lines
from fastdeploy_vl.documents.reading.checks.mending import UNSURE, mend
from fastdeploy_vl.documents.reading.checks.rereading import Rereading
from fastdeploy_vl.documents.reading.checks.uncovered import LEAST_EXTENT, Block, margin_of
from fastdeploy_vl.documents.records import Check, Reading

_DESCRIBING = re.compile(
    r"Th(e|is) (text (on|in) th(e|is) )?(page|image) (is|contains|shows|reads|appears)\b"
)


def judge(draft: Draft) -> float:
    """Marks the first doubts. Returns the share of lines in sound elements, times their confidence."""
    lines = draft.ink.lines
    if draft.recipe.boxes_in_pixels and len(draft.first) == 1:
        draft.elements, scale = layout.fitted_to_ink(draft.elements, lines, draft.page.box)
        draft.checks += [Check("boxes scaled", None, "", str(scale))] * (scale != 1)
    draft.elements = [
        replace(each, doubt=each.doubt or _thinness(draft, each) or _paraphrase(draft, each))
        for each in draft.elements
    ]
    sound = [each for each in draft.elements if each.text and not each.doubt]
    covered = lines[layout.covered(lines, [each.box or draft.page.box for each in sound])]
    known = [each.confidence for each in sound if each.confidence is not None]
    return extent(covered) / max(extent(lines), 1) * statistics.fmean(known or [1])


def finished(draft: Draft) -> Reading:
    """Of a draft that has been judged."""
    unread: list[Block] = []
    if draft.recipe.transcribes or _looks_like_a_transcription(draft.aligned()):
        _drop_invented(draft)
        unread = Rereading(draft).run()
        _add_pictures(draft)
        mend(draft)
    draft.elements = [
        replace(each, doubt=each.doubt or _unsureness(draft, each) or _description(draft, each))
        for each in draft.elements
    ]
    problems, interrupted = _problems(draft, unread), bool(draft.interruption)
    return Reading(draft.page.image.size, draft.elements, problems, draft.checks, interrupted=interrupted)


def _looks_like_a_transcription(alignment: Alignment) -> bool:
    agreed, surplus = (
        sum(len(each.agreed) for each in alignment.each),
        sum(each.surplus for each in alignment.each),
    )
    return agreed > 5 + 4 * surplus


def _thinness(draft: Draft, element: Element) -> str:
    """On a scan. A PDF's words tell more exactly."""
    if not (box := element.box) or element.category in (PICTURE, FORMULA) or not draft.recipe.transcribes:
        return ""
    lines = long_lines(draft.lines_in(box), 3)
    if len(lines) < (4 if draft.recipe.has_layout else 8) or len(draft.words_in(box)) > len(lines) / 2:
        return ""
    within = [
        each for each in draft.elements if each.box and area(common(each.box, box)) > area(each.box) / 2
    ]
    least = draft.least_density(element) * extent(lines) - 20
    return "it has far less text than ink" if sum(map(latin_width, within)) < least else ""


def _paraphrase(draft: Draft, element: Element) -> str:
    """A chat model may describe a page instead. A wrong character map would differ too, but not in length."""
    words = draft.words_in(element.box) if element.box and len(draft.elements) == 1 else []
    if draft.recipe.has_layout or not draft.recipe.transcribes or len(words) < 20:
        return ""
    letters = sum(character.isalnum() for word in words for character in word.text)
    few = len(draft.aligned().each[0].agreed) < len(words) / 2 and len(plain_letters(element)) < 0.8 * letters
    return "it has few of the PDF's words" if few else ""


def _unsureness(draft: Draft, element: Element) -> str:
    """Unless the PDF's words bear it out."""
    if (element.confidence or 1) >= UNSURE or not element.text or element.category in MARGINS:
        return ""
    [aligned] = Alignment([element], draft.words_in(element.box or draft.page.box)).each
    return "" if len(aligned.agreed) > 4 * aligned.surplus else "the model was unsure of it"


def _description(draft: Draft, element: Element) -> str:
    """By its opening words, unless they are the PDF's."""
    if (
        draft.recipe.has_layout
        or not draft.recipe.transcribes
        or not (opening := _DESCRIBING.match(element.text))
    ):
        return ""
    printed = " ".join(word.text for word in draft.page.words)
    return "" if opening[0] in printed else "the model described the page instead of copying it"


def _drop_invented(draft: Draft) -> None:
    """Text with nothing under it, unless the PDF has it in another place."""
    drawn = "".join(filter(str.isalnum, "".join(word.text for word in draft.page.words))).lower()
    for element in draft.elements[:] if draft.recipe.has_layout else ():
        bare = element.text and element.box and draft.ink.is_bare(grown(element.box, 4))
        if bare and not repeats(plain_letters(element), drawn):
            draft.elements.remove(element)
            draft.checks.append(Check("dropped", element.box, element.text, ""))


def _add_pictures(draft: Draft) -> None:
    for left, top, right, bottom in draft.ink.shapes.tolist() if draft.recipe.has_layout else ():
        box = left, top, right, bottom
        taken = any(area(common(box, each.box or box)) for each in draft.elements)
        if not taken and area(box) < area(draft.page.box) / 2:
            draft.insert([Element(PICTURE, "", box)])


def _problems(draft: Draft, unread: Sequence[Block]) -> list[str]:
    missed = [
        block.box
        for block in unread
        if (block.has_words or extent(block.lines) >= 2 * LEAST_EXTENT) and not margin_of(draft, block)
    ]
    problems, doubts = [*draft.page.problems], dict.fromkeys(each.doubt for each in draft.elements)
    for read in draft.first:
        ended_in_doubt = read.problem and any(each.doubt for each in read.elements[-1:])
        mended = ended_in_doubt and not missed and read.problem not in doubts
        problems += [] if mended else [read.problem, *read.flaws]
    for doubt in [doubt for doubt in doubts if doubt and doubt not in problems]:
        numbers = [str(number) for number, each in enumerate(draft.elements, 1) if each.doubt == doubt]
        problems.append(f"element {', '.join(numbers)}: {doubt}")
    if missed:
        problems.append(f"text at {', '.join(str(list(box)) for box in missed[:5])} could not be read")
    return list(dict.fromkeys(filter(None, [*problems, draft.interruption])))
