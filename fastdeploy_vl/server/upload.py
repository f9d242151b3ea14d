"""Reads one uploaded file, and gives the events of `/v1/documents`."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.documents import threads
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.export.blocks import blocks_of
from fastdeploy_vl.documents.fields.extraction import Models, extract
from fastdeploy_vl.documents.fields.schema import Schema
from fastdeploy_vl.documents.reading.pipeline import read_page
from fastdeploy_vl.documents.records import FinishedPage, PageResult
from fastdeploy_vl.documents.run import Job, Scheduler, page_job
from fastdeploy_vl.documents.sources.isolated import IsolatedFile
from fastdeploy_vl.documents.sources.page import Pages
from fastdeploy_vl.documents.sources.selection import PageRange, chosen_pages
from fastdeploy_vl.documents.structure.document import PageStream, Survey
from fastdeploy_vl.documents.structure.spelling import Spelling
from fastdeploy_vl.server.document_json import blocks_reply, fields_reply, page_reply, preview_url, text_reply
from fastdeploy_vl.server.replies import Json
from fastdeploy_vl.server.saved_pages import FileIdentity, SavedPages, save_page

MAX_PAGES = 2000  # One request may ask for this many.
_PAGES_AT_ONCE = 4
_PIXELS_AT_ONCE = 12_000_000  # Four A4 pages at 200 dpi are read together, but fewer large ones.


@dataclass(frozen=True)
class UploadOptions:
    """Holds what a request asks for, once it is checked."""

    ranges: Sequence[PageRange]
    password: str | None
    auto: bool  # The model gets only what a page's PDF cannot tell.
    margins: bool  # The Markdown keeps running headers and footers.
    images: bool
    tables: bool
    save_pages: bool
    schema: Schema | None
    file_name: str


class Upload:
    """A file that is only ever in memory, and is opened in a child process."""

    def __init__(self, data: bytes | None, saved: SavedPages, asker: Asker, options: UploadOptions) -> None:
        """If `data` is None, the document is made from the saved pages alone."""
        self._data = data
        self._saved = saved
        self._asker = asker
        self._options = options
        self._file: IsolatedFile | None = None

    def events(self) -> Iterator[Json]:
        """Yields the start, each page and the end. Every step blocks, so take them off the event loop."""
        return self._saved_events() if self._data is None else self._reading_events(self._data)

    def cancel(self) -> None:
        """Ends the reading and the child process, without waiting for either."""
        self._asker.stop.set()
        if self._file:
            threads.start(self._file.close)

    def _reading_events(self, data: bytes) -> Iterator[Json]:
        options = self._options
        pages = self._open(data)
        file = FileIdentity(hashlib.sha256(data).hexdigest(), pages.count)
        self._saved.check_belong_to(file)
        numbers = chosen_pages(options.ranges, pages.count)
        if len(numbers) > MAX_PAGES:
            raise InputError(
                f"there are {len(numbers)} pages, and the limit is {MAX_PAGES}: choose some with `pages`",
                code="too_many_pages",
            )
        yield _start_event(file, numbers)

        jobs = ((number, self._job(pages, number)) for number in numbers)
        scheduler: Scheduler[int, FinishedPage] = Scheduler(
            _PAGES_AT_ONCE, in_order=True, max_pixels=_PIXELS_AT_ONCE
        )
        stream = PageStream()
        results = []
        for _, page in scheduler.run(jobs):
            results.append(page.result)
            event = self._page_event(
                page.result, stream.structured(page.result), stream.survey.spelling, file
            )
            image = page.upright_image() if options.images else None
            if image:
                event["image"] = preview_url(image)
            yield event

        text = text_reply(results, margins=options.margins, tables=options.tables)
        end = {"object": "document.end", **text}
        if options.schema:
            end |= self._fields(options.schema, results, pages)
        yield end

    def _saved_events(self) -> Iterator[Json]:
        """Yields the events of saved pages. All are known, so each gets the whole document's structure."""
        file = self._saved.file
        assert file
        results = []
        for number, result in sorted(self._saved.results.items()):
            if any(first <= number <= last for first, last in self._options.ranges):
                results.append(result)
        yield _start_event(file, [result.number for result in results])

        survey = Survey(results)
        structured_pages = []
        for result, structured in zip(results, survey.structured(results), strict=True):
            structured_pages.append(structured)
            yield self._page_event(result, structured, survey.spelling, file)

        blocks = list(blocks_of(structured_pages, margins=self._options.margins, spelling=survey.spelling))
        yield {"object": "document.end", **blocks_reply(blocks, tables=self._options.tables)}

    def _open(self, data: bytes) -> Pages:
        self._file = IsolatedFile(data, self._asker.recipe.dpi, self._options.password)
        if self._asker.stop.is_set():  # The client left while the child was starting.
            self._file.close()
        return self._file.pages()

    def _job(self, pages: Pages, number: int) -> Job[FinishedPage]:
        saved = self._saved.results.get(number)
        if saved and not saved.failed:
            return Job.done(FinishedPage(saved))
        read = functools.partial(read_page, asker=self._asker, check=True, auto=self._options.auto)
        return page_job(pages, number, read)

    def _page_event(
        self, result: PageResult, structured: PageResult, spelling: Spelling, file: FileIdentity
    ) -> Json:
        event = {"object": "document.page", **page_reply(structured, spelling, margins=self._options.margins)}
        if self._options.save_pages:
            event["saved"] = save_page(result, file)
        return event

    def _fields(self, schema: Schema, results: Sequence[PageResult], pages: Pages) -> Json:
        """Extracts the fields. A failure becomes part of the reply, so the pages are not lost with it."""
        read_count = sum(not result.failed for result in results)
        if not read_count:
            return {"fields_error": "no page could be read"}
        try:
            record = extract(schema, Models(lambda: self._asker), results, pages.render)
        except FastDeployVLError as error:
            return {"fields_error": str(error)}
        record.flag_if_partial(read_count, pages.count)
        return fields_reply(schema, record, self._options.file_name)


def _start_event(file: FileIdentity, numbers: Sequence[int]) -> Json:
    return {"object": "document.start", "page_count": file.page_count, "numbers": numbers}
