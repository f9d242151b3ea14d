"""Lets the model's reading speak against a font whose characters look sound, but are mapped wrongly.

A wrong map and a script that the model cannot read look alike, so every dispute ends in a flag.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from rapidfuzz import fuzz

from fastdeploy_vl.core.elements import CHART, FORMULA, PICTURE
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.reading.draft import Draft, Sheet
from fastdeploy_vl.documents.reading.ink.crops import crop_of, with_margin
from fastdeploy_vl.documents.reading.letters import element_letters, letters_of
from fastdeploy_vl.documents.reading.lines import Line, words_in
from fastdeploy_vl.documents.reading.merging.placing import Placement
from fastdeploy_vl.documents.reading.merging.swaps import wrong_characters
from fastdeploy_vl.documents.records import Cause, Check, Doubt
from fastdeploy_vl.documents.sources.printed import Word

_MIN_FONT_LETTERS = 20  # Fewer letters of a font do not show that its whole map is wrong.
_MAX_FOUND_SHARE = 0.2  # The model has found at most this share of the letters of a disputed font.
# A misreading shares at least this percentage of its letters with the text. By chance, about a third agree.
_MIN_MISREAD_SIMILARITY = 55
_MIN_SAME_SIMILARITY = 85  # Two readings that share this percentage say the same.


def distrust_wrong_fonts(draft: Draft) -> Draft:
    """Takes the words of a wrongly mapped font for unsound, so that the model's reading of them stays."""
    if not draft.lines:
        return draft
    placement = Placement(draft.elements, draft.lines, draft.page, draft.ink)
    wrong: set[Word] = set()
    for swap in wrong_characters(placement):
        words = [word for word in draft.page.words if swap.spoils(word)]
        wrong.update(words)
        if words:
            difference = f"the PDF has {swap.printed!r} where the model reads {swap.read!r}"
            message = f"{difference}, as in {brief(words[0].text)}; the model's reading was taken"
            draft.doubts.append(Doubt(Cause.WORDS, message))
    for lines in _disputed_fonts(placement, draft.lines):
        if _model_overrules(lines, draft):
            wrong.update(words_in(lines))

    if wrong:
        words = [replace(word, sound=False) if word in wrong else word for word in draft.page.words]
        draft.sheet = Sheet(replace(draft.page, printed=replace(draft.page.printed, words=words)))
    return draft


def _disputed_fonts(placement: Placement, lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Yields the lines of each font where the model has read as much text, but hardly the same words."""
    readings: dict[Line, str] = {}
    anywhere = ""
    for index, element in enumerate(placement.elements):
        if element.category not in (FORMULA, PICTURE, CHART):
            own = placement.lines_of(index)
            readings.update(dict.fromkeys(own, placement.matches.unmatched[index]))
            if element.box is None:
                anywhere += placement.matches.unmatched[index]
    readings.update(dict.fromkeys(placement.leftovers, anywhere))

    by_font = defaultdict(list)
    for line in readings:
        [(font, _)] = Counter(word.font for word in line.words).most_common(1)
        by_font[font].append(line)

    for own in by_font.values():
        printed = "".join(line.letters for line in own)
        found = sum(len(letters_of(word.text)) for word in words_in(own) if word in placement.matches.readers)
        read = "".join(dict.fromkeys(readings[line] for line in own))
        # A wrong map may give mostly signs, so those count too, by half.
        length = max(len(printed), sum(len(word.text) for word in words_in(own)) // 2)
        if length < _MIN_FONT_LETTERS or found > _MAX_FOUND_SHARE * length or 2 * len(read) < length:
            continue
        if fuzz.ratio(printed, read) < _MIN_MISREAD_SIMILARITY:
            yield own


def _model_overrules(lines: Sequence[Line], draft: Draft) -> bool:
    """Has the model read the longest line once more. It is believed only if it says the same both times."""
    line = max(lines, key=lambda line: line.width)
    box = with_margin(line.box, line.size, draft.page.box)
    question = draft.recipe.crop_question(draft.page, crop_of(box, np.array([line.box])))
    again = [element for reading in draft.read_again([question]) for element in reading.elements[:1]]
    text = " ".join(element.text for element in again)
    draft.checks.append(Check("second reading", box, "the PDF's text differs from the model's", text))

    letters = "".join(map(element_letters, again))
    if fuzz.ratio(letters, line.letters) >= _MIN_MISREAD_SIMILARITY:
        return False
    first = "".join(map(element_letters, draft.elements))
    is_as_long = 2 * len(letters) > len(line.text.replace(" ", ""))
    overrules = is_as_long and fuzz.partial_ratio(letters, first) >= _MIN_SAME_SIMILARITY
    difference = f"the PDF has {brief(line.text)} where the model reads something else"
    taken = "model's reading" if overrules else "PDF's text"
    message = f"{difference}; in that font the {taken} was taken"
    draft.doubts.append(Doubt(Cause.WORDS, message))
    return overrules
