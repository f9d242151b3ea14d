"""Gathers glyphs into the printed lines of a page. A line ends at a wide gap, a rule or a column's gutter.

Glyphs that touch form pieces. Pieces are joined into lines, first in drawing order and then by position, and
the lines are cut into segments. `start` and `end` are measured along a line, whatever its angle. A gutter is
the space between two columns, and a drop cap is a large initial that spans several lines.
"""

import bisect
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from fastdeploy_vl.core.elements import Box, Size, around, size_of
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph, along_and_across
from fastdeploy_vl.documents.sources.pdf_print.grid import Grid
from fastdeploy_vl.documents.sources.pdf_print.objects import centre_of

# All these lengths are in ems.
_MAX_GAP = 1.5  # A wider gap ends a line. Justified text has narrower spaces.
_MAX_LATE_GAP = 0.6  # Text that is drawn at another time joins a line only across one space.
_MAX_TOUCHING_GAP = 0.1  # Nothing fits into a narrower gap.
_MAX_KERN = 0.4  # A glyph may step this far back into the one before it.
_MAX_LEVEL_OFFSET = 0.2  # Baselines that are nearer than this are one.
_MAX_SHIFT = 0.62  # An exponent or an index is at most this far from the baseline.
_MAX_SHIFTED_GAP = 0.35  # It also stands at most this far from its neighbour.
_MIN_GUTTER = 0.7  # Columns are at least this far apart.
_MIN_COLUMN_WIDTH = 6  # A list's label is narrower than this, and a column of text is wider.
_GUTTER_REACH = 4  # The lines that show a gutter lie within this distance above and below.
_MAX_DROP_CAP_GAP = 1.2
_MIN_DROP = 0.7  # A drop cap's baseline is that of a later line.

_MIN_GUTTER_LINES = 3  # This many lines must have an edge at one place. Fewer do so by chance.
_MAX_MARK_GLYPHS = 3  # A footnote's mark has at most this many glyphs.
_MAX_MARK_SIZE = 0.9  # It also has at most this share of the text's size.
_MIN_MARK_SIZE = 0.45  # Type with less than this share is a line of its own beside a large heading.
_MIN_DROP_CAP_SIZE = 1.8  # A drop cap is at least this many times the size of its text.
_MAX_CHAPTER_DIGITS = 3
_MAX_DROP_CAPS = 50  # Only this many large letters are tried, since each is compared with the whole page.
_BAND_HEIGHT = 8  # Lines are looked up in bands of this many pixels.
_MAX_BANDS = 32  # A line is entered in at most this many bands on either side of its baseline.
_MAX_LINES_PER_BAND = 4  # Only the last few lines in a band can still be continued.


@dataclass(eq=False, slots=True)
class _Piece:
    """Glyphs that touch, on one baseline."""

    glyphs: list[Glyph]

    @property
    def start(self) -> float:
        return self.glyphs[0].start

    @property
    def end(self) -> float:
        return self.glyphs[-1].end

    @property
    def first(self) -> Glyph:
        return self.glyphs[0]


class _Line:
    """Pieces that stand in a row. Its baseline is that of its largest type."""

    def __init__(self, piece: _Piece) -> None:
        self.pieces = [piece]
        self.start = piece.start
        self.end = piece.end
        self.degrees = piece.first.run.flow_degrees
        self.baseline = piece.first.baseline
        self.size = piece.first.size
        self.glyph_count = len(piece.glyphs)

    @property
    def is_bullet(self) -> bool:
        return self.glyph_count == 1 and not self.pieces[0].first.text.isalnum()

    @property
    def is_long(self) -> bool:
        return self.end - self.start >= 2 * _MIN_COLUMN_WIDTH * self.size

    def accepts(self, other: "_Line", max_gap: float) -> bool:
        """Tells whether the two are one line, given the widest gap in ems that may part them."""
        if other.degrees != self.degrees:
            return False
        small, large = (self, other) if self.size < other.size else (other, self)
        gap = max(other.start - self.end, self.start - other.end)
        offset = abs(other.baseline - self.baseline)
        if gap >= max_gap * (small.size + large.size) / 2 or offset > _MAX_SHIFT * large.size:
            return False
        if offset <= _MAX_LEVEL_OFFSET * small.size:
            return True

        # The baselines differ, so one must be a superscript or a subscript of the other.
        if small.size < _MIN_MARK_SIZE * large.size:
            return False
        is_smaller = small.size <= _MAX_MARK_SIZE * large.size
        is_short = min(self.glyph_count, other.glyph_count) <= _MAX_MARK_GLYPHS
        if is_smaller and small.glyph_count <= _MAX_MARK_GLYPHS:
            return True
        # Two long rows of one size that lie over each other are two lines, however tightly they are set.
        may_overlap = is_smaller or is_short
        return gap < _MAX_SHIFTED_GAP * large.size and (may_overlap or gap > -_MAX_KERN * large.size)

    def add(self, other: "_Line") -> None:
        """Merges another line in. The larger font, or at like sizes the longer text, sets the baseline."""
        is_larger = self.size <= _MAX_MARK_SIZE * other.size
        is_as_large = other.size > _MAX_MARK_SIZE * self.size
        if is_larger or (is_as_large and other.glyph_count > self.glyph_count):
            self.baseline = other.baseline
            self.size = other.size
        self.pieces += other.pieces
        self.start = min(self.start, other.start)
        self.end = max(self.end, other.end)
        self.glyph_count += other.glyph_count


