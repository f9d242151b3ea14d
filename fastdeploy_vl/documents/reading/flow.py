"""Finds the paragraphs among a PDF's lines, by their spacing, indents and punctuation.

Three tests compare a line with the one below it. `follows` looks only at position and font size. `goes_on`
also looks for signs of a paragraph's end. `breaks_off` looks for an unfinished sentence, whatever the
spacing.
"""

import bisect
import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from fastdeploy_vl.core.elements import size_of
from fastdeploy_vl.documents.reading.letters import UNSPACED
from fastdeploy_vl.documents.reading.lines import (
    BULLETS,
    EMPTY_BOXES,
    TICKED_BOXES,
    Line,
    are_level,
    shared_width,
    text_rows,
)

# A pitch is the distance from one baseline to the next, in ems.
_MAX_PITCH = 2.8  # Double spacing stays below this.
_ORDINARY_PITCH = 1.25  # This is assumed where a page has no wider spacing of its own.
_PITCH_TOLERANCE = 0.3  # A paragraph's lines may stand this much further apart than is usual on the page.
_MIN_PITCHES = 5  # Fewer pairs of lines in one size do not show their own usual spacing.
_SIZE_TOLERANCE = 0.12  # Its type may vary by this share.
_MIN_PROSE_WIDTH = 15  # A line of this many ems is running text, and no label or cell.
_MAX_VALUE_WIDTH = 18  # A wider line after a label, in ems, is the next column's prose.
_MIN_INDENT = 0.8  # A first line is indented by at least this many ems.
_MAX_FORM_LINES = 8  # More lines than this between a label and its value, as drawn, are a whole column.
_MAX_MARKER_GAP = 5  # A list's marker stands at most this many ems before its text.

# This matches the number of a list's item, such as "1.", "(a)", "iv)" or "[12]".
ENUMERATOR = re.compile(r"\(?(?:\d{1,3}|[a-zA-Z]|[ivxIVX]{2,5})[.)]|\[\d{1,3}\]")
_SENTENCE_END = re.compile(r"[.!?:。！？：؟।][\"'”’»)\]]*$")  # noqa: RUF001
_UNSPACED_START = re.compile(f"[{UNSPACED}]")


