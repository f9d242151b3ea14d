"""A page's reading while it is checked."""

import statistics
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import TEXT, Box, Element, expand, intersection
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.documents.backends.asking import Asker, RegionReading
from fastdeploy_vl.documents.reading.checks import layout
from fastdeploy_vl.documents.reading.checks.alignment import Alignment, Token, latin_width
from fastdeploy_vl.documents.reading.checks.ink import Ink, extent, long_lines
from fastdeploy_vl.documents.records import Cause, Check, Doubt
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.sources.printed import Word
from fastdeploy_vl.models.recipe import Question

MOST_SECOND_READINGS = 16  # for a page


class Draft:
    def __init__(self, page: Page, ink: Ink, asker: Asker, first: Sequence[RegionReading]) -> None:
        self.page, self.ink, self.recipe, self.first = page, ink, asker.recipe, first
        self.elements = [each for read in first for each in read.elements]
        self.checks: list[Check] = []
        self.budget = MOST_SECOND_READINGS
        self.interruption: Doubt | None = None
        self.unread: list[Box] = []  # No reading has given the text in these boxes.
        self.word_boxes = np.array([word.box for word in page.words], int).reshape(-1, 4)
        self._asker, self._aligned = asker, (self.elements[:], Alignment(self.elements, page.words))

    def aligned(self) -> Alignment:
        if self._aligned[0] != self.elements:
            self._aligned = self.elements[:], Alignment(self.elements, self.page.words)
        return self._aligned[1]

    def least_density(self, element: Element) -> float:
        """Of letters, in a length of line that equals its height. Prose must be near the page's own."""
        return max(0.4, 0.55 * self._usual_density * (element.category == TEXT))

    @cached_property
    def _usual_density(self) -> float:
        """0 if the page has too few paragraphs to tell."""
        prose = [each for each in self.elements if each.category == TEXT]
        found = ((each, long_lines(self.lines_in(each.box), 3)) for each in prose if each.box)
        densities = [latin_width(each) / extent(lines) for each, lines in found if len(lines) >= 3]
        return statistics.median(densities) if len(densities) >= 3 else 0

    def insert(self, new: Sequence[Element]) -> None:
        self.elements = layout.inserted(self.elements, new) if new else self.elements

    def lines_in(self, box: Box) -> Array:
        lines: Array = self.ink.lines[layout.covered(self.ink.lines, [box])]
        return lines

    def words_in(self, box: Box) -> list[Word]:
        return [
            self.page.words[i] for i in np.flatnonzero(layout.centred_in(self.word_boxes, [box])).tolist()
        ]

    def boxes_of(self, tokens: Sequence[Token]) -> Array:
        boxes: Array = self.word_boxes[list(dict.fromkeys(token.word for token in tokens))]
        return boxes

    def with_margin(self, box: Box, line_height: float) -> Box:
        return intersection(expand(box, 0.2 * line_height), self.page.box)

    def read_again(self, questions: Sequence[Question]) -> list[RegionReading]:
        """Fewer come back if the budget runs out or the model fails."""
        questions = questions[: 0 if self.interruption else self.budget]
        self.budget -= len(questions)
        try:
            return self._asker.read(questions, self.page, self._asker.backend.crops_at_once)
        except FastDeployVLError as error:
            self.interruption = Doubt(Cause.INTERRUPTED, f"a second reading failed: {error}")
            return []
