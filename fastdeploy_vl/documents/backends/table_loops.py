"""Follows the tables in a streaming reply, and finds one that goes on without end.

Real tables repeat themselves far more than prose does, so they are measured in cells. Rows are counted as
they come, so the count does not depend on how long their texts are.

Three kinds of loop are watched, each as a streak of rows that bring nothing new. Equal rows repeat earlier
lines exactly. Counted rows repeat a wording while their numbers go on in the same steps. Shuffled rows have
no word or number that is new to the reply.
"""

import re
from dataclasses import dataclass

from fastdeploy_vl.documents.backends.table_rows import Line, LineSplitter

# Each of these limits is more than a page has room for.
_MAX_EQUAL_CELLS = 2000  # in rows that the reply has had before
_MAX_COUNTED_ROWS = 500  # A form with numbered rows and many columns may have more than 2,000 cells.
_MAX_CELLS_WITHOUT_NEW_WORD = 10_000  # in rows that shuffle the same few values
_MAX_STREAK_CHARACTERS = 500_000  # This bounds a loop whose cells are very long.
# Beyond this many cells in one reply, the rules for prose apply to its tables too, so that no loop escapes.
_MAX_EXEMPT_CELLS = 20_000

# A loop whose rows differ often grows out of a real table, so this many of its rows stay.
_KEPT_VARYING_ROWS = 10
# Text is a table if this share of its characters is in rows. The rest may be separators, captions or markup.
_MIN_ROW_SHARE = 0.25

_NUMBER = re.compile(r"\d{1,9}")
_WORD = re.compile(r"\w+")


@dataclass
class _Streak:
    """The latest rows, as far back as no line has brought anything new."""

    kept_rows: int  # This many of them stay if the streak turns out to be a loop.
    num_rows: int = 0
    num_cells: int = 0
    num_characters: int = 0
    cut: int = 0  # This is the position in the reply after the kept rows.

    def add(self, line: Line, start: int, is_new: bool) -> None:
        """Takes the line that begins at `start` in the reply."""
        if is_new:
            self.num_rows = 0
            self.num_cells = 0
            self.num_characters = 0
        elif line.num_cells:
            if self.num_rows <= self.kept_rows:
                self.cut = start
            self.num_rows += 1
            self.num_cells += line.num_cells
            self.num_characters += len(line.text)

    def reaches(self, num_cells: int) -> bool:
        """Tells whether the streak has this many cells, or has grown too long with fewer."""
        return self.num_cells >= num_cells or self.num_characters >= _MAX_STREAK_CHARACTERS


class TableWatcher:
    """Takes a reply piece by piece. Once a table in it has run away, `cut` is where the reply should end."""

    def __init__(self) -> None:
        self.cut: int | None = None
        self._splitter = LineSplitter()
        self._lines_end = 0  # This is the position in the reply at which the last finished line ends.
        self._row_spans: list[tuple[int, int]] = []
        self._num_cells = 0

        self._equal_rows = _Streak(kept_rows=0)
        self._seen_lines: set[str] = set()

        self._counted_rows = _Streak(kept_rows=_KEPT_VARYING_ROWS)
        self._seen_steps: set[tuple[str, tuple[int, ...]]] = set()
        self._last_numbers_by_count: dict[int, list[int]] = {}

        self._shuffled_rows = _Streak(kept_rows=_KEPT_VARYING_ROWS)
        self._seen_words: set[str] = set()

    def add(self, text: str) -> None:
        """Takes the next piece of the reply."""
        for line in self._splitter.add(text):
            start = self._lines_end
            self._lines_end += len(line.text)
            self._num_cells += line.num_cells
            if line.is_row:
                self._row_spans.append((start, self._lines_end))
            self._equal_rows.add(line, start, is_new=self._record_line(line.text))
            self._counted_rows.add(line, start, is_new=self._record_steps(line.text))
            self._shuffled_rows.add(line, start, is_new=self._record_words(line.text))
            if self.cut is None:
                self.cut = self._find_cut()

    def ends_in_table(self, length: int, limit_scale: float) -> bool:
        """Tells whether the reply's last `length` characters are a table, to which no rule for prose applies.

        An unfinished row counts up to its last cell, in which a phrase may be looping. It does not count
        once it has the limit of cells by itself, times `limit_scale`.
        """
        if self._num_cells > _MAX_EXEMPT_CELLS:
            return False
        start = self._lines_end + len(self._splitter.unfinished) - length
        in_rows = 0
        for row_start, row_end in reversed(self._row_spans):
            if row_end <= start or in_rows >= _MIN_ROW_SHARE * length:
                break
            in_rows += row_end - max(row_start, start)

        if 0 < self._splitter.count_unfinished_cells() < _MAX_EQUAL_CELLS * limit_scale:
            last_cell_start = self._lines_end + self._splitter.last_cell_start()
            in_rows += max(last_cell_start - max(self._lines_end, start), 0)
        return in_rows >= _MIN_ROW_SHARE * length

    def _find_cut(self) -> int | None:
        if self._equal_rows.reaches(_MAX_EQUAL_CELLS):
            return self._equal_rows.cut
        if self._counted_rows.reaches(_MAX_EQUAL_CELLS) and self._counted_rows.num_rows >= _MAX_COUNTED_ROWS:
            return self._counted_rows.cut
        if self._shuffled_rows.reaches(_MAX_CELLS_WITHOUT_NEW_WORD):
            return self._shuffled_rows.cut
        return None

    def _record_line(self, line: str) -> bool:
        """Remembers a line, and returns whether it is new."""
        is_new = line not in self._seen_lines
        self._seen_lines.add(line)
        return is_new

    def _record_steps(self, line: str) -> bool:
        """Remembers a line's wording with the steps that its numbers take, and returns whether that is new.

        The steps are from the last line with as many numbers, so a separator between rows does not matter.
        """
        numbers = [int(digits) for digits in _NUMBER.findall(line)]
        last_numbers = self._last_numbers_by_count.get(len(numbers), numbers)
        self._last_numbers_by_count[len(numbers)] = numbers
        steps = tuple(number - last for number, last in zip(numbers, last_numbers, strict=True))
        wording = _NUMBER.sub("0", line)
        is_new = (wording, steps) not in self._seen_steps
        self._seen_steps.add((wording, steps))
        return is_new

    def _record_words(self, line: str) -> bool:
        """Remembers a line's words and numbers, and returns whether any of them is new."""
        words = _WORD.findall(line)
        is_new = not self._seen_words.issuperset(words)
        self._seen_words.update(words)
        return is_new
