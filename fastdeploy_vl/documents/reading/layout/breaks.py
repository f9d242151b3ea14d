"""Cuts a run of evenly spaced lines into paragraphs, by their indents and by the room at their ends.

A run is a group of lines from `Flow.runs`: they stand under each other in one font size. A line wraps if it
ends for lack of room. If it ends with room to spare, its author ended it.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from fastdeploy_vl.core.elements import Box, size_of
from fastdeploy_vl.documents.reading.flow import ENUMERATOR, Flow, ends_sentence, has_bullet
from fastdeploy_vl.documents.reading.letters import UNSPACED
from fastdeploy_vl.documents.reading.lines import Line, box_of, shared_width
from fastdeploy_vl.documents.reading.merging.spelling import MAX_ADDRESS_WIDTH
from fastdeploy_vl.documents.sources.printed import Shift

# These lengths are in ems.
_MIN_SPARE_ROOM = 2.5  # With more room than this after the next line's first word, a line did not wrap.
_MIN_INDENT = 0.7
_MAX_CENTRING_ERROR = 0.6
_MAX_HEADING_PITCH = 1.7  # The lines of one heading are at most this far apart.
_COLUMN_REACH = 8  # The lines within this distance above and below show how wide a column is.
_MAX_EDGE_OFFSET = 4  # They begin within this distance of the run.

_MIN_WRAPPED_LINES = 4  # A run with this many lines may show its column's width.
_MIN_JUSTIFIED_LINES = 3
_MIN_TITLE_SIZE = 1.15  # A title has this many times the size of the body's type.
_DASHES = ("\u2013", "\u2014")
_ENDS_IN_HYPHEN = re.compile(r"\w-$")
_UNSPACED = re.compile(f"[{UNSPACED}]")


class Breaks:
    """Finds the ends of paragraphs on one page."""

    def __init__(
        self, lines: Sequence[Line], flow: Flow, body_size: float, bulleted: Collection[Line]
    ) -> None:
        """The `bulleted` lines have a drawn bullet before them."""
        self._lines = lines
        self._flow = flow
        self._body_size = body_size
        self._bulleted = bulleted

    def paragraphs_in(self, run: Sequence[Line]) -> Iterator[list[Line]]:
        column = self._column_of(run)
        is_justified = _is_justified(run)
        paragraph = [run[0]]
        for line in run[1:]:
            if self._begins_paragraph(line, paragraph, column, is_justified):
                yield paragraph
                paragraph = []
            paragraph.append(line)
        yield paragraph

    def _column_of(self, run: Sequence[Line]) -> Box:
        """Gives a box as wide as the run's column. A run of short lines does not show that by itself."""
        box = box_of(run)
        has_wrapped_line = any(line.text[0].islower() for line in run[1:])
        if len(run) >= _MIN_WRAPPED_LINES and (has_wrapped_line or _is_justified(run)):
            return box
        size = run[0].size
        edge = 2 if run[0].is_right_to_left else 0
        nearby = [
            line
            for line in self._lines
            if box[1] - _COLUMN_REACH * size < line.middle < box[3] + _COLUMN_REACH * size
            and abs(line.box[edge] - box[edge]) < _MAX_EDGE_OFFSET * size
            and shared_width(line.box, box) > 0
        ]
        return box_of([*run, *nearby])

    def _begins_paragraph(self, line: Line, above: Sequence[Line], column: Box, is_justified: bool) -> bool:
        """Tells whether a line begins a new paragraph. `above` has the lines of the paragraph so far."""
        upper = above[-1]
        if line in self._bulleted:
            return True
        if _ENDS_IN_HYPHEN.search(upper.text) or self._flow.breaks_off(upper, line):
            return False
        if self._is_dash_in_sentence(line, above):
            return False
        if line.middle < upper.box[3]:
            return False  # It stands beside the large initial of the line above.
        ends_early = _spare_room(upper, line, column) > _MIN_SPARE_ROOM
        has_list_marker = has_bullet(line) or bool(ENUMERATOR.fullmatch(line.words[0].text))
        indent = _indent(line, upper)

        if line.words[0].shift is Shift.RAISED and (
            ends_sentence(upper) or ends_early or indent < -_MIN_INDENT
        ):
            return True  # This is the next footnote.
        if line.text[0].islower() and not (has_list_marker or ends_sentence(upper) or ends_early):
            return False
        if upper.is_bold and line.baseline - upper.baseline > _MAX_HEADING_PITCH * line.size:
            return True
        if _are_centred(upper, line) and not is_justified:
            return not self._is_title_wrapped(upper, line)

        if len(above) == 1 and indent > _MIN_INDENT and not (ends_early or has_list_marker):
            # The first line hangs out, as in a list or a bibliography, unless it was a whole paragraph.
            return upper.is_bold != line.is_bold or (ends_sentence(upper) and self._is_indented_alone(line))
        is_hanging = len(above) > 1 and _indent(upper, above[0]) > _MIN_INDENT
        if is_hanging and indent < -_MIN_INDENT and ends_sentence(upper):
            return True  # The next such entry begins.
        if not self._flow.goes_on(upper, line):
            return True
        if line.text[0].islower() or _are_lines_of_address(upper, line):
            return False
        return ends_early and not self._wraps_beside_figure(upper, line)

    def _is_dash_in_sentence(self, line: Line, above: Sequence[Line]) -> bool:
        """Tells whether a dash begins a line only because a sentence wraps there, and is no list's bullet."""
        upper = above[-1]
        if line.words[0].text not in _DASHES or has_bullet(above[0]) or _indent(line, upper) > _MIN_INDENT:
            return False
        below = self._flow.line_below(line)
        if below and has_bullet(below):
            return False
        return upper.text[-1].isalnum() and self._flow.is_full(upper, line)

    def _wraps_beside_figure(self, upper: Line, lower: Line) -> bool:
        """Tells whether a line is short only because its column narrows. Its neighbours wrap as early."""
        below = self._flow.line_below(lower)
        is_among_wrapped = upper.text[0].islower() or (below is not None and below.text[0].islower())
        return is_among_wrapped and upper.text[-1].islower() and self._flow.is_full(upper, lower)

    def _is_title_wrapped(self, upper: Line, lower: Line) -> bool:
        """Tells whether two centred lines are one text. A title is broken by sense, and not by room."""
        if (
            upper.is_bold != lower.is_bold
            or ends_sentence(upper)
            or upper.text.isupper() != lower.text.isupper()
        ):
            return False
        return lower.text[0].islower() or upper.is_bold or upper.size >= _MIN_TITLE_SIZE * self._body_size

    def _is_indented_alone(self, line: Line) -> bool:
        """Tells whether the sentence of an indented line goes on further out, as in a paragraph of prose."""
        lower = self._flow.line_below(line)
        if lower is None or not self._flow.follows(line, lower):
            return False
        return _indent(line, lower) > _MIN_INDENT and not ends_sentence(line)


