"""POST /v1/documents: `parse`'s pipeline for one uploaded file, which is only ever in memory."""

import asyncio
import base64
import contextlib
import functools
import io
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, Protocol

from PIL import Image
from pydantic import Field

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.backends.interface import Backend, Embedded
from fastdeploy_vl.documents.export.blocks import blocks_of, markdown_of
from fastdeploy_vl.documents.options import Reader, check_task
from fastdeploy_vl.documents.sources.isolated import IsolatedFile
from fastdeploy_vl.documents.sources.opening import page_ranges
from fastdeploy_vl.documents.streaming import ParsedPage, in_order, start_page
from fastdeploy_vl.models.recipe import Choices, Recipe
from fastdeploy_vl.models.registry import recipe_of
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.protocol.requests import ModelRequest
from fastdeploy_vl.server.call import Call, Route
from fastdeploy_vl.server.rendering import html_of
from fastdeploy_vl.server.replies import Json
from fastdeploy_vl.server.service import Service

DOCUMENTS = "/v1/documents"
MAX_PAGES = 2000  # of one request
_FILES_AT_ONCE, _PAGES_AT_ONCE = 4, 4  # other files wait as their bytes
_SHOWN_SIDE = 1800
_RECIPES_REMEMBERED = 4  # There is one for each pair of a task and a prompt.


class DocumentRequest(ModelRequest):
    file: str = Field(description="A PDF, a TIFF or an image, in base64 or as a data: URL.")
    pages: str | None = Field(default=None, max_length=10_000, examples=["1-3,7"])
    password: str | None = None
    task: str | None = None
    prompt: str | None = Field(default=None, min_length=1, max_length=100_000)
    headers_footers: bool = False
    images: bool = Field(default=False, description="Whether each page comes with its picture.")
    stream: bool = False


class RequestBackend(Backend, Protocol):
    """The backend for one request's pages."""

    def close(self) -> None:
        """Cancels the questions that are under way."""


class ServedModel(Protocol):
    """What reading documents needs of a server's engine."""

    name: str
    checkpoint: Checkpoint
    image_options: Any

    def open_backend(self, request: ModelRequest, cache_scope: bytes) -> tuple[str, RequestBackend]:
        """Gives the name of the model that the request asks for, and a backend that asks that model."""

    def check_running(self) -> None:
        """Raises if the engine has stopped."""


class EmbeddedModel:
    """The `ServedModel` of the built-in engine."""

    def __init__(self, service: Service, names: ServedNames) -> None:
        self._service = service
        self._names = names
        self.name = names.base[0]
        self.checkpoint = service.engine.checkpoint
        self.image_options = service.engine.image_options

    def open_backend(self, request: ModelRequest, cache_scope: bytes) -> tuple[str, RequestBackend]:
        name, lora = self._names.resolve(request.model, request.lora_path)
        return name, Embedded(self._service.engine, None, lora, self._service.caller(cache_scope))

    def check_running(self) -> None:
        if reason := self._service.engine.stopped:
            raise ApiError(503, reason)


class Documents:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._turns = asyncio.Semaphore(_FILES_AT_ONCE)
        self._threads = ThreadPoolExecutor(2 * _FILES_AT_ONCE, "documents")
        # Choosing a recipe may load a detector, so that has threads of its own and is remembered.
        self._recipe_threads = ThreadPoolExecutor(2 * _FILES_AT_ONCE, "recipes")
        self._recipe = functools.lru_cache(_RECIPES_REMEMBERED)(self._chosen_recipe)
        self.route = Route(DocumentRequest, "Read a PDF or an image", self._read)

    def _chosen_recipe(self, task: str | None, prompt: str | None) -> Recipe:
        model = self._model
        kind = recipe_of(model.checkpoint)
        check_task(kind, task)
        choices = Choices(model.name, task, prompt, {}, None, False, model.checkpoint.folder)
        return kind.chosen(choices).fitted(model.image_options)

    async def _read(self, request: DocumentRequest, call: Call) -> Json | None:
        name, backend = self._model.open_backend(request, call.visit.key)
        if request.stream and not call.send_events:
            raise ApiError(400, "a batch's replies cannot be streamed", param="stream")
        ranges = page_ranges(request.pages)
        data = await asyncio.to_thread(_decoded, request.file)
        request.file = ""  # Otherwise the upload would be held twice.
        loop = asyncio.get_running_loop()
        recipe = await loop.run_in_executor(self._recipe_threads, self._recipe, request.task, request.prompt)
        stop = threading.Event()
        reader = Reader(
            Asker(backend, recipe, stop), ranges, recipe.dpi, _PAGES_AT_ONCE, margins=request.headers_footers
        )
        file = IsolatedFile(data, recipe.dpi, request.password)
        events, whole = _events(file, reader, request.images), {"model": name, "pages": list[Json]()}
        async with self._turns:
            try:
                while event := await loop.run_in_executor(self._threads, next, events, None):
                    self._model.check_running()
                    if request.stream and call.send_events:
                        await call.send_events([event])
                    elif event["object"] == "document.page":
                        call.held.take(len(repr(event)))
                        whole["pages"].append(event)  # type: ignore[attr-defined]
                    else:
                        whole |= event
                    call.visit.notes |= (
                        {"model": name, "pages": len(event["numbers"])} if "numbers" in event else {}
                    )
            finally:
                stop.set()
                backend.close()
                threading.Thread(target=file.close).start()  # it may wait for a moment
        return None if request.stream else whole | {"object": "document"}


def _decoded(text: str) -> bytes:
    with contextlib.suppress(ValueError):
        if data := base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True):
            return data
    raise InputError("file must be a file's bytes in base64, or a data: URL")


def _events(file: IsolatedFile, reader: Reader, images: bool) -> Iterator[Json]:
    pages, texts = file.pages(), list[Json]()
    if len(numbers := pages.chosen(reader.ranges)) > MAX_PAGES:
        raise InputError(
            f"there are {len(numbers)} pages, and the limit is {MAX_PAGES}: choose some with `pages`"
        )
    yield {"object": "document.start", "page_count": pages.count, "numbers": numbers}
    for page in in_order((start_page(0, number, pages, reader) for number in numbers), reader.batch_size):
        texts.append(described := _described(page))
        yield {
            "object": "document.page",
            **described,
            **({"image": _shown(page.image)} if images and page.image else {}),
        }
    yield {
        "object": "document.end",
        "markdown": "".join(markdown_of(blocks_of(texts, margins=reader.margins))),
    }


def _described(page: ParsedPage) -> dict[str, Any]:
    if not page.image:
        return {"page": page.number, "error": page.error}
    return {
        "page": page.number,
        "width": page.image.width,
        "height": page.image.height,
        "rotation": page.rotation,
        "problems": page.problems,
        "markdown": page.markdown,
        "elements": [asdict(element) | {"html": html_of(element)} for element in page.elements],
    }


def _shown(image: Image.Image) -> str:
    image, file = image.copy(), io.BytesIO()
    image.thumbnail((_SHOWN_SIDE, 4 * _SHOWN_SIDE))
    image.save(file, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getbuffer()).decode()}"
