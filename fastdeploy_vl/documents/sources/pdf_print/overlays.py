"""Finds the print that is no part of a page's text: watermarks, and the numbers of lines in a margin."""

import bisect
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from fastdeploy_vl.core.elements import Box
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph
from fastdeploy_vl.documents.sources.printed import Shift, Word

# Type is large if it is this many times the size of the text that it crosses.
_MIN_LARGE_RATIO = 2
# Faint diagonal type of this many points is a watermark even if it crosses no text. A label is smaller.
_MIN_LONE_WATERMARK_POINTS = 28

_MAX_NUMBER_DIGITS = 5
_STEPS = (1, 2, 5, 10)  # Every line has a number, or every second, fifth or tenth one.
_MIN_NUMBERS_OF_EVERY_LINE = 8  # Fewer numbers than this are more likely a list's.
_MIN_NUMBERS_OF_SOME_LINES = 3
# These lengths are in ems of the numbers.
_MAX_MISALIGNMENT = 0.4
_MIN_MARGIN_GAP = 0.5
_MAX_PITCH = 3.2  # Double spacing is less than this from line to line.
_MIN_PROSE_WIDTH = 12
_MAX_ROW_OFFSET = 0.6
# At least this share of the rows beside the numbers is one stretch of text. A table's rows have several.
_MIN_PROSE_SHARE = 0.6
# In prose, at least this share of the lines goes on with a sentence that the line before left open.
_MIN_RUN_ON_SHARE = 0.3
# In prose, at least this share of the lines reaches this share of the widest one. A list's items do not.
_MIN_FULL_SHARE = 0.4
_MIN_FULL_WIDTH = 0.8
# Pleading paper numbers lines that are empty too. This share of such numbers shows that they label nothing.
_MIN_EMPTY_SHARE = 0.15


def find_watermarks(
    glyphs: list[Glyph], overlapping: list[tuple[Glyph, Glyph]], pixels_per_point: float
) -> set[Glyph]:
    """Gives the glyphs of each style that lies across other text, and is two of large, faint and diagonal."""
    styles = set()
    for pair in overlapping:
        for glyph, other in (pair, pair[::-1]):
            is_large = glyph.size >= _MIN_LARGE_RATIO * other.size
            is_diagonal = glyph.run.is_diagonal and not other.run.is_diagonal
            # One of these signs is not enough: a chart's slanted label may touch another label.
            if sum((is_large, is_diagonal, glyph.run.is_faint)) >= 2:
                styles.add(_style_of(glyph))

    min_lone_size = _MIN_LONE_WATERMARK_POINTS * pixels_per_point
    styles |= {
        _style_of(glyph)
        for glyph in glyphs
        if glyph.size >= min_lone_size and glyph.run.is_diagonal and glyph.run.is_faint
    }
    return {glyph for glyph in glyphs if _style_of(glyph) in styles} if styles else set()


def _style_of(glyph: Glyph) -> tuple[object, ...]:
    return glyph.run.font.name, round(glyph.size), glyph.run.degrees, glyph.run.brightness


def split_off_line_numbers(words: list[Word], rules: Sequence[Box]) -> tuple[list[Word], list[Word]]:
    """Gives a page's words without the line numbers in its margins, and those numbers."""
    numbers: set[Word] = set()
    for margin in _margins(words):
        others = [word for word in words if word.turn == 0 and word not in margin]
        column = sorted(margin, key=lambda word: word.box[3])
        if _numbers_lines(column, others, rules):
            numbers |= margin
    if not numbers:
        return words, []

    text: list[Word] = []
    for word in words:
        if word not in numbers:
            begins_line = not text or text[-1].line != word.line
            text.append(replace(word, attached=False) if begins_line else word)
    return text, [replace(word, shift=Shift.NONE) for word in words if word in numbers]


def _is_number(word: Word) -> bool:
    return word.text.isascii() and word.text.isdigit() and len(word.text) <= _MAX_NUMBER_DIGITS


def _margins(words: list[Word]) -> list[set[Word]]:
    """Gives the leftmost and the rightmost column of bare numbers, if no text lies farther out."""
    upright = [word for word in words if word.turn == 0]
    numbers = [word for word in upright if _is_number(word)]
    if len(numbers) < _MIN_NUMBERS_OF_SOME_LINES:
        return []

    leftmost = min(numbers, key=lambda word: word.box[0])
    rightmost = max(numbers, key=lambda word: word.box[2])
    margins = []
    for outermost in (leftmost, rightmost):
        slack = _MAX_MISALIGNMENT * outermost.size
        column = {
            word
            for word in numbers
            if word.box[0] < outermost.box[2] + slack and word.box[2] > outermost.box[0] - slack
        }
        lefts, tops, rights, bottoms = zip(*(word.box for word in column), strict=True)
        top, bottom = min(tops), max(bottoms)
        beside = [
            word for word in upright if word not in column and top < word.box[3] and word.box[1] < bottom
        ]
        if not beside:
            continue
        if outermost is leftmost:
            gap = min(word.box[0] for word in beside) - max(rights)
        else:
            gap = min(lefts) - max(word.box[2] for word in beside)
        if gap >= _MIN_MARGIN_GAP * outermost.size:
            margins.append(column)
    return margins


