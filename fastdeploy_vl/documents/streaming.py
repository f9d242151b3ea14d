"""`read_pages`: pages in order as they are read, with no output folder."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from PIL import Image

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.validation import user_path
from fastdeploy_vl.documents.export.markdown import to_markdown
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.options import Location, Reader, ReadingOptions, ReadingPlan
from fastdeploy_vl.documents.reading.pipeline import read_page
from fastdeploy_vl.documents.sources.opening import Pages, find_files, open_pages
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.store.slots import is_our_output

if TYPE_CHECKING:
    from fastdeploy_vl.predictor import Predictor

Source: TypeAlias = Location | bytes | bytearray | memoryview


@dataclass(frozen=True)
class ParsedPage:
    source: Path | int  # bytes are known by their place among the sources, from 0
    number: int | None  # from 1; None if the source could not be opened
    markdown: str = ""
    elements: list[Element] = field(default_factory=list)
    image: Image.Image | None = field(default=None, repr=False)  # upright, as the boxes lie on it
    rotation: int = 0
    problems: list[str] = field(default_factory=list)
    error: str | None = None


def read_pages(
    model: "Location | Predictor", sources: Source | Iterable[Source], **reading: Any
) -> Generator[ParsedPage, None, None]:
    """Takes paths of files and folders, or files' bytes. The options are `parse`'s.

    A file or a page that fails gives a page with an `error`. Closing the iterator ends the reading.
    """
    plan = ReadingPlan(model, ReadingOptions(**reading))  # so that a mistake is raised by this call
    single = isinstance(sources, str | os.PathLike | bytes | bytearray | memoryview) or not isinstance(
        sources, Iterable
    )

    def pages() -> Generator[ParsedPage, None, None]:
        with plan.opened() as reader:
            yield from in_order(_all_started([sources] if single else sources, reader), reader.batch_size)  # type: ignore[arg-type]

    return pages()


def in_order(started: Iterable[Future[ParsedPage]], at_once: int) -> Iterator[ParsedPage]:
    """Takes only so many ahead, which bounds the pages in memory."""
    window: deque[Future[ParsedPage]] = deque()
    for future in started:
        window.append(future)
        while window and (len(window) >= at_once or window[0].done()):
            yield window.popleft().result()
    while window:
        yield window.popleft().result()


def start_page(source: Path | int, number: int, pages: Pages, reader: Reader) -> Future[ParsedPage]:
    """Renders it here, and reads it on a daemon thread, so that Ctrl-C waits for no silent server."""
    future = Future[ParsedPage]()

    def failed(error: Exception) -> None:
        future.set_result(ParsedPage(source, number, error=explain(error)))

    def read(page: Page) -> None:
        try:
            reading = read_page(page, reader.asker, check=reader.check)
            markdown = to_markdown(reading.elements, {}, margins=reader.margins)
            image = page.image.rotate(-reading.rotation, expand=True)
        except Exception as error:
            return failed(error)
        future.set_result(
            ParsedPage(source, number, markdown, reading.elements, image, reading.rotation, reading.problems)
        )
        return None

    try:
        threading.Thread(target=read, args=[pages.render(number)], daemon=True).start()
    except Exception as error:
        failed(error)
    return future


def _all_started(sources: Iterable[Any], reader: Reader) -> Iterator[Future[ParsedPage]]:
    for place, source in enumerate(sources):
        if isinstance(source, bytes | bytearray | memoryview):
            yield from _started(place, bytes(source), reader)
        else:
            for file in find_files([user_path("each source", source)], is_our_output).files:
                yield from _started(file, file, reader)


def _started(name: Path | int, source: Path | bytes, reader: Reader) -> Iterator[Future[ParsedPage]]:
    try:
        with open_pages(source, reader.dpi, reader.password) as pages:
            for number in pages.chosen(reader.ranges):
                yield start_page(name, number, pages, reader)
    except (FastDeployVLError, OSError) as error:
        (future := Future[ParsedPage]()).set_result(ParsedPage(name, None, error=explain(error)))
        yield future
