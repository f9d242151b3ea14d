"""Lets `/v1/documents` put its questions to FastDeploy's engine, as chat requests within this process."""

import asyncio
import queue
import uuid
from collections.abc import Callable
from typing import Any

from starlette.types import Message

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.backends.interface import (
    Chunk,
    Chunks,
    Result,
    Stream,
    messages_of,
    no_repeat_fields,
    response_format,
    token_limit,
)
from fastdeploy_vl.models.recipe import Question
from fastdeploy_vl.plugin.frontend.admission import admit_body, served_name
from fastdeploy_vl.plugin.frontend.exchange import Exchange
from fastdeploy_vl.plugin.frontend.forwarding import Forwarder
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.requests import CHAT, ModelRequest

_RETRY_SECONDS = 0.25  # A question waits this long for a place whenever the server is full.


class FastDeployModel:
    """The `ServedModel` of FastDeploy's server. `server` is the state of its application."""

    def __init__(self, server: Any, forwarder: Forwarder, several_keys: bool) -> None:
        self._server = server
        self._forwarder = forwarder
        self._several_keys = several_keys
        self.name = server.model_handler.model_name()
        self.checkpoint = server.engine_client.data_processor.checkpoint
        self.image_options = server.engine_client.data_processor.image_options

    def open_backend(self, request: ModelRequest, cache_scope: bytes) -> tuple[str, "ChatBackend"]:
        name = served_name(self._server, request.model, request.lora_path)
        scope = cache_scope if self._several_keys else b""
        return name, ChatBackend(self._server, self._forwarder, name, scope)

    def check_running(self) -> None:
        """Has nothing to check, since FastDeploy ends its server when a worker dies."""


class ChatBackend:
    """The `Backend` that asks FastDeploy. It is made on the event loop, and called from page threads."""

    crops_at_once = Embedded.crops_at_once

    def __init__(self, server: Any, forwarder: Forwarder, model: str, cache_scope: bytes) -> None:
        self._server = server
        self._forwarder = forwarder
        self._model = model
        self._cache_scope = cache_scope
        self._loop = asyncio.get_running_loop()
        self._closed = False
        self._cancellations: set[asyncio.Event] = set()  # There is one for each question under way.
        self.context: int = server.engine_client.max_model_len

    def attempt(self, work: Callable[[Stream], Result]) -> Result:
        return work(self.stream)

    def stream(self, question: Question) -> Chunks:
        chunks: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()  # None marks the end.
        exchange = Exchange(self._cache_scope, listener=lambda *parts: chunks.put(Chunk(*parts)))
        self._forwarder.wait_for_room(exchange)
        body = admit_body(self._fields(question), self._server, exchange, uuid.uuid4().hex, chat=True)

        cancelled = asyncio.Event()
        asking = asyncio.run_coroutine_threadsafe(self._ask(body, exchange, cancelled), self._loop)
        asking.add_done_callback(lambda _: chunks.put(None))
        try:
            yield from iter(chunks.get, None)
        finally:
            self._loop.call_soon_threadsafe(cancelled.set)
        asking.result()
        if self._closed:
            raise FastDeployVLError("the reading was cancelled")
        if exchange.failure:
            raise FastDeployVLError(str(exchange.failure))

    def close(self) -> None:
        """Cancels the questions that are under way. Call it on the event loop."""
        self._closed = True
        for cancelled in self._cancellations:
            cancelled.set()

    def _fields(self, question: Question) -> dict[str, Any]:
        return {
            "model": self._model,
            "messages": messages_of({"type": "image", "image": question.image}, question.prompt),
            "max_tokens": token_limit(None, question),
            "logprobs": self._server.engine_client.enable_logprob,
            "skip_special_tokens": False if question.special_tokens else None,
            "response_format": response_format(question),
            "mm_processor_kwargs": dict(question.options or {}),
            **no_repeat_fields(question, self._server.engine_client.data_processor.id_of),
        }

    async def _ask(self, body: dict[str, Any], exchange: Exchange, cancelled: asyncio.Event) -> None:
        """Forwards the request, and tries again for as long as the server is full."""

        async def receive() -> Message:
            await cancelled.wait()
            return {"type": "http.disconnect"}

        self._cancellations.add(cancelled)
        try:
            while not (self._closed or cancelled.is_set()):
                await self._forwarder.forward(CHAT, body, exchange, receive)
                if not _is_queue_full(exchange.failure):
                    return
                exchange.failure = None
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._cancellations.discard(cancelled)


def _is_queue_full(failure: Exception | None) -> bool:
    return isinstance(failure, ApiError) and failure.code == "queue_full"
