"""Gives each printed line to the element that it belongs to, also where the model dropped or misread it.

`matching.py` first finds the model's words among the PDF's. An element that has read a word is that word's
reader, and the element that gets a line is its owner. Both are given by their index. The steps in
`Placement.__init__` then correct the owners, and hand out the leftovers, which are the lines without one.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from rapidfuzz import fuzz

from fastdeploy_vl.core.elements import (
    CHART,
    FORMULA,
    PICTURE,
    TABLE,
    Box,
    Element,
    area,
    around,
    expand,
    intersection,
)
from fastdeploy_vl.documents.reading.flow import Flow, is_lone_marker, stands_before
from fastdeploy_vl.documents.reading.ink.finding import Ink
from fastdeploy_vl.documents.reading.letters import element_letters, latin_width, letters_of, long_words_of
from fastdeploy_vl.documents.reading.lines import (
    Line,
    box_of,
    is_filler,
    letter_count,
    lies_in,
    looks_like_math,
    text_rows,
)
from fastdeploy_vl.documents.reading.merging.matching import Matches, match
from fastdeploy_vl.documents.reading.tables.extent import (
    adjoining_rows,
    enclosed_lines,
    stray_lines,
    table_lines,
)
from fastdeploy_vl.documents.reading.tables.frames import ruled_tables
from fastdeploy_vl.documents.reading.tables.rules import Rules
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.sources.printed import Word

EQUATION_NUMBER = re.compile(r"\([A-Z]?\.?\d[\d.\-]*[a-z]?\)")

_NOT_PROSE = (TABLE, FORMULA, PICTURE, CHART)
_MIN_FOUND_SHARE = 0.3  # A smaller share of a line's letters may have been found by chance.
_MAX_START_TOKENS = 2  # An element begins with one of its first tokens, as the model may add a marker.
_MAX_GARBLED_LENGTH = 3  # The print has at most this many letters for each that the model garbled.
_MAX_PARAGRAPH_GAP = 4  # An element's paragraphs lie within this many ems of those in its box.
_MAX_SCRAP_LETTERS = 8  # A line with so few letters may be a part of inline math, or a mark.
_FORMULA_SLACK = 0.6  # A formula's parts lie within this many ems of its box.
_MIN_WORD_SIMILARITY = 70  # A formula has this percentage of the letters of each word that is printed in it.
_MIN_PROSE_LETTERS = 45  # A line of this many letters in a picture is running text, and no label.
_MAX_PICTURE_SHARE = 0.75  # A picture on more of the page than this is its background.
_MAX_LABEL_SHARE = 0.25  # Where text covers more of a picture than this, the text is what matters.
# Text in a picture is a table if it has this many rows of this many cells each.
_MIN_TABLE_ROWS = 4
_MIN_TABLE_COLUMNS = 3


class Placement:
    """Works out the lines of each element. It adds the ruled tables that the model missed to `elements`."""

    def __init__(self, elements: Sequence[Element], lines: Sequence[Line], page: Page, ink: Ink) -> None:
        self.elements = list(elements)
        self.matches = match(elements, lines)
        self._page = page
        self._ink = ink
        self._lines: list[Line] = []
        self._owners: dict[Line, int] = {}
        for line in lines:
            if all(map(is_filler, line.words)):
                continue
            for part, owner in _split_between_readers(line, self.matches, elements):
                self._lines.append(part)
                if owner is not None:
                    self._owners[part] = owner
        self.flow = Flow(self._lines)
        self._trusted_boxes = [self._trusted_box(index) for index in range(len(elements))]

        self._release_strays()
        self._fill_tables()
        self._add_ruled_tables()
        self._fill_formulas()
        self._fill_boxes()
        self._attach_markers()
        self._attach_values()
        self._fill_paragraphs()
        self._fill_pictures()

    @property
    def leftovers(self) -> list[Line]:
        """Gives the lines that no element has."""
        return [line for line in self._lines if line not in self._owners]

    @property
    def lines(self) -> list[Line]:
        return self._lines

    def lines_of(self, index: int) -> list[Line]:
        return [line for line in self._lines if self._owners.get(line) == index]

    def box_of(self, index: int) -> Box | None:
        """Gives the model's box of an element, unless the element's words were found elsewhere."""
        return self._trusted_boxes[index]

    def _trusted_box(self, index: int) -> Box | None:
        """Gives an element's box if it holds at least half of the letters matched to it, or else None."""
        box = self.elements[index].box
        if box is None:
            return None
        found = self.lines_of(index)
        inside = [line for line in found if lies_in(line.box, box)]
        return box if 2 * letter_count(inside) >= letter_count(found) else None

    def _indices_of(self, *categories: str) -> list[int]:
        return [index for index, element in enumerate(self.elements) if element.category in categories]

    def _give(self, lines: Iterable[Line], owner: int) -> None:
        self._owners.update(dict.fromkeys(lines, owner))

    def _release_strays(self) -> None:
        """Makes leftovers of an element's paragraphs that lie far from the lines in its trusted box."""
        for index, box in enumerate(self._trusted_boxes):
            if box is None or self.elements[index].category in _NOT_PROSE:
                continue
            paragraphs = self.flow.paragraphs(self.lines_of(index))
            inside = [line for line in self.lines_of(index) if lies_in(line.box, box)]
            if not inside:
                continue
            for paragraph in paragraphs:
                reach = expand(box_of(inside), _MAX_PARAGRAPH_GAP * paragraph[0].size)
                if not any(area(intersection(line.box, reach)) for line in paragraph):
                    for line in paragraph:
                        del self._owners[line]

    def _fill_tables(self) -> None:
        """Drops each table's stray lines, and gives it the rows and columns that the model left out."""
        tables = self._indices_of(TABLE)
        for index in tables:
            for line in stray_lines(self.lines_of(index)):
                del self._owners[line]
        for index in tables:
            box = self.box_of(index)
            if box and not self.elements[index].text:
                # This table was found in the print, so its box is exact.
                self._give([line for line in self._prose_lines() if lies_in(line.box, box)], index)
            self._give(table_lines(self.lines_of(index), self.leftovers, self.box_of(index)), index)

        # A model may give one table twice, and each copy then has some of its words.
        for first, second in itertools.combinations(tables, 2):
            if _overlap(self.lines_of(first), self.lines_of(second)):
                self._give(self.lines_of(second), first)

        # It may also give a table's part a second time as text, or take its header for a caption.
        rules = Rules(self._page.printed.rules)
        for index in tables:
            lines = self.lines_of(index)
            if lines:
                self._give(enclosed_lines(lines, self._prose_lines(), rules), index)

    def _prose_lines(self) -> list[Line]:
        """Gives the lines that are in no table, formula or picture."""
        return [
            line
            for line in self._lines
            if line not in self._owners or self.elements[self._owners[line]].category not in _NOT_PROSE
        ]

    def _add_ruled_tables(self) -> None:
        """Makes one table of all lines within a grid of rules, whatever the model took them for."""
        framed: dict[int, list[Line]] = {}
        for frame in ruled_tables(self._page.printed.rules, self._lines):
            inside = [line for line in self._lines if lies_in(line.box, frame)]
            owners = {self._owners[line] for line in inside if line in self._owners}
            tables = [owner for owner in owners if self.elements[owner].category == TABLE]
            if len(tables) > 1 or (not tables and self._is_drawing(frame)):
                continue

            if tables and tables[0] not in framed:
                [table] = tables
            else:
                # The model has missed this table, or has run it together with another.
                table = self._add_table(self.elements[tables[0]].text if tables else "", frame)
            framed[table] = table_lines(inside, self._possible_cells_around(frame, table), None)
            self._give(framed[table], table)

        # What the model took into a table from outside its rules is a caption or a note.
        for table, lines in framed.items():
            for line in set(self.lines_of(table)).difference(lines):
                del self._owners[line]

    def _possible_cells_around(self, frame: Box, table: int) -> list[Line]:
        """Gives the lines outside a grid of rules that may be its table's too.

        The grid shows where the table ends. Only rows that adjoin it, or that the model read as the table's,
        carry the table further.
        """
        own = self.lines_of(table)
        outside = [line for line in [*self.leftovers, *own] if not lies_in(line.box, frame)]
        read = [line for line in own if any(word in self.matches.readers for word in line.words)]
        rows = [*read, *adjoining_rows(frame, outside)]
        _, top, _, bottom = around([frame, *(line.box for line in rows)])
        return [line for line in outside if top <= line.middle <= bottom]

    def _add_table(self, text: str, frame: Box) -> int:
        self.elements.append(Element(TABLE, text, frame))
        self._trusted_boxes.append(frame)
        self.matches.unmatched.append("")
        return len(self.elements) - 1

    def _is_drawing(self, frame: Box) -> bool:
        """Tells whether a grid is part of a picture, as that of a chart is."""
        pictures = [self.elements[index].box for index in self._indices_of(PICTURE, CHART)]
        is_in_picture = any(box and lies_in(frame, box) for box in pictures)
        return is_in_picture and not self._ink.is_bare(frame)

    def _fill_formulas(self) -> None:
        """Gives each formula the leftovers in its box that look like a part of it."""
        for index in self._indices_of(FORMULA):
            box = self.box_of(index)
            if box is None:
                continue
            letters = element_letters(self.elements[index])
            parts = [
                line
                for line in self.leftovers
                if lies_in(line.box, expand(box, _FORMULA_SLACK * line.size))
                and _is_part_of_formula(line, letters)
            ]
            self._give(parts, index)

    def _fill_boxes(self) -> None:
        """Gives elements of prose the leftovers that lie within them.

        An element is garbled if more of its letters are unmatched than its lines have. It gets all leftovers
        in its box, unless they are too long. Any other gets only scraps, which are lines of a few letters.
        """
        prose = [index for index, element in enumerate(self.elements) if element.category not in _NOT_PROSE]
        for index in sorted(prose, key=lambda index: area(self.box_of(index) or self._page.box)):
            box = self.box_of(index)
            found = self.lines_of(index)
            unmatched = len(self.matches.unmatched[index])
            inside = [line for line in self.leftovers if box and lies_in(line.box, box)]
            is_garbled = unmatched > letter_count(found) and not self.elements[index].doubt
            if is_garbled and letter_count(inside) <= _MAX_GARBLED_LENGTH * unmatched:
                self._give(inside, index)
            elif found:
                self._give((line for line in self.leftovers if _is_scrap_among(line, found)), index)

    def _attach_markers(self) -> None:
        """Gives a lone bullet or number to the element of the line that it stands before."""
        for marker in filter(is_lone_marker, self.leftovers):
            beside = [line for line in self._owners if stands_before(marker, line)]
            if beside:
                nearest = min(beside, key=lambda line: abs(line.box[0] - marker.box[0]))
                self._owners[marker] = self._owners[nearest]

    def _attach_values(self) -> None:
        """Gives a value that the model left out to the element that has its label."""
        for line in self.leftovers:
            label = self.flow.label_or_choice_before(line)
            if (
                label
                and label in self._owners
                and self.elements[self._owners[label]].category not in _NOT_PROSE
            ):
                self._owners[line] = self._owners[label]

    def _fill_paragraphs(self) -> None:
        """Gives a line to the element that has the line above it in its paragraph, or else the one below."""
        for paragraph in self.flow.paragraphs(self._prose_lines()):
            self._close_gaps(paragraph)
            for lines in (paragraph, paragraph[::-1]):
                for neighbour, line in itertools.pairwise(lines):
                    if neighbour in self._owners and line not in self._owners:
                        self._owners[line] = self._owners[neighbour]

    def _close_gaps(self, paragraph: Sequence[Line]) -> None:
        """Gives an element all lines of a paragraph between its first and its last."""
        last_places = {
            self._owners[line]: place for place, line in enumerate(paragraph) if line in self._owners
        }
        place = 0
        while place < len(paragraph):
            owner = self._owners.get(paragraph[place])
            if owner is not None:
                end = max(last_places[owner], place)
                self._give(paragraph[place : end + 1], owner)
                place = end
            place += 1

    def _fill_pictures(self) -> None:
        """Leaves labels in their picture. Prose, tables and the text of a mere background stay outside."""
        for index in self._indices_of(PICTURE, CHART):
            box = self.box_of(index)
            if box is None or area(box) > _MAX_PICTURE_SHARE * area(self._page.box) or self._ink.is_bare(box):
                continue
            inside = [line for line in self.leftovers if lies_in(line.box, box)]
            text_area = sum(area(intersection(line.box, box)) for line in inside)
            if text_area > _MAX_LABEL_SHARE * area(box) or _is_mostly_table(inside):
                continue
            for paragraph in self.flow.paragraphs(inside):
                if all(latin_width(line.letters) < _MIN_PROSE_LETTERS for line in paragraph):
                    self._give(paragraph, index)


