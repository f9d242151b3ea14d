"""Keeps a few pages with the model at a time, across documents."""

import contextlib
import functools
import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.progress import progress_bar
from fastdeploy_vl.documents.asking import Asker
from fastdeploy_vl.documents.backends import Backend
from fastdeploy_vl.documents.document import Document, ParsedDocument, Published
from fastdeploy_vl.documents.page import Page
from fastdeploy_vl.documents.pipeline import read_page
from fastdeploy_vl.documents.reading import Reading
from fastdeploy_vl.documents.saved import PagesByContent, SavedPages, key_of
from fastdeploy_vl.documents.sources import Pages, open_pages
from fastdeploy_vl.documents.storage import Slot, Slots
from fastdeploy_vl.models.recipe import Recipe

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    output: Path
    ranges: Sequence[tuple[int, float]]
    dpi: int
    draw: bool
    margins: bool
    batch_size: int
    described: Mapping[str, Any]  # for the JSON
    max_tokens: int | None
    check: bool
    password: str | None


class Batch:
    """The caller's thread renders and writes. A thread per page has it read and checked."""

    def __init__(self, backend: Backend, recipe: Recipe, settings: Settings) -> None:
        self._asker, self._settings = Asker(backend, recipe, threading.Event()), settings
        self._key = key_of(backend.identity, repr(recipe), settings.dpi, settings.max_tokens, settings.check)
        self._identity_v1 = functools.cache(backend.identity_v1)
        self._by_content, self._slots = PagesByContent(settings.output, self._key), Slots(settings.output)
        self._ended = queue.SimpleQueue[tuple[Document, int, Page, Reading | Exception]]()
        self._running = 0
        self._done: Counter[Path] = Counter()
        self._advance: Callable[[float], None] = lambda _pages: None

    def run(self, files: Sequence[Path]) -> list[ParsedDocument]:
        results = [ParsedDocument(file) for file in files]
        total = sum(map(self._count, files))
        try:
            with progress_bar(f"reading {total} page{'s' * (total != 1)}", total) as self._advance:
                for result in results:
                    try:
                        with self._open(result.source) as pages:
                            self._start(self._document(result, pages), pages)
                    except (FastDeployVLError, OSError) as error:
                        result.errors.append(_explain(error))
                while self._running:
                    self._collect()
        finally:
            self._asker.stop.set()
        return results

    def _open(self, file: Path) -> contextlib.AbstractContextManager[Pages]:
        return open_pages(file, self._settings.dpi, self._settings.password)

    def _count(self, file: Path) -> int:
        with contextlib.suppress(FastDeployVLError, OSError), self._open(file) as pages:
            return len(self._chosen(pages))
        return 0

    def _chosen(self, pages: Pages) -> list[int]:
        ranges = (range(first, int(min(last, pages.count)) + 1) for first, last in self._settings.ranges)
        return sorted(set().union(*ranges))

    def _document(self, result: ParsedDocument, pages: Pages) -> Document:
        settings = self._settings
        if not (numbers := self._chosen(pages)):
            raise InputError(f"it ends at page {pages.count}, before those that were asked for")
        if any(first > pages.count for first, _ in settings.ranges):
            result.warnings.append(f"it ends at page {pages.count}, before some that were asked for")
        digest = digest_of(result.source)

        def loses_nothing(slot: Slot) -> bool:
            """Some pages of a file that has changed do not replace all that was read of it before."""
            earlier = Published(slot.json)
            return (
                earlier.sha256 == digest
                or len(numbers) == pages.count
                or earlier.offsets.keys() <= set(numbers)
            )

        def key_v1() -> str | None:
            described = self._asker.recipe.described_v1()
            return described and key_of(
                digest, self._identity_v1(), described, settings.dpi, settings.max_tokens
            )

        slot = self._slots.take(result.source, loses_nothing)
        saved = SavedPages(slot, key_of(digest, self._key), self._asker.recipe, key_v1)
        header = {"source": str(result.source), "sha256": digest, "page_count": pages.count}
        return Document(
            result, slot, saved, numbers, header | dict(settings.described), settings.draw, settings.margins
        )

    def _start(self, document: Document, pages: Pages) -> None:
        for number in document.numbers:
            while self._running >= self._settings.batch_size or not self._ended.empty():
                self._collect()
            try:
                if (reading := document.saved.get(number)) is None or reading.interrupted:
                    arguments = document, number, pages.render(number)
                    # A daemon, so that Ctrl-C does not wait for a silent server.
                    threading.Thread(target=self._read, args=arguments, daemon=True).start()
                    self._running += 1
                    continue
                if document.lacks_images(number, reading):
                    document.save(number, reading, pages.render(number).image)
            except Exception as error:
                document.failures[number] = _explain(error)
            self._page_ended(document)

    def _read(self, document: Document, number: int, page: Page) -> None:
        outcome: Reading | Exception | None
        try:
            if not (outcome := self._by_content.get(key := self._by_content.key_for(page))):
                outcome = read_page(page, self._asker, check=self._settings.check)
                if not outcome.interrupted:
                    self._by_content.put(key, outcome)
        except Exception as error:
            outcome = FastDeployVLError(_explain(error))  # without the traceback, which holds the page
        self._ended.put((document, number, page, outcome))

    def _collect(self) -> None:
        document, number, page, outcome = self._ended.get()
        self._running -= 1
        if isinstance(outcome, Exception):
            document.failures[number] = str(outcome)
        else:
            try:
                document.save(number, outcome, page.image)
            except Exception as error:
                document.failures[number] = _explain(error)
        self._page_ended(document)

    def _page_ended(self, document: Document) -> None:
        self._advance(1)
        self._done[document.result.source] += 1
        if self._done[document.result.source] == len(document.numbers):
            try:
                document.publish()
            except Exception as error:
                document.result.errors.append(_explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, FastDeployVLError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f" ({error.filename})" if error.filename else "")
    logger.debug("a page failed", exc_info=error)
    return f"{type(error).__name__}: {error}"
