"""One file's state in the output folder while it is read. It holds no page in memory."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.store.catalog import Claim
from fastdeploy_vl.documents.store.keys import ReadingKeys
from fastdeploy_vl.documents.store.page_cache import PageCache, Readings
from fastdeploy_vl.documents.store.pictures import Pictures
from fastdeploy_vl.documents.store.saved import SavedPage, SavedPages


class SourceFile(NamedTuple):
    path: Path  # It is as the user gave it.
    shown_as: str  # The output calls it this.
    sha256: str
    page_count: int


class EarlierPage(NamedTuple):
    result: PageResult
    is_final: bool  # Reading it again with this run's model and options would gain nothing.


class StoredDocument:
    def __init__(
        self, root: Path, source: SourceFile, claim: Claim, keys: ReadingKeys, cache: PageCache
    ) -> None:
        self.source = source
        self.claim = claim
        self.slot = claim.slot
        self.saved = SavedPages(self.slot.state, source.sha256)
        self.pictures = Pictures(self.slot, source.sha256)
        self.readings = Readings(root, self.slot.state)
        self._keys = keys
        self._cache = cache

        # These pages were read before, under any of the file's names and in any of its versions.
        self.earlier_numbers: set[int] = set()
        for slot in claim.all_slots:
            numbers = SavedPages(slot.state, source.sha256).numbers_of_any_version()
            self.earlier_numbers.update(number for number in numbers if number <= source.page_count)
        # These are the digests of what was published for this file before it changed.
        self.old_contents = {slot.sha256 for slot in claim.all_slots if slot.sha256} - {source.sha256}
        self._take_over_pages()

    def saved_page(self, number: int) -> EarlierPage | None:
        saved = self.saved.get(number)
        if not saved:
            return None
        was_read_alike = self._keys.accepts(saved.key)
        return EarlierPage(saved.result, is_final=was_read_alike and not saved.result.is_interrupted)

    def is_kept(self, number: int) -> bool:
        """Tells whether the page comes from a run with another model or other options."""
        saved = self.saved.get(number)
        return saved is not None and not self._keys.accepts(saved.key)

    def cached_or(self, page: Page, read: Callable[[], PageResult]) -> PageResult:
        """Gives the result of an equal page in an earlier run, or else calls `read`. Any thread may ask."""
        return self._cache.get_or_read(page, self.readings, self.source.sha256, read)

    def save(self, result: PageResult, rendered: Image.Image) -> None:
        """Keeps a new reading with its pictures. After a failed one, the earlier reading stays."""
        if not result.failed:
            self.pictures.stage(result, rendered)
            self.saved.put(SavedPage(result, self._keys.key_for(result)))
            return
        earlier = self.saved.get(result.number)
        if earlier:
            self.pictures.stage(earlier.result, rendered)

    def pages(self, failures: Mapping[int, str]) -> Iterator[PageResult]:
        """Yields all pages in order. A failed one has its error only if no earlier reading stands in."""
        for number in sorted({*self.saved.numbers_of_any_version(), *failures}):
            saved = self.saved.get(number)
            if saved:
                yield saved.result
            elif number in failures:
                yield PageResult(number, error=failures[number])

    def _take_over_pages(self) -> None:
        """Copies the pages that this name lacks from the file's other names."""
        for other in (*self.claim.staying, *self.claim.superseded):
            theirs = SavedPages(other.state, self.source.sha256)
            for number in theirs.numbers_of_any_version():
                page = theirs.get(number)
                if page and not self.saved.get(number):
                    self.saved.put(page)
