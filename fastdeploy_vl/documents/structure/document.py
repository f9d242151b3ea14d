"""Surveys a document's pages, and then gives each page its structure."""

from collections.abc import Iterable, Iterator

from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.structure.headings import HeadingSurvey, Outline
from fastdeploy_vl.documents.structure.recurrence import Recurrence
from fastdeploy_vl.documents.structure.running_heads import with_running_heads
from fastdeploy_vl.documents.structure.spelling import Spelling


class Survey:
    """A summary of all of a document's pages. It keeps counts and digests, and no page."""

    def __init__(self, pages: Iterable[PageResult] = ()) -> None:
        self.spelling = Spelling()
        self._recurrence = Recurrence()
        self._headings = HeadingSurvey()
        for page in pages:
            self.add(page)

    def add(self, page: PageResult) -> None:
        """Takes note of the next page."""
        self.spelling.add(page)
        self._recurrence.add(page)
        self._headings.add(page)

    def structured(self, pages: Iterable[PageResult]) -> Iterator[PageResult]:
        """Yields the surveyed pages with their structure. They must come in order, from the first."""
        outline = Outline()
        for page in pages:
            yield self.structured_page(page, outline)

    def structured_page(self, page: PageResult, outline: Outline) -> PageResult:
        """Gives one page its structure. `outline` has the sections that earlier pages left open."""
        page = with_running_heads(page, self._recurrence)
        page = outline.with_levels(page, self._headings)
        return self.spelling.with_hyphens(page)


class PageStream:
    """Structures one document's pages as they are read, by what the pages so far show."""

    def __init__(self) -> None:
        self.survey = Survey()
        self._outline = Outline()

    def structured(self, page: PageResult) -> PageResult:
        """Takes the next page, and returns it with its structure."""
        self.survey.add(page)
        return self.survey.structured_page(page, self._outline)
