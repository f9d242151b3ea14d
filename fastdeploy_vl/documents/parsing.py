"""Carries out `parse`: it reads the pages that the output folder lacks, and saves what comes back.

Once a document has all its pages, its fields are extracted and it is published, which means that its
Markdown, JSON and other files are written from the saved pages.
"""

import contextlib
import errno
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.progress import progress_bar
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.fields.extraction import Models, extract
from fastdeploy_vl.documents.fields.record import Record
from fastdeploy_vl.documents.fields.schema import Schema
from fastdeploy_vl.documents.fields_model import FieldsModel, open_fields_model
from fastdeploy_vl.documents.model import Model, open_model
from fastdeploy_vl.documents.options import ReadingPlan
from fastdeploy_vl.documents.page_jobs import PageJobs
from fastdeploy_vl.documents.records import FinishedPage, PageResult
from fastdeploy_vl.documents.run import Job, QuickJob, Scheduler
from fastdeploy_vl.documents.sources.finding import Found
from fastdeploy_vl.documents.sources.opening import open_pages
from fastdeploy_vl.documents.sources.page import Page, Pages
from fastdeploy_vl.documents.sources.selection import chosen_pages
from fastdeploy_vl.documents.store.document import StoredDocument
from fastdeploy_vl.documents.store.folder import OutputFolder
from fastdeploy_vl.documents.store.layout import OutputOptions
from fastdeploy_vl.documents.writing_options import WritingPlan

logger = logging.getLogger(__name__)

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass
class ParsedDocument:
    """The result of `parse` for one file."""

    source: Path
    markdown: Path | None = None  # It is None, like `json`, if nothing could be written.
    json: Path | None = None
    pages: list[int] = field(default_factory=list)  # These were read, now or in an earlier run.
    errors: list[str] = field(default_factory=list)  # These name the file, or the pages, that failed.
    warnings: list[str] = field(default_factory=list)  # These name the pages and fields that are in doubt.
    fields: dict[str, Any] | None = None
    chunks: Path | None = None
    tables: list[Path] = field(default_factory=list)
    # For each of the `pages`, this is "pdf", "model", "pdf+model", or "none" if it is blank.
    read_by: dict[int, str] = field(default_factory=dict)
    # These say why a value may be wrong, and where it was found. The keys are the values' paths in `fields`.
    field_flags: dict[str, str] = field(default_factory=dict)
    field_evidence: dict[str, Any] = field(default_factory=dict)


class ParsedDocuments(list[ParsedDocument]):
    """The documents of a run, and what concerns the run as a whole."""

    def __init__(self, documents: Sequence[ParsedDocument] = (), skipped: Sequence[Path] = ()) -> None:
        super().__init__(documents)
        self.skipped = list(skipped)  # These were in the folders, and are no documents.
        self.fields_csv: Path | None = None
        self.errors: list[str] = []  # These belong to no one document, as when fields.csv cannot be written.


@dataclass
class _Progress:
    """A document whose pages are under way."""

    report: ParsedDocument
    stored: StoredDocument
    asked: frozenset[int]  # These are the numbers of the pages that the user chose in this run.
    pending: set[int]  # These have no outcome yet. They include the pages that earlier runs saved.
    failures: dict[int, str] = field(default_factory=dict)
    disk_error: str | None = None  # Once the disk is full, no further page is sent to the model.


@dataclass(frozen=True)
class _SkippedPage:
    """The outcome for a page that is not read in this run."""

    number: int
    error: str | None = None


@dataclass(frozen=True)
class _FieldsEnded:
    """The outcome of extracting a document's fields."""

    error: str | None = None


_Outcome: TypeAlias = FinishedPage | _SkippedPage | _FieldsEnded
_AnyJob: TypeAlias = Job[_Outcome] | QuickJob[_Outcome]