def _split_between_readers(
    line: Line, matches: Matches, elements: Sequence[Element]
) -> list[tuple[Line, int | None]]:
    """Gives the parts of a line, each with its element's index, or with None if too little was matched.

    A line is split only where an element begins within it.
    """
    found = Counter[int]()
    for word in line.words:
        if word in matches.readers:
            found[matches.readers[word]] += len(letters_of(word.text))
    if not found or found.total() < _MIN_FOUND_SHARE * len(line.letters):
        return [(line, None)]

    parts: list[tuple[list[Word], int]] = [([], next(iter(found)))]
    for word in line.words:
        reader = matches.readers.get(word, parts[-1][1])
        if reader != parts[-1][1] and not word.attached:
            begins_element = matches.positions[word] <= _MAX_START_TOKENS
            if not begins_element or any(elements[index].category == TABLE for index in found):
                [(main_reader, _)] = found.most_common(1)
                return [(line, main_reader)]
            parts.append(([], reader))
        parts[-1][0].append(word)
    if len(parts) == 1:
        return [(line, parts[0][1])]
    return [(line.part(words), reader) for words, reader in parts if words]


def _overlap(lines: Sequence[Line], others: Sequence[Line]) -> bool:
    """Tells whether some line lies where the boxes of two groups of lines overlap."""
    if not (lines and others):
        return False
    shared = intersection(box_of(lines), box_of(others))
    return any(lies_in(line.box, shared) for line in [*lines, *others])


