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
from typing import Any

from PIL import Image
from pydantic import Field

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.asking import Asker
from fastdeploy_vl.documents.backends import Embedded
from fastdeploy_vl.documents.blocks import blocks_of, markdown_of
from fastdeploy_vl.documents.isolated import IsolatedFile
from fastdeploy_vl.documents.reader import Reader, check_task
from fastdeploy_vl.documents.sources import page_ranges
from fastdeploy_vl.documents.streaming import ParsedPage, in_order, start_page
from fastdeploy_vl.models.recipe import Choices, Recipe
from fastdeploy_vl.models.registry import recipe_of
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.protocol.requests import ModelRequest
from fastdeploy_vl.server.call import Call
from fastdeploy_vl.server.rendering import html_of
from fastdeploy_vl.server.replies import Json
from fastdeploy_vl.server.service import Service

DOCUMENTS = "/v1/documents"
MAX_PAGES = 2000  # of one request
_FILES_AT_ONCE, _PAGES_AT_ONCE = 4, 4  # other files wait as their bytes
_SHOWN_SIDE = 1800


class DocumentRequest(ModelRequest):
    file: str = Field(description="A PDF, a TIFF or an image, in base64 or as a data: URL.")
    pages: str | None = Field(default=None, max_length=10_000, examples=["1-3,7"])
    password: str | None = None
    task: str | None = None
    prompt: str | None = Field(default=None, min_length=1, max_length=100_000)
    headers_footers: bool = False
    images: bool = Field(default=False, description="Whether each page comes with its picture.")
    stream: bool = False


class Documents:
    def __init__(self, service: Service, names: ServedNames) -> None:
        self._service, self._names, self._turns = service, names, asyncio.Semaphore(_FILES_AT_ONCE)
        self._threads = ThreadPoolExecutor(2 * _FILES_AT_ONCE, "documents")
        self._recipe = functools.lru_cache(4)(self._chosen_recipe)  # choosing one may load a detector

    def _chosen_recipe(self, task: str | None, prompt: str | None) -> Recipe:
        engine = self._service.engine
        check_task(kind := recipe_of(engine.checkpoint), task)
        choices = Choices(self._names.base[0], task, prompt, {}, None, False, engine.checkpoint.folder)
        return kind.chosen(choices).fitted(engine.image_options)

    async def read(self, request: DocumentRequest, call: Call) -> Json | None:
        name, lora = self._names.resolve(request.model, request.lora_path)
        if request.stream and not call.send_events:
            raise ApiError(400, "a batch's replies cannot be streamed", param="stream")
        ranges, run, stop = page_ranges(request.pages), self._service.run, threading.Event()
        data, request.file = await run(lambda: _decoded(request.file)), ""
        recipe = await run(lambda: self._recipe(request.task, request.prompt), with_images=True)
        backend = Embedded(self._service.engine, None, lora, self._service.caller(call.visit.key))
        reader = Reader(
            Asker(backend, recipe, stop), ranges, recipe.dpi, _PAGES_AT_ONCE, margins=request.headers_footers
        )
        file, loop = IsolatedFile(data, recipe.dpi, request.password), asyncio.get_running_loop()
        events, whole = _events(file, reader, request.images), {"model": name, "pages": list[Json]()}
        async with self._turns:
            try:
                while event := await loop.run_in_executor(self._threads, next, events, None):
                    if reason := self._service.engine.stopped:
                        raise ApiError(503, reason)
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