def find_lines(glyphs: list[Glyph], rules: Sequence[Box], page_size: Size) -> list[list[Glyph]]:
    """Gives each line's glyphs from left to right. The lines are in the order in which they are drawn."""
    pieces = _with_drop_caps_joined(_pieces(glyphs))
    lines = _joined_by_place(_joined_as_drawn(pieces))
    for line in lines:
        line.pieces = _without_filled_blanks(sorted(line.pieces, key=lambda piece: piece.start))

    rule_grid: Grid[Box] = Grid(page_size)
    for rule in rules:
        rule_grid.add(rule, rule)
    edges = _ColumnEdges(lines)
    segments = [segment for line in lines for segment in _segments(line, rule_grid, edges)]
    return sorted(segments, key=lambda segment: statistics.median_low(glyph.order for glyph in segment))


def _pieces(glyphs: list[Glyph]) -> list[_Piece]:
    pieces: list[_Piece] = []
    for glyph in glyphs:
        if pieces and _touches(pieces[-1].glyphs[-1], glyph):
            pieces[-1].glyphs.append(glyph)
        else:
            pieces.append(_Piece([glyph]))
    return pieces


def _touches(before: Glyph, after: Glyph) -> bool:
    gap = (after.start - before.end) / after.size
    return (
        -_MAX_KERN < gap < _MAX_TOUCHING_GAP
        and after.start >= before.start
        and abs(after.baseline - before.baseline) < _MAX_TOUCHING_GAP * after.size
        and after.run.flow_degrees == before.run.flow_degrees
    )


def _with_drop_caps_joined(pieces: list[_Piece]) -> list[_Piece]:
    """Moves each drop cap onto the baseline of its paragraph's first line, in front of the first word."""
    if not pieces:
        return []
    min_size = _MIN_DROP_CAP_SIZE * statistics.median(piece.first.size for piece in pieces)
    capitals = [piece for piece in pieces if piece.first.size >= min_size and _may_be_initial(piece)]
    joined = set()
    for capital in capitals[:_MAX_DROP_CAPS]:
        beside = [piece for piece in pieces if _stands_beside(piece.first, capital.glyphs[-1])]
        word = min(beside, key=lambda piece: (round(piece.first.baseline), piece.start), default=None)
        if word is None or capital.first.baseline - word.first.baseline < _MIN_DROP * word.first.size:
            continue
        for glyph in capital.glyphs:
            glyph.baseline = word.first.baseline
            glyph.size = word.first.size
        if capital.glyphs[-1].text.isdigit():
            word.first.space_before = True
        if not word.first.space_before:
            capital.glyphs[-1].end = word.start
        word.glyphs[:0] = capital.glyphs
        joined.add(capital)
    return [piece for piece in pieces if piece not in joined]


def _may_be_initial(piece: _Piece) -> bool:
    """Tells a capital, perhaps after a quotation mark, or a chapter's number."""
    text = "".join(glyph.text for glyph in piece.glyphs)
    return (len(text) <= 2 and text[-1:].isupper()) or (len(text) <= _MAX_CHAPTER_DIGITS and text.isdigit())


def _stands_beside(glyph: Glyph, capital: Glyph) -> bool:
    return (
        capital.ink_top < glyph.baseline <= capital.baseline
        and -_MAX_KERN < (glyph.start - capital.end) / glyph.size < _MAX_DROP_CAP_GAP
        and capital.size >= _MIN_DROP_CAP_SIZE * glyph.size
        and capital.run.degrees == glyph.run.degrees
        and glyph.text[0].isalpha()
    )


def _joined_as_drawn(pieces: list[_Piece]) -> list[_Line]:
    """Joins each piece to the line that was being drawn, if it goes on with it."""
    lines: list[_Line] = []
    for piece in pieces:
        line = _Line(piece)
        if lines and lines[-1].accepts(line, _MAX_GAP):
            lines[-1].add(line)
        else:
            lines.append(line)
    return lines