def _numbers_lines(column: list[Word], others: list[Word], rules: Sequence[Box]) -> bool:
    """Tells whether a column of numbers counts the lines beside it, rather than items or a table's rows."""
    if len(column) < _MIN_NUMBERS_OF_SOME_LINES:
        return False
    steps = {int(after.text) - int(before.text) for before, after in pairwise(column)}
    step = steps.pop()
    if steps or step not in _STEPS or (step == 1 and len(column) < _MIN_NUMBERS_OF_EVERY_LINE):
        return False
    size = column[0].size
    pitch = statistics.median(after.box[3] - before.box[3] for before, after in pairwise(column)) / step
    if not size * _MAX_ROW_OFFSET < pitch < size * _MAX_PITCH or _is_ruled(column, rules):
        return False

    rows = _rows(others, column[0].box[1], column[-1].box[3])
    if step > 1:
        # A table of contents may count in fives by chance, but not with as many lines in between.
        numbered_count = step * (len(column) - 1) + 1
        return len(rows) > max(len(column), numbered_count / 2) and _is_prose(rows)

    middles = [_middle(row[0]) for row in rows]
    empty_count = 0
    for number in column:
        nearest = bisect.bisect(middles, _middle(number) - _MAX_ROW_OFFSET * size)
        empty_count += nearest == len(middles) or middles[nearest] > _middle(number) + _MAX_ROW_OFFSET * size
    if empty_count >= _MIN_EMPTY_SHARE * len(column) and _is_evenly_spaced(column, pitch):
        return True
    # An item of a list may take several lines, but a numbered line is one.
    return len(rows) - len(column) < _MIN_RUN_ON_SHARE * len(column) and _is_prose(rows)


def _middle(word: Word) -> float:
    return (word.box[1] + word.box[3]) / 2


def _is_evenly_spaced(column: list[Word], pitch: float) -> bool:
    slack = _MAX_MISALIGNMENT * column[0].size
    return all(abs(after.box[3] - before.box[3] - pitch) < slack for before, after in pairwise(column))


def _is_ruled(column: list[Word], rules: Sequence[Box]) -> bool:
    """Tells whether level rules pass between many of the numbers, as they do in a table."""
    left, top, right, _ = column[0].box
    bottom = column[-1].box[3]
    crossing = [rule for rule in rules if rule[0] <= left and rule[2] >= right and top < rule[1] < bottom]
    return 2 * len(crossing) >= len(column) - 1


def _rows(words: list[Word], top: int, bottom: int) -> list[list[Word]]:
    """Gives the words between two heights, as rows from top to bottom."""
    lines: dict[int, list[Word]] = defaultdict(list)
    for word in words:
        lines[word.line].append(word)
    rows: list[list[Word]] = []
    for line in sorted(lines.values(), key=lambda line: _middle(line[0])):
        first = line[0]
        if first.box[3] <= top or first.box[1] >= bottom:
            continue
        if rows and _middle(first) - _middle(rows[-1][0]) < _MAX_ROW_OFFSET * first.size:
            rows[-1] += line
        else:
            rows.append(list(line))
    return rows


def _is_prose(rows: list[list[Word]]) -> bool:
    """Tells whether rows are the lines of paragraphs: wide, mostly full, and with sentences that run on."""
    if len(rows) < 2:
        return False
    widths = [_widest_stretch(row) for row in rows]
    widest = max(widths)
    full_count = sum(width >= _MIN_FULL_WIDTH * widest for width in widths)
    # Two columns of prose make two stretches in a row.
    plain_count = sum(len({word.line for word in row}) <= 2 for row in rows)
    run_on_count = sum(not (row[0].text[0].isupper() or row[0].text[0].isdigit()) for row in rows)
    return (
        widest >= _MIN_PROSE_WIDTH * rows[0][0].size
        and full_count >= _MIN_FULL_SHARE * len(rows)
        and plain_count >= _MIN_PROSE_SHARE * len(rows)
        and run_on_count >= _MIN_RUN_ON_SHARE * len(rows)
    )


def _widest_stretch(row: list[Word]) -> int:
    """Gives the width of the widest printed line in a row."""
    boxes_by_line: dict[int, list[Box]] = defaultdict(list)
    for word in row:
        boxes_by_line[word.line].append(word.box)
    return max(
        max(box[2] for box in boxes) - min(box[0] for box in boxes) for boxes in boxes_by_line.values()
    )
