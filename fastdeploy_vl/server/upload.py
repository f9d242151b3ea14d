"""Reads one uploaded file, and gives the events of `/v1/documents`."""

import base64
import functools
import io
from collections.abc import Iterator, Sequence

from PIL import Image

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents import threads
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.export.blocks import document_markdown, page_markdown
from fastdeploy_vl.documents.export.page_json import page_json
from fastdeploy_vl.documents.reading.pipeline import read_page
from fastdeploy_vl.documents.records import FinishedPage
from fastdeploy_vl.documents.run import Scheduler, page_job
from fastdeploy_vl.documents.sources.isolated import IsolatedFile
from fastdeploy_vl.documents.sources.selection import PageRange, chosen_pages
from fastdeploy_vl.documents.structure.document import PageStream
from fastdeploy_vl.server.rendering import html_of
from fastdeploy_vl.server.replies import Json

MAX_PAGES = 2000  # One request may ask for this many.
_PAGES_AT_ONCE = 4
_PIXELS_AT_ONCE = 12_000_000  # Four A4 pages at 200 dpi are read together, but fewer large ones.
_PREVIEW_SIZE = (1800, 7200)  # A page's picture is sent at no more than this width and height.
_PREVIEW_QUALITY = 88


class Upload:
    """A file that is only ever in memory, and is opened in a child process."""

    def __init__(
        self,
        data: bytes,
        password: str | None,
        ranges: Sequence[PageRange],
        asker: Asker,
        *,
        auto: bool,
        margins: bool,
        images: bool,
    ) -> None:
        self._data = data
        self._password = password
        self._ranges = ranges
        self._asker = asker
        self._auto = auto
        self._margins = margins
        self._images = images
        self._file: IsolatedFile | None = None

    def events(self) -> Iterator[Json]:
        """Yields the start, each page and the end. Every step blocks, so take them off the event loop."""
        self._file = IsolatedFile(self._data, self._asker.recipe.dpi, self._password)
        if self._asker.stop.is_set():  # The client left while the child was starting.
            self._file.close()

        pages = self._file.pages()
        numbers = chosen_pages(self._ranges, pages.count)
        if len(numbers) > MAX_PAGES:
            raise InputError(
                f"there are {len(numbers)} pages, and the limit is {MAX_PAGES}: choose some with `pages`"
            )
        yield {"object": "document.start", "page_count": pages.count, "numbers": numbers}

        read = functools.partial(read_page, asker=self._asker, check=True, auto=self._auto)
        jobs = ((number, page_job(pages, number, read)) for number in numbers)
        scheduler: Scheduler[int, FinishedPage] = Scheduler(
            _PAGES_AT_ONCE, in_order=True, max_pixels=_PIXELS_AT_ONCE
        )
        stream = PageStream()
        results = []
        for _, page in scheduler.run(jobs):
            results.append(page.result)
            yield self._page_event(page, stream)

        markdown = document_markdown(results, margins=self._margins)
        yield {"object": "document.end", "markdown": markdown}

    def cancel(self) -> None:
        """Ends the reading and the child process, without waiting for either."""
        self._asker.stop.set()
        if self._file:
            threads.start(self._file.close)

    def _page_event(self, page: FinishedPage, stream: PageStream) -> Json:
        """Gives the page's JSON with its Markdown and HTML. Unlike a file's, it leaves out no empty field."""
        result = stream.structured(page.result)
        event = {"object": "document.page", **page_json(result)}
        if result.failed:
            return event

        event["rotation"] = result.rotation
        event["markdown"] = page_markdown(result, margins=self._margins, spelling=stream.survey.spelling)
        for fields, element in zip(event["elements"], result.elements, strict=True):
            fields.update(confidence=element.confidence, doubt=element.doubt, html=html_of(element))
        image = page.upright_image() if self._images else None
        if image:
            event["image"] = _preview(image)
        return event


def _preview(image: Image.Image) -> str:
    image.thumbnail(_PREVIEW_SIZE)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=_PREVIEW_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getbuffer()).decode()}"