def _indent(line: Line, other: Line) -> float:
    """Gives by how many ems a line begins further in than another."""
    pixels = other.box[2] - line.box[2] if line.is_right_to_left else line.box[0] - other.box[0]
    return pixels / line.size


def _spare_room(upper: Line, lower: Line, column: Box) -> float:
    """Gives how many ems would be left on a line if the next one's first word stood on it."""
    room = upper.box[0] - column[0] if upper.is_right_to_left else column[2] - upper.box[2]
    can_break_anywhere = _UNSPACED.search(lower.words[0].text)
    needed = lower.size if can_break_anywhere else size_of(lower.words[0].box)[0]
    return (room - needed) / upper.size


def _is_justified(run: Sequence[Line]) -> bool:
    """Tells whether several lines fill a run's whole width."""
    width, _ = size_of(box_of(run))
    return sum(width - line.width < line.size / 2 for line in run) >= _MIN_JUSTIFIED_LINES


def _are_centred(upper: Line, lower: Line) -> bool:
    left = lower.box[0] - upper.box[0]
    right = upper.box[2] - lower.box[2]
    return abs(left) > _MIN_INDENT * lower.size and abs(left - right) < _MAX_CENTRING_ERROR * lower.size


def _are_lines_of_address(upper: Line, lower: Line) -> bool:
    """Tells whether two lines are short like those of a postal address, and so keep their line break."""
    is_short = max(upper.width, lower.width) < MAX_ADDRESS_WIDTH * lower.size
    is_spaced = not _UNSPACED.search(upper.text + lower.text)
    return is_short and is_spaced and upper.text[-1].isalnum() and not upper.is_bold
