"""Writes each stacked fraction as one word, such as `1/2`, and shows how far a root reaches."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box, around, size_of
from fastdeploy_vl.documents.sources.printed import Shift, Word

# These lengths are in ems.
_MAX_GAP = 0.7  # The numerator and the denominator lie this close to the bar.
_MAX_OVERHANG = 0.4  # The bar is at most this much longer at each end than the wider of them.
_MAX_AXIS_OFFSET = 0.3  # The text beside a fraction has its middle this close to the bar's height.
_MAX_SPACE = 0.8  # The next word of a line of prose is this close.
_MAX_DESCENT = 0.28  # Its bottom differs by no more than this.
_MAX_NEIGHBOUR_GAP = 2  # The fraction belongs to a line that comes this close to it.

_MAX_BAR_PIXELS = (
    200  # A longer bar is a table's rule, or belongs to a formula that only the model can write.
)
_MAX_BARS = 500  # A page with more short rules is a drawing.
_LONG_WORD = re.compile(r"[^\W\d_]{4}")
_ONE_TERM = re.compile(r"[\w.,]+")


def with_fractions(words: Sequence[Word], rules: Sequence[Box]) -> list[Word]:
    bars = [rule for rule in rules if size_of(rule)[1] < size_of(rule)[0] <= _MAX_BAR_PIXELS]
    result = list(words)
    if not result or len(bars) > _MAX_BARS:
        return result

    boxes = np.array([word.box for word in result])
    for bar in bars:
        parts = _parts_of(bar, result, boxes)
        if parts:
            result = _with_fraction(result, bar, *parts)
            boxes = np.array([word.box for word in result])
    return _with_radicands_bracketed(result, bars)


def _with_radicands_bracketed(words: list[Word], bars: Sequence[Box]) -> list[Word]:
    """Puts brackets around the terms under a root's bar, if there are several."""
    for index, word in enumerate(words):
        if not word.text.startswith("√"):
            continue
        left, top, _, _ = word.box
        own = [bar for bar in bars if 0 < bar[0] - left < 2 * word.size and abs(bar[1] - top) < word.size / 4]
        end = index + 1
        while (
            own and end < len(words) and words[end].line == word.line and words[end].box[2] <= own[0][2] + 1
        ):
            end += 1
        radicand = "".join(each.text for each in words[index:end]).removeprefix("√")
        if own and radicand and not _ONE_TERM.fullmatch(radicand):
            words[index] = replace(word, text=word.text.replace("√", "√(", 1))
            words[end - 1] = replace(words[end - 1], text=f"{words[end - 1].text})")
    return words


def _parts_of(bar: Box, words: Sequence[Word], boxes: Array) -> tuple[list[Word], list[Word]] | None:
    """Gives the numerator and the denominator, or None if the rule is no fraction's bar."""
    left, top, right, bottom = bar
    overlaps = (boxes[:, 0] < right) & (boxes[:, 2] > left)
    column = [words[index] for index in np.flatnonzero(overlaps).tolist()]
    above = [word for word in column if -1 <= top - word.box[3] <= _MAX_GAP * word.size]
    below = [word for word in column if -1 <= word.box[1] - bottom <= _MAX_GAP * word.size]
    if above:
        # The line before may come close too.
        lowest = max(word.box[3] for word in above)
        above = [word for word in above if lowest - word.box[3] <= _MAX_OVERHANG * word.size]
    if not (above and below) or any(_LONG_WORD.search(word.text) for word in [*above, *below]):
        return None

    size = max(word.size for word in [*above, *below])
    start, _, end, _ = around(word.box for word in [*above, *below])
    if max(abs(start - left), abs(end - right)) > _MAX_OVERHANG * size:
        return None

    # An underlined word has others next to it, and the line below has too.
    gaps = np.maximum(boxes[:, 0] - right, left - boxes[:, 2])
    is_close = ~overlaps & (gaps < _MAX_SPACE * size)
    for index in np.flatnonzero(is_close).tolist():
        if any(_share_a_line(words[index], part[0]) for part in (above, below)):
            return None

    # No row of text is level with the rule above a column's sum.
    offsets = np.abs(boxes[:, 1] + boxes[:, 3] - top - bottom) / 2
    return (above, below) if (~overlaps & (offsets <= _MAX_AXIS_OFFSET * size)).any() else None


def _share_a_line(one: Word, other: Word) -> bool:
    is_level = abs(one.box[3] - other.box[3]) <= _MAX_DESCENT * one.size
    return is_level and one.size == other.size and any(map(str.isalnum, one.text))


def _with_fraction(
    words: Sequence[Word], bar: Box, above: Sequence[Word], below: Sequence[Word]
) -> list[Word]:
    """Replaces the parts by one word, in the line of the text next to it."""
    parts = [*above, *below]
    others = [word for word in words if word not in parts]
    text = f"{_term(above)}/{_term(below)}"
    box = around(word.box for word in parts)
    fraction = replace(
        above[0],
        text=text,
        box=box,
        shift=Shift.NONE,
        attached=False,
        sound=all(word.sound for word in parts),
    )

    def gap_to(word: Word) -> int:
        return max(word.box[0] - bar[2], bar[0] - word.box[2])

    beside = [
        word
        for word in others
        if word.box[1] <= bar[1] <= word.box[3] and gap_to(word) <= _MAX_NEIGHBOUR_GAP * word.size
    ]
    if not beside:
        others.insert(min(words.index(above[0]), len(others)), fraction)
        return others
    neighbour = min(beside, key=gap_to)
    place = others.index(neighbour) + (neighbour.box[0] < bar[0])
    others.insert(place, replace(fraction, line=neighbour.line, size=neighbour.size))
    return others


def _term(words: Sequence[Word]) -> str:
    ordered = sorted(words, key=lambda word: word.box[0])
    text = " ".join(word.text for word in ordered)
    return text if _ONE_TERM.fullmatch(text) else f"({text})"
