"""`parse` and `read_pages`, which docs/documents.md describes."""

import contextlib
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from PIL import Image

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.validation import boolean, is_url, user_path
from fastdeploy_vl.documents.export.blocks import page_markdown
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.model import open_model
from fastdeploy_vl.documents.options import Location, ReadingOptions, ReadingPlan, plan_reading
from fastdeploy_vl.documents.page_jobs import PageJobs
from fastdeploy_vl.documents.parsing import ParsedDocuments, open_parser
from fastdeploy_vl.documents.records import FinishedPage
from fastdeploy_vl.documents.run import Job, QuickJob, Scheduler
from fastdeploy_vl.documents.sources.finding import find_files
from fastdeploy_vl.documents.sources.opening import open_pages
from fastdeploy_vl.documents.sources.selection import chosen_pages
from fastdeploy_vl.documents.store.layout import OutputOptions, is_our_output, locked
from fastdeploy_vl.documents.structure.document import PageStream
from fastdeploy_vl.documents.writing_options import WritingOptions, plan_writing

if TYPE_CHECKING:
    from fastdeploy_vl.predictor import Predictor

FileBytes: TypeAlias = bytes | bytearray | memoryview
Source: TypeAlias = Location | FileBytes
_SourceName: TypeAlias = Path | int
_Unopened: TypeAlias = str  # This is the error of a source that could not be opened.
_Outcome: TypeAlias = FinishedPage | _Unopened


@dataclass(frozen=True)
class _Document:
    """One file that `read_pages` is reading."""

    name: _SourceName
    stream: PageStream


@dataclass(frozen=True)
class ParsedPage:
    """A page from `read_pages`."""

    source: Path | int  # Bytes are known by their place among the sources, from 0.
    number: int | None  # Pages count from 1. It is None if the source could not be opened.
    markdown: str = ""
    elements: list[Element] = field(default_factory=list)
    image: Image.Image | None = field(default=None, repr=False)  # It is upright, as the boxes lie on it.
    rotation: int = 0
    problems: list[str] = field(default_factory=list)
    error: str | None = None
    read_by: str | None = None  # It is "pdf", "pdf+model", "model" or "none", unless the page failed.


def parse(
    model: "Location | Predictor",
    files: Location | Iterable[Location],
    output: Location,
    *,
    schema: Location | Mapping[str, Any] | None = None,
    fields_model: Location | None = None,
    fields_server: str | None = None,
    fields_api_key: str | None = None,
    chunks: bool = False,
    tables: bool = False,
    page_markers: bool = False,
    keep_folders: bool = False,
    draw: bool = False,
    **reading: Any,
) -> ParsedDocuments:
    """Turns PDFs, images and folders into Markdown and JSON in `output`; docs/documents.md has the options.

    A file or a page that fails is reported in the result's `errors`, and raises nothing.
    """
    paths = [_local_path("each file", file) for file in one_or_many(files)]
    folder = _local_path("output", output)
    mirrored = _common_folder(paths) if boolean("keep_folders", keep_folders) else None
    options = WritingOptions(
        schema=schema,
        fields_model=fields_model,
        fields_server=fields_server,
        fields_api_key=fields_api_key,
        chunks=chunks,
        tables=tables,
        page_markers=page_markers,
        draw=draw,
    )
    writing = plan_writing(options)
    outputs = OutputOptions(folder, mirrored, writing.extras, writing.page_markers)
    plan = plan_reading(model, ReadingOptions(**reading))

    with locked(folder), open_parser(plan, writing) as parser:
        return parser.parse(find_files(paths, is_our_output), outputs)


def read_pages(
    model: "Location | Predictor", sources: Source | Iterable[Source], **reading: Any
) -> Generator[ParsedPage, None, None]:
    """Yields the pages of files, folders or files' bytes in order. The options are `parse`'s.

    A file or a page that fails gives a page with an `error`. Closing the iterator ends the reading.
    """
    plan = plan_reading(model, ReadingOptions(**reading))  # A mistake is raised by this call already.
    return _stream_pages(one_or_many(sources), plan)


def _stream_pages(sources: Iterable[Any], plan: ReadingPlan) -> Generator[ParsedPage, None, None]:
    with open_model(plan) as model, contextlib.closing(PageJobs(plan, model)) as jobs:
        scheduler: Scheduler[_Document, _Outcome] = Scheduler(
            plan.batch_size, in_order=True, max_quick_jobs=jobs.max_quick_jobs
        )
        for document, outcome in scheduler.run(_page_jobs(sources, plan, jobs)):
            if isinstance(outcome, FinishedPage):
                yield _public_view(document, outcome, plan.margins)
            else:
                yield ParsedPage(document.name, None, error=outcome)


def _page_jobs(
    sources: Iterable[Any], plan: ReadingPlan, jobs: PageJobs
) -> Iterator[tuple[_Document, Job[_Outcome] | QuickJob[_Outcome]]]:
    for name, content in _named_files(sources):
        document = _Document(name, PageStream())
        try:
            with open_pages(content, plan.dpi, plan.password) as pages:
                for number in chosen_pages(plan.ranges, pages.count):
                    yield document, jobs.job(pages, number)
        except (FastDeployVLError, OSError) as error:
            yield document, Job.done(explain(error))


def _named_files(sources: Iterable[Any]) -> Iterator[tuple[_SourceName, Path | bytes]]:
    for place, source in enumerate(sources):
        if isinstance(source, FileBytes):
            yield place, bytes(source)
            continue
        for file in find_files([_local_path("each source", source)], is_our_output).files:
            yield file, file


def _public_view(document: _Document, page: FinishedPage, margins: bool) -> ParsedPage:
    result = document.stream.structured(page.result)
    return ParsedPage(
        source=document.name,
        number=result.number,
        markdown=page_markdown(result, margins=margins, spelling=document.stream.survey.spelling),
        elements=list(result.elements),
        image=page.upright_image(),
        rotation=result.rotation,
        problems=result.problems,
        error=result.error,
        read_by=None if result.failed else result.read_by.value,
    )


def one_or_many(given: object) -> Iterable[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str | os.PathLike | FileBytes):
        return given
    return [given]


def _local_path(name: str, value: object) -> Path:
    if is_url(value):
        raise InputError(f"{name} must be a local path; parse_corpus takes URLs")
    return user_path(name, value)


def _common_folder(paths: Iterable[Path]) -> Path | None:
    folders = [os.path.abspath(path if os.path.isdir(path) else path.parent) for path in paths]
    return Path(os.path.commonpath(folders)) if folders else None