@dataclass(frozen=True)
class Parser:
    """The open models and workers, which serve any number of runs, one after another."""

    plan: ReadingPlan
    model: Model
    page_jobs: PageJobs
    schema: Schema | None
    fields_model: FieldsModel | None

    def parse(self, found: Found, outputs: OutputOptions) -> ParsedDocuments:
        """Brings an output folder, which no other run is writing, up to date with the files."""
        reports = ParsedDocuments([ParsedDocument(file) for file in found.files], found.skipped)
        if self.schema and not self.fields_model:
            # Every document's fields need the model. Opening it now raises before anything is written.
            self.model.asker()
        folder = OutputFolder(outputs, self.plan, self.model.asker, self.schema, found.files)
        try:
            _Run(folder, self).read(reports)
        finally:
            _finish(folder, reports)  # Even an interrupted run writes fields.csv.
        return reports


@contextlib.contextmanager
def open_parser(reading: ReadingPlan, writing: WritingPlan) -> Iterator[Parser]:
    with (
        open_model(reading) as model,
        open_fields_model(writing.fields_model) as fields_model,
        contextlib.closing(PageJobs(reading, model)) as page_jobs,
    ):
        yield Parser(reading, model, page_jobs, writing.schema, fields_model)


def _finish(folder: OutputFolder, reports: ParsedDocuments) -> None:
    try:
        folder.forget_old_versions()
    except OSError as error:
        reports.errors.append(f"cannot remove the pages of files that have changed: {explain(error)}")
    try:
        reports.fields_csv = folder.write_fields_csv()
    except OSError as error:
        reports.errors.append(f"cannot write fields.csv: {explain(error)}")
    for message in reports.errors:
        logger.error("error: %s", message)