def _joined_by_place(parts: list[_Line]) -> list[_Line]:
    """Joins the parts of a line that were drawn at different times, in one sweep from left to right."""
    lines = []
    bands: dict[tuple[float, int], list[_Line]] = defaultdict(list)
    # Where many long parts begin at one position, a column begins.
    column_starts = Counter(round(part.start) for part in parts if part.is_long)
    for part in sorted(parts, key=lambda part: part.start):
        middle = round(part.baseline / _BAND_HEIGHT)
        reach = min(int(_MAX_SHIFT * part.size / _BAND_HEIGHT) + 1, _MAX_BANDS)
        near = [bands[part.degrees, band] for band in range(middle - reach, middle + reach + 1)]
        candidates = dict.fromkeys(line for band in near for line in band[-_MAX_LINES_PER_BAND:])
        fitting = [
            line for line in candidates if line.accepts(part, _MAX_GAP if line.is_bullet else _MAX_LATE_GAP)
        ]
        if part.is_long and column_starts[round(part.start)] > _MIN_GUTTER_LINES:
            # An overlong line of one column may reach the next column.
            fitting = [line for line in fitting if not line.is_long or line.end > part.start + part.size]
        if fitting:
            line = min(fitting, key=lambda line: abs(line.baseline - part.baseline))
            line.add(part)
        else:
            line = part
            lines.append(line)
        for band in near:
            if line not in band[-1:]:
                band.append(line)
    return lines


def _without_filled_blanks(pieces: list[_Piece]) -> list[_Piece]:
    """Drops each row of underscores that has text on it, since that is an underline."""
    is_blank = [all(glyph.text == "_" for glyph in piece.glyphs) for piece in pieces]
    middles = sorted(
        (piece.start + piece.end) / 2 for piece, blank in zip(pieces, is_blank, strict=True) if not blank
    )
    return [
        piece
        for piece, blank in zip(pieces, is_blank, strict=True)
        if not blank or bisect.bisect(middles, piece.start) == bisect.bisect(middles, piece.end)
    ]


class _ColumnEdges:
    """The places where text begins or ends beside a gap that is wide enough for a gutter."""

    def __init__(self, lines: list[_Line]) -> None:
        # For a side ("start" or "end"), an angle and a pixel, this has the sorted baselines with that edge.
        self._baselines: dict[tuple[str, float, int], list[float]] = defaultdict(list)
        for line in sorted(lines, key=lambda line: line.baseline):
            self._add("start", line, line.start)
            self._add("end", line, line.end)
            for before, after in pairwise(line.pieces):
                if after.start - before.end >= _MIN_GUTTER * line.size:
                    self._add("start", line, after.start)
                    self._add("end", line, before.end)

    def is_gutter(self, line: _Line, gap_start: float, gap_end: float) -> bool:
        """Tells whether a gap in a line parts two columns of text."""
        narrower_side = min(gap_start - line.start, line.end - gap_end)
        if gap_end - gap_start < _MIN_GUTTER * line.size or narrower_side < _MIN_COLUMN_WIDTH * line.size:
            return False
        aligned_lines = max(self._count("end", line, gap_start), self._count("start", line, gap_end))
        return aligned_lines >= _MIN_GUTTER_LINES

    def _add(self, side: str, line: _Line, place: float) -> None:
        self._baselines[side, line.degrees, round(place)].append(line.baseline)

    def _count(self, side: str, line: _Line, place: float) -> int:
        """Counts the lines around this one that have an edge within a pixel of the place."""
        reach = _GUTTER_REACH * line.size
        count = 0
        for pixel in range(round(place) - 1, round(place) + 2):
            baselines = self._baselines.get((side, line.degrees, pixel), [])
            count += bisect.bisect(baselines, line.baseline + reach)
            count -= bisect.bisect(baselines, line.baseline - reach)
        return count


def _segments(line: _Line, rules: Grid[Box], edges: _ColumnEdges) -> list[list[Glyph]]:
    """Cuts a line at its wide gaps and gutters, and at the rules that cross it."""
    glyphs = [glyph for piece in line.pieces for glyph in piece.glyphs]
    rule_places = _crossing_rules(line, around(glyph.box for glyph in glyphs), rules)
    segments = [[glyphs[0]]]
    end = glyphs[0].end
    for before, after in pairwise(glyphs):
        end = max(end, before.end)
        is_far = after.start - end >= _MAX_GAP * line.size
        # A cell's text may touch its rule, so a rule cuts anywhere between the middles of two glyphs.
        rules_before = bisect.bisect(rule_places, (before.start + before.end) / 2)
        rules_after = bisect.bisect(rule_places, (after.start + after.end) / 2)
        # But a word that is drawn in one go stays whole, as a chart's label does on a grid line.
        is_one_word = before.run is after.run and after.start - end < _MAX_TOUCHING_GAP * after.size
        is_ruled_off = rules_after > rules_before and not is_one_word
        if is_far or is_ruled_off or edges.is_gutter(line, end, after.start):
            segments.append([])
        segments[-1].append(after)
    return segments


def _crossing_rules(line: _Line, box: Box, rules: Grid[Box]) -> list[float]:
    """Gives the places along a line, in order, where a rule passes through the height of its letters."""
    places = []
    for rule in set(rules.near(box)):
        if max(size_of(rule)) < line.size:
            continue
        start, top = along_and_across(rule[:2], line.degrees)
        end, bottom = along_and_across(rule[2:], line.degrees)
        top, bottom = sorted((top, bottom))
        is_across = abs(end - start) < bottom - top
        if is_across and top <= line.baseline - line.size / 2 and bottom >= line.baseline:
            places.append(along_and_across(centre_of(rule), line.degrees)[0])
    return sorted(places)