class Flow:
    """Knows each line's neighbours on one page, and the page's usual line spacing."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._above = _lines_above(lines)
        self._below = {upper: lower for lower, upper in reversed(self._above.items())}
        self._left_of = _left_neighbours(lines)
        self._by_order = {line.order: line for line in lines}
        pitches_by_size = defaultdict(list)
        for lower, upper in self._above.items():
            if upper.width >= _MIN_PROSE_WIDTH * upper.size and _have_one_size(upper, lower):
                pitches_by_size[round(upper.size)].append(_pitch(upper, lower))
        self._page_pitch = _usual_pitch(list(itertools.chain.from_iterable(pitches_by_size.values())))
        # Footnotes and quotations are often set tighter than the body.
        self._usual_pitches = {
            size: _usual_pitch(pitches)
            for size, pitches in pitches_by_size.items()
            if len(pitches) >= _MIN_PITCHES
        }

    def line_above(self, line: Line) -> Line | None:
        return self._above.get(line)

    def line_below(self, line: Line) -> Line | None:
        return self._below.get(line)

    def paragraphs(self, lines: Sequence[Line]) -> list[list[Line]]:
        """Groups some of the page's lines into paragraphs, in the order in which the PDF draws them."""
        return _joined_across_columns(self.column_paragraphs(lines))

    def column_paragraphs(self, lines: Sequence[Line]) -> list[list[Line]]:
        """Groups lines into paragraphs, and ends each paragraph at its column's foot."""
        return self._chains(lines, self.goes_on)

    def runs(self, lines: Sequence[Line]) -> list[list[Line]]:
        """Groups the lines that stand under each other in one size, with no blank line between them."""

        def are_linked(upper: Line, lower: Line) -> bool:
            return self.follows(upper, lower) or self.breaks_off(upper, lower)

        return self._chains(lines, are_linked)

    def breaks_off(self, upper: Line, lower: Line) -> bool:
        """Tells whether a sentence fills one line and goes on in the next, however far apart they are."""
        is_prose = upper.width >= _MIN_PROSE_WIDTH * upper.size and _have_one_size(upper, lower)
        is_unfinished = upper.text[-1].isalnum() or upper.text[-1] == "," or upper.words[-1].hyphenated
        goes_on = lower.text[0].islower() and not ENUMERATOR.fullmatch(lower.words[0].text)
        return is_prose and is_unfinished and goes_on and self.is_full(upper, lower)

    def _chains(self, lines: Sequence[Line], are_linked: Callable[[Line, Line], bool]) -> list[list[Line]]:
        """Groups lines so that each joins the line above it if `are_linked(upper, lower)` is true."""
        chains = []
        ending_in: dict[Line, list[Line]] = {}  # This gives each chain by its last line so far.
        for line in sorted(lines, key=lambda line: line.baseline):
            upper = self._above.get(line)
            if upper and upper in ending_in and are_linked(upper, line):
                chain = ending_in.pop(upper)
            else:
                chain = []
                chains.append(chain)
            chain.append(line)
            ending_in[line] = chain
        return sorted(chains, key=lambda chain: chain[0].order)

    def follows(self, upper: Line, lower: Line) -> bool:
        """Tells whether one line stands under another, in the same size and at the page's usual spacing."""
        if shared_width(upper.box, lower.box) <= 0 or not _have_one_size(upper, lower):
            return False
        return 0 < _pitch(upper, lower) <= self._max_pitch(upper)

    def stands_apart(self, upper: Line, lower: Line) -> bool:
        """Tells whether a blank line, or as much space, lies between two lines of one column."""
        return shared_width(upper.box, lower.box) > 0 and _pitch(upper, lower) > self._max_pitch(upper) + 1

    def goes_on(self, upper: Line, lower: Line) -> bool:
        """Tells whether `lower` continues the paragraph of `upper`."""
        if not self.follows(upper, lower) or has_bullet(lower):
            return False
        if self.label_or_choice_before(lower) or (upper.text.endswith(":") and lower.text.endswith(":")):
            return False  # These are the values of a form, or its labels.
        is_full = self.is_full(upper, lower)
        if upper.is_bold != lower.is_bold:
            # A heading ends here, unless bold type merely runs over the end of a line.
            return is_full and upper.words[-1].bold == lower.words[0].bold
        if ENUMERATOR.fullmatch(lower.words[0].text):
            return is_full and not ends_sentence(upper) and not _is_indented(upper, lower)
        if ends_sentence(upper):
            return is_full and not _is_indented(lower, upper)
        return True

    def line_that_wraps_into(self, line: Line) -> Line | None:
        """Gives the line whose sentence plainly goes on in this one, for lack of room."""
        drawn_before = self._by_order.get(line.order - 1)
        if drawn_before and drawn_before.words[-1].hyphenated and line.text[0].islower():
            return drawn_before if _have_one_size(drawn_before, line) else None

        upper = self._above.get(line)
        if upper is None or upper.width < _MIN_PROSE_WIDTH * upper.size or ends_sentence(upper):
            return None
        is_unfinished = upper.words[-1].hyphenated or line.text[0].islower() or line.text[0].isdigit()
        return upper if is_unfinished and self.goes_on(upper, line) and self.is_full(upper, line) else None

    def label_or_choice_before(self, line: Line) -> Line | None:
        """Gives the line that a value or a checkbox stands right after, as in a form."""
        before = self._left_of.get(line)
        if before is None or line.text.endswith(":"):
            return None
        upper = self._above.get(line)
        follows_prose = (
            upper and upper.order == line.order - 1 and upper.width >= _MAX_VALUE_WIDTH * upper.size
        )
        if follows_prose and abs(before.order - line.order) > _MAX_FORM_LINES:
            return None  # It is the last line of a paragraph in the next column.
        is_choice = line.words[0].text in set(EMPTY_BOXES + TICKED_BOXES) and stands_before(before, line)
        is_label = (
            before.text.endswith(":")
            and max(before.width, line.box[0] - before.box[2]) < _MIN_PROSE_WIDTH * line.size
        )
        return before if is_choice or (is_label and line.width < _MAX_VALUE_WIDTH * line.size) else None

    def is_full(self, upper: Line, lower: Line) -> bool:
        """Tells whether the next line's first word would not have fitted on this one."""
        neighbours = [upper, lower, self._above.get(upper, upper)]
        if upper.is_right_to_left:
            room = upper.box[0] - min(line.box[0] for line in neighbours)
        else:
            room = max(line.box[2] for line in neighbours) - upper.box[2]
        can_break_anywhere = _UNSPACED_START.match(lower.text)
        needed = lower.size if can_break_anywhere else size_of(lower.words[0].box)[0]
        return room < needed + upper.size

    def _max_pitch(self, line: Line) -> float:
        """Gives the largest pitch, in ems, at which a paragraph can continue below this line."""
        return self._usual_pitches.get(round(line.size), self._page_pitch) + _PITCH_TOLERANCE