class _Run:
    """Takes each document from its first page to its published files."""

    def __init__(self, folder: OutputFolder, parser: Parser) -> None:
        self._folder = folder
        self._plan = parser.plan
        self._model = parser.model
        self._page_jobs = parser.page_jobs
        self._schema = parser.schema
        self._fields_model = parser.fields_model
        self._scheduler: Scheduler[_Progress, _Outcome] = Scheduler(
            parser.plan.batch_size, in_order=False, max_quick_jobs=parser.page_jobs.max_quick_jobs
        )

    def read(self, reports: Sequence[ParsedDocument]) -> None:
        total = sum(self._count_pages(report.source) for report in reports)
        noun = "page" if total == 1 else "pages"
        with progress_bar(f"reading {total} {noun}", total) as advance:
            for document, outcome in self._scheduler.run(self._jobs(reports)):
                if isinstance(outcome, _FieldsEnded):
                    self._publish(document, outcome.error)
                    continue
                number = self._record_page(document, outcome)
                if number in document.asked:
                    advance(1)
                if not document.pending:
                    self._after_last_page(document)

    def _open(self, file: Path) -> contextlib.AbstractContextManager[Pages]:
        return open_pages(file, self._plan.dpi, self._plan.password)

    def _count_pages(self, file: Path) -> int:
        try:
            with self._open(file) as pages:
                return len(chosen_pages(self._plan.ranges, pages.count))
        except (FastDeployVLError, OSError):
            return 0  # The file gets its error when its turn comes.

    def _jobs(self, reports: Sequence[ParsedDocument]) -> Iterator[tuple[_Progress, _AnyJob]]:
        for report in reports:
            try:
                with self._open(report.source) as pages:
                    document = self._begin(report, pages.count)
                    for number in sorted(document.pending):
                        yield document, self._job_for(document, pages, number)
            except (FastDeployVLError, OSError) as error:
                self._model.raise_if_failed()
                report.errors.append(explain(error))
                self._folder.fields.note_failure(report.source, explain(error))

    def _begin(self, report: ParsedDocument, page_count: int) -> _Progress:
        """Opens the stored document. Pages from earlier runs stay part of it, even if not asked for."""
        asked = frozenset(chosen_pages(self._plan.ranges, page_count))
        if any(each.first > page_count for each in self._plan.ranges):
            report.warnings.append(f"it ends at page {page_count}, before some that were asked for")
        stored = self._folder.open_document(report.source, page_count)
        return _Progress(report, stored, asked, pending={*asked, *stored.earlier_numbers})

    def _job_for(self, document: _Progress, pages: Pages, number: int) -> _AnyJob:
        """Gives the cheapest job that completes a page."""
        if document.disk_error:
            return Job.done(_SkippedPage(number, document.disk_error))

        stored = document.stored
        is_asked = number in document.asked
        saved = stored.saved_page(number)
        if saved and (saved.is_final or not is_asked):
            return Job.done(self._restore_pictures(stored, saved.result, pages))
        return self._page_jobs.job(pages, number, functools.partial(self._look_up, document))

    def _restore_pictures(self, stored: StoredDocument, result: PageResult, pages: Pages) -> _SkippedPage:
        """Renders a saved page only if some of its pictures are missing."""
        try:
            if stored.pictures.missing(result):
                stored.pictures.stage(result, pages.render(result.number).image)
        except Exception as error:
            return _SkippedPage(result.number, explain(error))
        return _SkippedPage(result.number)

    def _look_up(self, document: _Progress, page: Page, read: Callable[[], PageResult]) -> PageResult:
        """Gives the cached result of an equal page, or else calls `read`. It runs in the background."""

        def ask_model() -> PageResult:
            if document.disk_error:
                raise FastDeployVLError(document.disk_error)
            if page.number not in document.asked:
                raise FastDeployVLError("the page has changed, and was not asked for")
            return read()

        return document.stored.cached_or(page, ask_model)

    def _record_page(self, document: _Progress, outcome: FinishedPage | _SkippedPage) -> int:
        """Saves a page or notes its failure, and gives its number."""
        if isinstance(outcome, _SkippedPage):
            number = outcome.number
            error = outcome.error
        else:
            number = outcome.result.number
            error = self._save(document, outcome) or outcome.result.error

        if error and number in document.asked:
            document.failures[number] = error
        document.pending.remove(number)
        return number

    def _save(self, document: _Progress, page: FinishedPage) -> str | None:
        """Saves a page. It gives the error's message if that fails, and otherwise None."""
        if page.rendered is None:
            return None
        try:
            document.stored.save(page.result, page.rendered)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _DISK_FULL:
                document.disk_error = explain(error)
            return explain(error)
        return None

    def _after_last_page(self, document: _Progress) -> None:
        if self._schema:
            self._scheduler.follow_up(document, Job(functools.partial(self._ensure_fields, document)))
        else:
            self._publish(document, None)

    def _ensure_fields(self, document: _Progress) -> _FieldsEnded:
        """Extracts and stores a finished document's fields where needed. It runs in the background."""
        extract_fields = functools.partial(self._extract_fields, document)
        identity = self._fields_model.identity if self._fields_model else None
        try:
            self._folder.fields.ensure(document.stored, document.failures, extract_fields, identity)
        except Exception as error:
            return _FieldsEnded(explain(error))
        return _FieldsEnded()

    def _extract_fields(self, document: _Progress) -> Record:
        assert self._schema
        models = Models(self._model.asker, self._fields_model.asker if self._fields_model else None)
        with self._open(document.report.source) as pages:
            results = document.stored.pages(document.failures)
            return extract(self._schema, models, results, pages.render)

    def _publish(self, document: _Progress, fields_error: str | None) -> None:
        """Writes a document's output files, and fills in its report."""
        report = document.report
        for number, failure in sorted(document.failures.items()):
            report.errors.append(f"page {number}: {failure}")
        if fields_error:
            report.errors.append(f"fields: {fields_error}")
            self._folder.fields.note_failure(report.source, fields_error)

        record = self._folder.fields.record_of(document.stored)
        if record:
            report.fields = record.fields
            report.field_flags = record.flags
            report.field_evidence = record.evidence
            report.warnings += [f"field {name}: {reason}" for name, reason in record.flags.items()]

        try:
            published = self._folder.publish(document.stored, document.failures, record)
        except Exception as error:
            report.errors.append(explain(error))
            return

        report.markdown = published.markdown
        report.json = published.json
        report.chunks = published.chunks
        report.tables = published.tables
        report.pages = sorted(document.asked - document.failures.keys())
        for page in document.stored.pages(document.failures):
            if page.number not in document.asked or page.number in document.failures:
                continue
            report.read_by[page.number] = page.read_by.value
            if page.doubts:
                report.warnings.append(f"page {page.number}: {'; '.join(page.problems)}")
        for path in published.outdated:
            report.warnings.append(
                f"{path} was edited, so it is kept, and may hold the file's earlier content"
            )
