"""A page's reading while the passes work on it."""

from collections.abc import Sequence
from functools import cached_property

from fastdeploy_vl.core.elements import Box, Element, size_of
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.documents.backends.asking import Asker, RegionReading
from fastdeploy_vl.documents.reading.flow import Flow
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.finding import Ink
from fastdeploy_vl.documents.reading.lines import Line, body_size_of, words_in
from fastdeploy_vl.documents.reading.printed_lines import lines_of
from fastdeploy_vl.documents.records import Cause, Check, Doubt
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.models.recipe import Question, Recipe

MAX_SECOND_READINGS = 16  # A page gets at most this many further requests.

_MIN_STRAY_HEIGHT = 0.6  # A lower mark beside printed text, in ems, is a bullet and no letter.
_MAX_LINE_NUMBER_SHARE = 0.05  # An overlay on more of the page's width is a watermark, with ink under it.


class Sheet:
    """A page with its printed lines, and with the ink that those lines do not explain."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self.lines: Sequence[Line] = lines_of(page.printed)
        self.body_size = body_size_of(self.lines) if self.lines else 0

    @cached_property
    def ink(self) -> Ink:
        return Ink(self.page.image, self._known_ink(), _MIN_STRAY_HEIGHT * self.body_size)

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.lines)

    def _known_ink(self) -> list[Box]:
        if not self.lines:
            return []
        printed = self.page.printed
        max_width = _MAX_LINE_NUMBER_SHARE * self.page.image.width
        line_numbers = [word for word in printed.overlays if size_of(word.box)[0] < max_width]
        return [*(word.box for word in [*words_in(self.lines), *line_numbers]), *printed.rules]


class Draft:
    """The elements so far, and what has been done and found on the way."""

    def __init__(self, sheet: Sheet, asker: Asker | None = None, first: Sequence[RegionReading] = ()) -> None:
        """A page that is read from its PDF alone has no `asker`."""
        self.sheet = sheet
        self.first = first
        self.elements = [element for reading in first for element in reading.elements]
        self.checks: list[Check] = []
        self.doubts: list[Doubt] = []  # These are about the page as a whole.
        # The ink in these boxes is accounted for, though not by an element's box.
        self.read_ink: list[Box] = []
        self.unread: list[Box] = []  # No reading has given the text in these boxes.
        self.budget = MAX_SECOND_READINGS
        self.is_over_budget = False
        self.interruption: Doubt | None = None
        self._asker = asker

    @property
    def asker(self) -> Asker:
        assert self._asker, "only a page that goes to the model may ask for it"
        return self._asker

    @property
    def recipe(self) -> Recipe:
        return self.asker.recipe

    @property
    def transcribes(self) -> bool:
        """Tells whether the elements are meant as the page's words, which a user's prompt need not be."""
        return self._asker is None or self.recipe.transcribes

    @property
    def page(self) -> Page:
        return self.sheet.page

    @property
    def lines(self) -> Sequence[Line]:
        return self.sheet.lines

    @property
    def ink(self) -> Ink:
        return self.sheet.ink

    def insert(self, new: Sequence[Element]) -> None:
        if new:
            self.elements = geometry.inserted(self.elements, new)

    def read_again(self, questions: Sequence[Question]) -> list[RegionReading]:
        """Asks about parts of the page. Fewer come back if the budget runs out or the model fails."""
        if self.interruption:
            return []
        self.is_over_budget |= len(questions) > self.budget
        questions = questions[: self.budget]
        self.budget -= len(questions)
        try:
            return self.asker.read(questions, self.page, self.asker.backend.crops_at_once)
        except FastDeployVLError as error:
            self.interruption = Doubt(Cause.INTERRUPTED, f"a second reading failed: {error}")
            return []