def _is_scrap_among(line: Line, others: Sequence[Line]) -> bool:
    if len(line.letters) > _MAX_SCRAP_LETTERS:
        return False
    return lies_in(line.box, expand(box_of(others), line.size / 2))


def _is_part_of_formula(line: Line, formula_letters: str) -> bool:
    """Tells whether a line is math, or has only words that the formula has too."""
    similarities = (fuzz.partial_ratio(word, formula_letters) for word in long_words_of(line.text))
    return looks_like_math([line]) or min(similarities, default=100) >= _MIN_WORD_SIMILARITY


def _is_mostly_table(lines: Sequence[Line]) -> bool:
    """Tells a table from a chart's labels, which do not stand in straight columns."""
    rows = text_rows(lines)
    for length in {len(row) for row in rows if len(row) >= _MIN_TABLE_COLUMNS}:
        full = [row for row in rows if len(row) == length]
        is_majority = len(full) >= _MIN_TABLE_ROWS and 2 * len(full) * length > len(lines)
        if is_majority and all(map(_is_straight, zip(*full[1:], strict=True))):
            return True
    return False


def _is_straight(column: Sequence[Line]) -> bool:
    """Tells whether cells are flush left, flush right or centred."""
    lefts = [line.box[0] for line in column]
    rights = [line.box[2] for line in column]
    middles = [(line.box[0] + line.box[2]) // 2 for line in column]
    return any(max(edges) - min(edges) < column[0].size / 2 for edges in (lefts, rights, middles))
