"""Puts together the parts of one printed row that a tab or a stretched space has parted."""

import itertools
import re
from collections.abc import Sequence

from fastdeploy_vl.core.elements import Box, size_of
from fastdeploy_vl.documents.reading.captions import is_caption
from fastdeploy_vl.documents.reading.flow import Flow, ends_sentence, is_lone_marker, stands_before
from fastdeploy_vl.documents.reading.lines import Line, lies_in, text_rows

# These number sections, clauses and footnotes, as "2.1.3", "A.4", "§ 7" and "12" do.
_SECTION_NUMBER = re.compile(r"(?:§ ?)?(?:\d{1,3}|[A-Z]|[IVX]{1,5})(?:\.\d{1,2})*\.?|\(?[*†‡]{1,3}\)?")
_MAX_STRETCHED_SPACE = 3.5  # Justified text has wider spaces, in ems, only before a very long word.
_BULLET_REACH = 2.5  # A drawn bullet lies within this many ems before its line,
_MAX_BULLET_SIZE = 0.8  # and is at most this many ems high or wide.


def is_marker(line: Line) -> bool:
    """Tells whether a line is only a bullet, or the number of an item, a section or a caption."""
    if is_caption(line):
        return len(line.words) <= 2
    return is_lone_marker(line) or bool(_SECTION_NUMBER.fullmatch(line.text))


def is_bullet_of(mark: Box, line: Line) -> bool:
    """Tells whether something small that is drawn stands right before a line."""
    left, top, right, bottom = line.box
    reach = round(_BULLET_REACH * line.size)
    before = (
        (right, top, right + reach, bottom) if line.is_right_to_left else (left - reach, top, left, bottom)
    )
    return max(size_of(mark)) <= _MAX_BULLET_SIZE * line.size and lies_in(mark, before)


def with_rows_joined(lines: Sequence[Line], flow: Flow) -> list[Line]:
    """Joins each marker to its text, and the pieces of each justified line."""
    joined = [line for line in lines if line.is_turned]
    for row in text_rows(line for line in lines if not line.is_turned):
        if any(line.is_right_to_left for line in row):
            row.reverse()
        nearest = [find(line) for line in row for find in (flow.line_above, flow.line_below)]
        neighbours = [line for line in nearest if line]
        groups = [[row[0]]]
        for before, line in itertools.pairwise(row):
            is_marked = len(groups[-1]) == 1 and _marks(before, line)
            if is_marked or _is_stretched_space(before, line, neighbours, flow):
                groups[-1].append(line)
            else:
                groups.append([line])
        joined += [_as_one(group) for group in groups]
    return joined


def _marks(marker: Line, line: Line) -> bool:
    is_drawn_with_it = abs(line.order - marker.order) <= 1
    return is_marker(marker) and stands_before(marker, line) and (is_drawn_with_it or is_lone_marker(marker))


def _is_stretched_space(before: Line, line: Line, neighbours: Sequence[Line], flow: Flow) -> bool:
    """`neighbours` are the lines right above and below the row."""
    start = min(before.box[2], line.box[2])
    end = max(before.box[0], line.box[0])
    if abs(line.order - before.order) > 1:
        return False

    # A gutter goes on above and below. A space has text there.
    spanning = [other for other in neighbours if other.box[0] < start and other.box[2] > end]
    if end - start <= _MAX_STRETCHED_SPACE * line.size:
        return bool(spanning)
    # A wider gap might part a label from its value, unless it is in the middle of a sentence.
    upper = flow.line_above(line)
    if upper is None or upper not in spanning:
        return False
    return flow.follows(upper, line) and not ends_sentence(upper) and line.text[0].islower()


def _as_one(parts: Sequence[Line]) -> Line:
    if len(parts) == 1:
        return parts[0]
    # A bullet may be drawn at any time, so the text tells the place in the PDF's order.
    return parts[-1].part(word for part in parts for word in part.words)
