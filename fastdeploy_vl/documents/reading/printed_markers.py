"""Gives bullets and checkboxes their usual characters, however they are printed."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import Box, area, intersection, size_of
from fastdeploy_vl.documents.reading.lines import EMPTY_BOXES, TICKED_BOXES, Line
from fastdeploy_vl.documents.sources.printed import Checkbox, Printed, Word

_MAX_SKEW = 0.2  # A bullet's or a box's width differs from its height by at most this share.
_MIN_TAB = 0.8  # A bullet is followed by a gap of at least this many ems, which is more than a space.
_MAX_CHECKBOX_GAP = 2.5  # A drawn box belongs to the line that begins within this many ems of it.
_SHAPE_BULLETS = "•●■◆▪"
_SIGNS_IN_DINGBAT_FONTS = set('!"$(),/:;?|§¡')


def with_plain_bullets(words: Sequence[Word]) -> list[Word]:
    """Sets each bullet apart from its text, and names those that their font maps to something else."""
    by_font = defaultdict(list)
    for word in words:
        by_font[word.font].append(word)
    line_starts = {next(group) for _, group in itertools.groupby(words, key=lambda word: word.line)}
    bullets = {
        word for own in by_font.values() if line_starts.issuperset(own) and _are_dingbats(own) for word in own
    }
    bullets |= {
        word
        for word, following in itertools.pairwise(words)
        if word in line_starts and _is_round_bullet(word, following)
    }

    result = []
    for word in words:
        if word in bullets:
            result.append(replace(word, text="•", sound=True, fixed_pitch=False))
        elif word in line_starts and len(word.text) > 1 and word.text[0] in _SHAPE_BULLETS:
            result += [replace(word, text=word.text[0], hyphenated=False), replace(word, text=word.text[1:])]
        else:
            result.append(word)
    return result


def with_checkboxes(lines: Sequence[Line], printed: Printed) -> list[Line]:
    """Puts each box into the line that it stands in or before, or else on a line of its own."""
    result = list(lines)
    for checkbox in [*printed.checkboxes, *_filled_boxes(printed)]:
        _, top, _, bottom = checkbox.box
        sign = (TICKED_BOXES if checkbox.ticked else EMPTY_BOXES)[0]
        near = [index for index, line in enumerate(result) if _belongs_to(checkbox.box, line)]
        if not near:
            result.append(Line([Word(sign, checkbox.box, size=bottom - top)], len(result)))
            continue
        line = result[near[0]]
        place = sum(_comes_before(word.box, checkbox.box, line) for word in line.words)
        box = Word(sign, checkbox.box, size=line.size)
        result[near[0]] = line.part([*line.words[:place], box, *line.words[place:]])
    return result


def _are_dingbats(words: Sequence[Word]) -> bool:
    """Tells whether a font's only glyph is as wide as it is high, though it is mapped to a letter or sign."""
    first = words[0]
    is_letter = len(first.text) == 1 and first.text.isascii() and first.text.isalpha() and not first.italic
    is_repeated = len(words) > 1 and all(word.text == first.text for word in words)
    return is_repeated and (is_letter or first.text in _SIGNS_IN_DINGBAT_FONTS) and _is_square(first.box)


def _is_round_bullet(word: Word, following: Word) -> bool:
    """Tells the typewriter's o that word processors use for the items of a nested list."""
    is_level = following.box[1] < word.box[3] and word.box[1] < following.box[3]
    return (
        word.text == "o"
        and word.fixed_pitch
        and is_level
        and following.box[0] - word.box[2] > _MIN_TAB * word.size
    )


def _filled_boxes(printed: Printed) -> list[Checkbox]:
    """Gives the filled squares that are as large as an empty checkbox beside them. Those are ticked."""
    filled = []
    for shade in filter(_is_square, printed.shades):
        height = size_of(shade)[1]
        if any(area(intersection(shade, checkbox.box)) for checkbox in printed.checkboxes):
            continue
        offsets = (
            max(abs(checkbox.box[1] - shade[1]), abs(checkbox.box[3] - shade[3]))
            for checkbox in printed.checkboxes
        )
        if min(offsets, default=height) <= _MAX_SKEW * height:
            filled.append(Checkbox(shade, ticked=True))
    return filled


def _is_square(box: Box) -> bool:
    width, height = size_of(box)
    return abs(width - height) <= _MAX_SKEW * height


def _belongs_to(box: Box, line: Line) -> bool:
    left, top, right, bottom = box
    reach = _MAX_CHECKBOX_GAP * line.size
    if not top <= line.middle <= bottom:
        return False
    if line.is_right_to_left:
        return line.box[0] < right and left < line.box[2] + reach
    return line.box[0] - reach < right and left < line.box[2]


def _comes_before(one: Box, other: Box, line: Line) -> bool:
    return one[0] > other[0] if line.is_right_to_left else one[0] < other[0]