def has_bullet(line: Line) -> bool:
    """Tells whether a line begins with a bullet or a checkbox."""
    first = line.words[0].text
    if len(line.words) > 1 and line.words[1].attached and first in "*-":
        return False  # No space follows the sign, so it is a part of the text.
    return len(first) == 1 and first in BULLETS + EMPTY_BOXES + TICKED_BOXES


def is_lone_marker(line: Line) -> bool:
    """Tells whether a line is only a list's bullet or number, which a wide gap parts from its text."""
    return len(line.words) == 1 and (has_bullet(line) or bool(ENUMERATOR.fullmatch(line.text)))


def stands_before(marker: Line, line: Line) -> bool:
    """Tells whether a list's marker is in a line's row, shortly before the line's start."""
    gap = marker.box[0] - line.box[2] if line.is_right_to_left else line.box[0] - marker.box[2]
    return 0 <= gap <= _MAX_MARKER_GAP * line.size and are_level(marker, line)


def ends_sentence(line: Line) -> bool:
    return bool(_SENTENCE_END.search(line.text))


def _joined_across_columns(paragraphs: Sequence[list[Line]]) -> list[list[Line]]:
    """Joins the halves of a sentence that the PDF draws at one column's foot and the next one's head."""
    joined: list[list[Line]] = []
    for paragraph in paragraphs:
        last = joined[-1][-1] if joined else None
        first = paragraph[0]
        if (
            last
            and first.baseline < last.baseline
            and shared_width(last.box, first.box) <= 0
            and _reads_on(last, first)
        ):
            joined[-1] += paragraph
        else:
            joined.append(paragraph)
    return joined


def _reads_on(last: Line, first: Line) -> bool:
    """Tells whether `last` leaves a sentence of prose unfinished, and `first` begins in lower case."""
    is_prose = last.width >= _MIN_PROSE_WIDTH * last.size and _have_one_size(last, first)
    return is_prose and not ends_sentence(last) and first.text[0].islower()


def _is_indented(line: Line, other: Line) -> bool:
    """Tells whether `line` is clearly indented relative to `other`."""
    indent = other.box[2] - line.box[2] if line.is_right_to_left else line.box[0] - other.box[0]
    return indent > _MIN_INDENT * line.size


def _have_one_size(one: Line, other: Line) -> bool:
    return abs(one.size - other.size) <= _SIZE_TOLERANCE * max(one.size, other.size)


def _usual_pitch(pitches: Sequence[float]) -> float:
    return max(statistics.median_low(pitches), _ORDINARY_PITCH) if pitches else _ORDINARY_PITCH


def _pitch(upper: Line, lower: Line) -> float:
    return (lower.baseline - upper.baseline) / max(upper.size, lower.size)


def _left_neighbours(lines: Sequence[Line]) -> dict[Line, Line]:
    """Finds the neighbour on the left of each line that has one."""
    rows = text_rows(line for line in lines if not line.is_turned)
    return {right: left for row in rows for left, right in itertools.pairwise(row)}


def _lines_above(lines: Sequence[Line]) -> dict[Line, Line]:
    """Finds the nearest line above each upright line, if there is one within the widest spacing."""
    upright = sorted((line for line in lines if not line.is_turned), key=lambda line: line.baseline)
    baselines = [line.baseline for line in upright]
    above = {}
    for index, line in enumerate(upright):
        first = bisect.bisect_left(baselines, line.baseline - _MAX_PITCH * line.size)
        for upper in reversed(upright[first:index]):
            if shared_width(upper.box, line.box) > 0 and not are_level(upper, line):
                above[line] = upper
                break
    return above
