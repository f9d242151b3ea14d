"""Checks a page's first reading against its ink and its PDF words, and says what stays doubtful."""

import re
import statistics
from dataclasses import replace

from fastdeploy_vl.core.elements import FORMULA, MARGINS, PICTURE, Element, area, expand, intersection
from fastdeploy_vl.documents.reading.checks import layout
from fastdeploy_vl.documents.reading.checks.alignment import Alignment, latin_width, plain_letters, repeats
from fastdeploy_vl.documents.reading.checks.draft import Draft
from fastdeploy_vl.documents.reading.checks.ink import extent, long_lines
from fastdeploy_vl.documents.reading.checks.mending import UNSURE
from fastdeploy_vl.documents.records import Cause, Check, Doubt, PageResult

# A reply to a user's prompt counts as a transcription if it has more of the PDF's words than these allow for.
_MIN_AGREED_WORDS = 5
_AGREED_PER_SURPLUS_WORD = 4
_MAX_NAMED_BOXES = 5  # A doubt names this many places of unread text.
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


def is_transcription(draft: Draft) -> bool:
    """Tells whether the reply is meant as the page's words. Under a user's prompt, the PDF must show that."""
    if draft.recipe.transcribes:
        return True
    alignment = draft.aligned()
    agreed = sum(len(each.agreed) for each in alignment.each)
    surplus = sum(each.surplus for each in alignment.each)
    return agreed > _MIN_AGREED_WORDS + _AGREED_PER_SURPLUS_WORD * surplus


def flag_unsure_text(draft: Draft) -> Draft:
    """Flags low-confidence text that the PDF does not confirm."""
    draft.elements = [replace(each, doubt=each.doubt or _unsureness(draft, each)) for each in draft.elements]
    return draft


def flag_descriptions(draft: Draft) -> Draft:
    """Flags a reply that describes the page instead of copying it."""
    draft.elements = [replace(each, doubt=each.doubt or _description(draft, each)) for each in draft.elements]
    return draft


def result_of(draft: Draft) -> PageResult:
    """Turns a draft that has had its passes into the page's result."""
    return PageResult(draft.page.number, draft.page.image.size, draft.elements, _doubts(draft), draft.checks)


def _thinness(draft: Draft, element: Element) -> str:
    """On a scan. A PDF's words tell more exactly."""
    if not (box := element.box) or element.category in (PICTURE, FORMULA) or not draft.recipe.transcribes:
        return ""
    lines = long_lines(draft.lines_in(box), 3)
    if len(lines) < (4 if draft.recipe.has_layout else 8) or len(draft.words_in(box)) > len(lines) / 2:
        return ""
    within = [
        each for each in draft.elements if each.box and area(intersection(each.box, box)) > area(each.box) / 2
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


def drop_invented_text(draft: Draft) -> Draft:
    """Drops text with nothing under it, unless the PDF has it in another place."""
    if not draft.recipe.has_layout:
        return draft
    drawn = "".join(filter(str.isalnum, "".join(word.text for word in draft.page.words))).lower()
    for element in list(draft.elements):
        bare = element.text and element.box and draft.ink.is_bare(expand(element.box, 4))
        if bare and not repeats(plain_letters(element), drawn):
            draft.elements.remove(element)
            draft.checks.append(Check("dropped", element.box, element.text, ""))
    return draft


def add_missed_pictures(draft: Draft) -> Draft:
    """Adds the large shapes that no element touches."""
    if not draft.recipe.has_layout:
        return draft
    for left, top, right, bottom in draft.ink.shapes.tolist():
        box = left, top, right, bottom
        taken = any(area(intersection(box, each.box or box)) for each in draft.elements)
        if not taken and area(box) < area(draft.page.box) / 2:
            draft.insert([Element(PICTURE, "", box)])
    return draft


def _doubts(draft: Draft) -> list[Doubt]:
    """Collects what stays doubtful about the file, the first replies, the elements and the unread ink."""
    doubts = list(draft.page.doubts)
    on_elements = dict.fromkeys(each.doubt for each in draft.elements if each.doubt)
    for read in draft.first:
        ended_in_doubt = any(each.doubt for each in read.elements[-1:])
        gone = read.unfinished and read.unfinished.message not in on_elements
        mended = ended_in_doubt and gone and not draft.unread
        if not mended:
            doubts += read.doubts

    said = {doubt.message for doubt in doubts}
    for message in on_elements:
        if message not in said:
            numbers = [str(number) for number, each in enumerate(draft.elements, 1) if each.doubt == message]
            doubts.append(Doubt(Cause.ELEMENT, f"element {', '.join(numbers)}: {message}"))
    if draft.unread:
        boxes = ", ".join(str(list(box)) for box in draft.unread[:_MAX_NAMED_BOXES])
        doubts.append(Doubt(Cause.UNREAD, f"text at {boxes} could not be read"))
    if draft.interruption:
        doubts.append(draft.interruption)
    return list(dict.fromkeys(doubts))
