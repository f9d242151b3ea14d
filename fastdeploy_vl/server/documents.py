"""Answers POST /v1/documents: runs `parse`'s pipeline on one uploaded file, which is only ever in memory."""

import asyncio
import base64
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Protocol

from pydantic import Field

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.backends.interface import Backend
from fastdeploy_vl.documents.fields.schema import Schema, read_schema
from fastdeploy_vl.documents.options import check_task, reads_auto
from fastdeploy_vl.documents.sources.selection import page_ranges
from fastdeploy_vl.models.recipe import Choices, Recipe
from fastdeploy_vl.models.registry import recipe_of
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.protocol.requests import ModelRequest
from fastdeploy_vl.server.call import Call, Route
from fastdeploy_vl.server.replies import Json
from fastdeploy_vl.server.saved_pages import load_pages
from fastdeploy_vl.server.service import Service
from fastdeploy_vl.server.upload import MAX_PAGES, Upload, UploadOptions

DOCUMENTS = "/v1/documents"
_FILES_AT_ONCE = 4  # Other uploads wait as their bytes.
_RECIPES_REMEMBERED = 4  # There is one for each pair of a task and a prompt.


class DocumentRequest(ModelRequest):
    file: str | None = Field(default=None, description="A PDF or an image, in base64 or as a data: URL.")
    file_name: str = Field(default="", max_length=10_000, description="The `source` in `fields_csv`.")
    pages: str | None = Field(default=None, max_length=10_000, examples=["1-3,7"])
    password: str | None = None
    task: str | None = None
    prompt: str | None = Field(default=None, min_length=1, max_length=100_000)
    read: Literal["auto", "model"] | None = Field(
        default=None, description="With `auto`, the model gets only what a page's PDF cannot tell."
    )
    headers_footers: bool = False
    images: bool = Field(default=False, description="Whether each page comes with its picture.")
    tables: bool = Field(default=False, description="Whether the reply has each table as CSV.")
    fields_schema: dict[str, Any] | None = Field(
        default=None, alias="schema", description="A JSON Schema of the fields to extract."
    )
    save_pages: bool = Field(default=False, description="Whether each page comes with its `saved`.")
    saved_pages: list[str] = Field(
        default=[], max_length=MAX_PAGES, description="The `saved` of pages that need not be read again."
    )
    stream: bool = False


class RequestBackend(Backend, Protocol):
    """The backend for one request's pages."""

    def close(self) -> None:
        """Cancels the questions that are under way."""


class ServedModel(Protocol):
    """The part of a server's engine that reading documents needs."""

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
    """Holds the route, and limits how many uploads are read at once."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._turns = asyncio.Semaphore(_FILES_AT_ONCE)
        # Joining saved pages needs no model, so it does not wait for long readings.
        self._joining_turns = asyncio.Semaphore(_FILES_AT_ONCE)
        self._threads = ThreadPoolExecutor(3 * _FILES_AT_ONCE, "documents")
        # Choosing a recipe may load a detector, so that has threads of its own and is remembered.
        self._recipe_threads = ThreadPoolExecutor(2 * _FILES_AT_ONCE, "recipes")
        self._recipe = functools.lru_cache(_RECIPES_REMEMBERED)(self._chosen_recipe)
        self.route = Route(DocumentRequest, "Read a PDF or an image", self._read)

    def _chosen_recipe(self, task: str | None, prompt: str | None) -> Recipe:
        model = self._model
        kind = recipe_of(model.checkpoint)
        check_task(kind, task)
        choices = Choices(model.name, task, prompt, {}, None, False, model.checkpoint.folder)
        return kind.from_choices(choices).with_image_options(model.image_options)

    async def _read(self, request: DocumentRequest, call: Call) -> Json | None:
        name, backend = self._model.open_backend(request, call.visit.key)
        if request.stream and not call.send_events:
            raise ApiError(400, "a batch's replies cannot be streamed", param="stream")
        options = await asyncio.to_thread(_checked_options, request)
        saved = await asyncio.to_thread(load_pages, request.saved_pages)
        data = None
        if request.file is not None:
            data = await asyncio.to_thread(_decode_base64, request.file)
        request.file = ""  # Otherwise the upload would be held twice.
        loop = asyncio.get_running_loop()
        recipe = await loop.run_in_executor(self._recipe_threads, self._recipe, request.task, request.prompt)
        asker = Asker(backend, recipe, threading.Event())
        upload = Upload(data, saved, asker, options)
        turns = self._joining_turns if data is None else self._turns
        async with turns:
            try:
                return await self._answer(upload, name, call, stream=request.stream)
            finally:
                upload.cancel()
                backend.close()

    async def _answer(self, upload: Upload, name: str, call: Call, *, stream: bool) -> Json | None:
        """Sends the upload's events as they come, or gathers them into one reply."""
        loop = asyncio.get_running_loop()
        events = upload.events()
        pages: list[Json] = []
        reply = {"model": name, "pages": pages}
        while event := await loop.run_in_executor(self._threads, next, events, None):
            self._model.check_running()
            if event["object"] == "document.start":
                call.visit.notes |= {"model": name, "pages": len(event["numbers"])}

            if stream and call.send_events:
                await call.send_events([event])
            elif event["object"] == "document.page":
                call.held.take(len(repr(event)))
                pages.append(event)
            else:
                reply |= event
        return None if stream else reply | {"object": "document"}


def _checked_options(request: DocumentRequest) -> UploadOptions:
    if request.file is None and (request.fields_schema is not None or not request.saved_pages):
        raise ApiError(400, "file is required, unless saved_pages are only to be joined", param="file")
    return UploadOptions(
        ranges=page_ranges(request.pages),
        password=request.password,
        auto=reads_auto(request.read) and not (request.prompt or request.task),
        margins=request.headers_footers,
        images=request.images,
        tables=request.tables,
        save_pages=request.save_pages,
        schema=None if request.fields_schema is None else _checked_schema(request.fields_schema),
        file_name=request.file_name,
    )


def _checked_schema(given: dict[str, Any]) -> Schema:
    try:
        return read_schema(given)
    except InputError as error:
        raise ApiError(400, str(error), param="schema") from None


def _decode_base64(text: str) -> bytes:
    """Reads base64, which may stand in a data: URL and be broken over lines."""
    encoded = "".join(text.rpartition(",")[2].split())
    try:
        return base64.b64decode(encoded, validate=True)
    except ValueError:
        raise InputError("file must be a file's bytes in base64, or a data: URL") from None
