"""Keeps a few pages with the model at a time, across documents."""

import contextlib
import functools
import hashlib
import json
import queue
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.progress import progress_bar
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.fields.extraction import Extraction
from fastdeploy_vl.documents.options import Reader
from fastdeploy_vl.documents.reading.pipeline import read_page
from fastdeploy_vl.documents.records import Reading
from fastdeploy_vl.documents.sources.opening import Pages, open_pages
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.store.publishing import Document, Outputs, ParsedDocument, Published
from fastdeploy_vl.documents.store.rows import Records
from fastdeploy_vl.documents.store.saved import PagesByContent, SavedPages, key_of
from fastdeploy_vl.documents.store.slots import Slot, Slots

Result = TypeVar("Result")


class Batch:
    """The caller's thread renders and writes. A thread per page, or per document's fields, asks the model."""

    def __init__(self, reader: Reader, outputs: Outputs, described: Mapping[str, Any]) -> None:
        """`described` goes into each JSON."""
        self._reader, self._outputs, self._described = reader, outputs, described
        backend, self._recipe = reader.asker.backend, reader.asker.recipe
        self._key = key_of(backend.identity, repr(self._recipe), reader.dpi, reader.max_tokens, reader.check)
        self._identity_v1, self._slots_in = functools.cache(backend.identity_v1), functools.cache(Slots)
        self._by_content, self._records = PagesByContent(outputs.folder, self._key), Records(outputs.folder)
        self._ended = queue.SimpleQueue[Callable[[], None]]()  # what is to be done with each outcome
        self._running = 0
        self._done: Counter[Path] = Counter()
        self._advance: Callable[[float], None] = lambda _pages: None

    def run(self, files: Sequence[Path]) -> list[ParsedDocument]:
        results = [ParsedDocument(file) for file in files]
        total = sum(map(self._count, files))
        with progress_bar(f"reading {total} page{'s' * (total != 1)}", total) as self._advance:
            for result in results:
                try:
                    with self._open(result.source) as pages:
                        self._start(self._document(result, pages), pages)
                except (FastDeployVLError, OSError) as error:
                    result.errors.append(explain(error))
                    self._fields_failed(result.source, explain(error))
            while self._running:
                self._collect()
        return results

    def write_fields(self) -> Path | None:
        try:
            return self._records.write_csv() if self._outputs.schema else None
        except OSError as error:
            raise FastDeployVLError(f"cannot write fields.csv: {explain(error)}") from None

    def _open(self, file: Path) -> contextlib.AbstractContextManager[Pages]:
        return open_pages(file, self._reader.dpi, self._reader.password)

    def _count(self, file: Path) -> int:
        with contextlib.suppress(FastDeployVLError, OSError), self._open(file) as pages:
            return len(pages.chosen(self._reader.ranges))
        return 0

    def _document(self, result: ParsedDocument, pages: Pages) -> Document:
        reader = self._reader
        numbers, digest = pages.chosen(reader.ranges), digest_of(result.source)
        if any(first > pages.count for first, _ in reader.ranges):
            result.warnings.append(f"it ends at page {pages.count}, before some that were asked for")

        def loses_nothing(slot: Slot) -> bool:
            """Some pages of a file that has changed do not replace all that was read of it before."""
            earlier = Published(slot.json)
            return (
                earlier.sha256 == digest
                or len(numbers) == pages.count
                or earlier.offsets.keys() <= set(numbers)
            )

        def key_v1() -> str | None:
            described = self._recipe.described_v1()
            return described and key_of(digest, self._identity_v1(), described, reader.dpi, reader.max_tokens)

        slot = self._slots_in(self._outputs.folder_for(result.source)).take(result.source, loses_nothing)
        saved = SavedPages(slot, key_of(digest, self._key), self._recipe, key_v1)
        header = {
            "source": str(result.source),
            "sha256": digest,
            "page_count": pages.count,
            **self._described,
        }
        return Document(result, slot, saved, numbers, header, self._outputs, reader.margins)

    def _start(self, document: Document, pages: Pages) -> None:
        for number in document.numbers:
            while self._running >= self._reader.batch_size or not self._ended.empty():
                self._collect()
            try:
                if (reading := document.saved.get(number)) is None or reading.interrupted:
                    self._start_page(document, number, pages.render(number))
                    continue
                if document.lacks_images(number, reading):
                    document.save(number, reading, pages.render(number).image)
            except Exception as error:
                document.failures[number] = explain(error)
            self._page_ended(document)

    def _start_page(self, document: Document, number: int, page: Page) -> None:
        def read() -> Reading:
            if not (reading := self._by_content.get(key := self._by_content.key_for(page))):
                reading = read_page(page, self._reader.asker, check=self._reader.check)
                if not reading.interrupted:
                    self._by_content.put(key, reading)
            return reading

        def save(outcome: Reading | str) -> None:
            try:
                if isinstance(outcome, str):
                    raise FastDeployVLError(outcome)
                document.save(number, outcome, page.image)
            except Exception as error:
                document.failures[number] = explain(error)
            self._page_ended(document)

        self._in_background(read, save)

    def _in_background(self, work: Callable[[], Result], then: Callable[[Result | str], None]) -> None:
        """`then` runs on the caller's thread, with the result or with what went wrong."""

        def run() -> None:
            try:
                self._ended.put(functools.partial(then, work()))
            except Exception as error:
                self._ended.put(functools.partial(then, explain(error)))

        threading.Thread(target=run, daemon=True).start()  # so that Ctrl-C waits for no silent server
        self._running += 1

    def _collect(self) -> None:
        follow_up = self._ended.get()
        self._running -= 1
        follow_up()

    def _page_ended(self, document: Document) -> None:
        self._advance(1)
        self._done[document.result.source] += 1
        if self._done[document.result.source] < len(document.numbers):
            return
        if self._outputs.schema:
            self._in_background(lambda: self._extract(document), lambda fault: self._publish(document, fault))
        else:
            self._publish(document, None)

    def _extract(self, document: Document) -> None:
        """Unless the same model has done so for the same pages and schema."""
        schema, source, pages = self._outputs.schema, document.result.source, hashlib.sha256()
        assert schema
        unread, count = [], 0
        for page in document.pages():
            count += 1
            pages.update(
                json.dumps([[each["text"] for each in page.get("elements", ())], page["page"]]).encode()
            )
            unread += [str(page["page"])] * ("error" in page)
        causes = {
            "file": document.header["sha256"],
            "schema": key_of(schema.root),
            "request": key_of(self._key, pages.hexdigest()),
        }
        if record := self._records.get(source, **causes):
            return self._records.put(source, record, schema.columns, **causes)  # without a later failure
        if unread and (
            len(unread) == len(document.numbers) or self._records.get(source, file=causes["file"])
        ):
            raise FastDeployVLError(f"page {', '.join(unread)} could not be read")
        with self._open(source) as opened:
            record = Extraction(schema, self._reader.asker, document.pages(), opened.render).record()
        if unread:
            record.flags["*"] = f"page {', '.join(unread)} could not be read"
        elif count < document.header["page_count"]:
            record.flags["*"] = f"only {count} of {document.header['page_count']} pages were read"
        return self._records.put(source, record, schema.columns, **causes)

    def _fields_failed(self, source: Path, reason: str) -> None:
        if self._outputs.schema:
            with contextlib.suppress(OSError):  # the document has its error already
                self._records.put_failure(source, reason, self._outputs.schema.columns)

    def _publish(self, document: Document, fields_fault: str | None) -> None:
        """Fields stay from an earlier run while the file is the same, and no other schema is given."""
        result, fields = document.result, dict[str, Any]()
        result.errors += [f"page {number}: {error}" for number, error in sorted(document.failures.items())]
        if fields_fault:
            result.errors.append(f"fields: {fields_fault}")
            self._fields_failed(result.source, fields_fault)
        wanted = {"schema": key_of(self._outputs.schema.root)} if self._outputs.schema else {}
        if record := self._records.get(result.source, file=document.header["sha256"], **wanted):
            result.fields, fields = record.fields, {"fields": record.fields, "field_flags": record.flags}
            result.warnings += [f"field {name}: {reason}" for name, reason in record.flags.items()]
        try:
            document.publish(fields)
        except Exception as error:
            result.errors.append(explain(error))
