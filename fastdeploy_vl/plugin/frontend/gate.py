"""What stands in front of FastDeploy's HTTP routes: it admits a request whole, or refuses it with a 4xx.

FastDeploy drops the fields that it does not know, prepares prompts on its event loop, answers every fault
with a 500, and passes some on to its worker. It has no plugin group for its server, so the input processor
puts this into the app of its process.
"""

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pydantic_core
from fastdeploy import envs
from fastdeploy.utils import api_server_logger, parse_quantization
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_vl.checkpoint.identity import model_identity
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.frontend import conversions
from fastdeploy_vl.plugin.frontend.admission import admit_body
from fastdeploy_vl.plugin.frontend.exchange import Exchange, attended
from fastdeploy_vl.plugin.installation import SERVER
from fastdeploy_vl.protocol import entrance
from fastdeploy_vl.protocol.body import load_object, too_large
from fastdeploy_vl.protocol.callers import (
    ALLOWED_HOSTS_VARIABLE,
    ALLOWED_ORIGINS_VARIABLE,
    HostRule,
    origins_in,
)
from fastdeploy_vl.protocol.entrance import VISIT, Entrance
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.events import DONE, encode_events
from fastdeploy_vl.protocol.requests import CHAT, COMPLETIONS, DETOKENIZE, EMBEDDINGS, TOKENIZE

_ID_PREFIXES = {CHAT: "chatcmpl-", COMPLETIONS: "cmpl-"}
# These need a pooling model or dynamic weights, and would stop the worker.
_CLOSED = ("/v1/embeddings", "/v1/reward", "/v1/sleep", "/v1/wakeup", "/v1/update_weights")
Result = TypeVar("Result")
_IMAGE_THREADS = 8  # each may hold a decoded image, or wait for a download


def guard_server() -> None:
    """Does nothing unless this process runs FastDeploy's API server."""
    modules = sys.modules.get(SERVER), sys.modules["__main__"]
    server = next((m for m in modules if getattr(getattr(m, "__spec__", None), "name", None) == SERVER), None)
    if server is None or any(entry.cls is Gate for entry in server.app.user_middleware):
        return
    allowed = [os.environ.get(ALLOWED_HOSTS_VARIABLE, "")]
    hosts = HostRule(
        server.args.host,
        allowed,
        has_key=bool(server.tokens),
        origins=origins_in([os.environ.get(ALLOWED_ORIGINS_VARIABLE, "")]),
    )
    asked = parse_quantization(server.args.quantization) or {}
    scheme = asked.get("quantization") if len(asked) < 2 else str(asked)
    identity = model_identity(open_family(server.args.model).checkpoint, scheme)
    # The first is outermost.
    server.app.user_middleware.insert(0, Middleware(Entrance, server.tokens, hosts))
    server.app.user_middleware.append(Middleware(Gate, len(server.tokens) > 1, identity))
    entrance.logger.addHandler(logging.StreamHandler())
    entrance.logger.setLevel(logging.INFO)
    entrance.logger.propagate = False
    logging.getLogger("uvicorn.access").addFilter(lambda _record: False)  # our line takes its place
    server.app.middleware_stack = None  # to have it built again
    os.environ.pop("FD_API_KEY", None)  # the app has read it, and /config-info would show it to anyone
    if not envs.FD_DEBUG:
        api_server_logger.setLevel(logging.WARNING)  # its notices hold prompts, replies and API keys


class Gate:
    def __init__(self, app: ASGIApp, several_keys: bool, identity: str) -> None:
        self._app, self._several_keys, self._identity = app, several_keys, identity
        self._image_threads, self._held_bytes = ThreadPoolExecutor(_IMAGE_THREADS, "admit"), 0
        # Apart from those, which may all be waiting for the memory that these requests hold.
        self._encoding_threads = ThreadPoolExecutor(_IMAGE_THREADS, "embed")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        path = route if scope.get("method") == "POST" else ""
        if path in _CLOSED:
            return await ApiError(404, f"this model has no {path}").response()(scope, receive, send)
        if scope.get("method") == "GET" and route == "/v1/models":
            listing = (await scope["app"].state.model_handler.list_models()).model_dump()
            listing["data"] = [card | {"identity": self._identity} for card in listing["data"]]
            return await JSONResponse(listing)(scope, receive, send)
        if path not in (*_ID_PREFIXES, EMBEDDINGS, TOKENIZE, DETOKENIZE):
            return await self._app(scope, receive, send)
        server, visit, request = scope["app"].state, scope[VISIT], Request(scope, receive)
        exchange = Exchange(cache_scope=visit.key if self._several_keys else b"")

        def admit(data: bytes) -> dict[str, Any]:
            if path in _ID_PREFIXES:
                return admit_body(load_object(data), server, exchange, visit.request_id, chat=path == CHAT)
            return conversions.with_tokenizer(path, data, server)

        try:
            body = await (
                self._embed(request, exchange)
                if path == EMBEDDINGS
                else self._admit(request, exchange, admit)
            )
        except Exception as error:
            failure = ApiError(499, "the client has left") if isinstance(error, ClientDisconnect) else error
            return await ApiError.of(failure).response()(scope, receive, send)
        if path in _ID_PREFIXES:
            visit.notes |= {
                "model": body["model"],
                "prompt_tokens": sum(len(each.task["prompt_token_ids"]) for each in exchange.prompts),
            }
            return await self._forward(
                scope, body, exchange, receive, _reporting(exchange, scope, receive, send)
            )
        content = await asyncio.to_thread(pydantic_core.to_json, body)
        return await Response(content, media_type="application/json")(scope, receive, send)

    async def _forward(
        self, scope: Scope, body: dict[str, Any], exchange: Exchange, receive: Receive, send: Send
    ) -> None:
        prefix = _ID_PREFIXES[scope["path"].removeprefix(scope.get("root_path", ""))]
        body["request_id"] = prefix + body["request_id"].removeprefix(prefix)
        arrays = (
            array
            for image in exchange.prompts[0].images
            for array in (*image.inputs.values(), image.features)
        )
        with self._holding(sum(array.nbytes for array in arrays if array is not None)):
            async with attended(scope["app"].state.engine_client, body["request_id"], exchange, receive):
                await self._app(*_with_body(scope, body), send)

    async def _embed(self, request: Request, exchange: Exchange) -> dict[str, Any]:
        """Only the worker has the tower. Each image goes there with a request for one token."""
        server, loop = request.scope["app"].state, asyncio.get_running_loop()
        encoding = await self._admit(
            request, exchange, lambda data: conversions.Encoding(data, server, exchange)
        )
        scope = {**request.scope, "path": request.scope.get("root_path", "") + COMPLETIONS}

        async def discard(_message: Message) -> None:
            pass

        with self._holding(encoding.size), contextlib.closing(encoding):
            for index in range(len(encoding.images)):
                body = await loop.run_in_executor(self._encoding_threads, encoding.request_for, index)
                await self._forward(dict(scope), body, exchange, request.receive, discard)
                if exchange.failure or await request.is_disconnected():
                    raise exchange.failure or ClientDisconnect
            return await loop.run_in_executor(self._encoding_threads, encoding.answer)

    @contextlib.contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        self._held_bytes += size
        try:
            yield
        finally:
            self._held_bytes -= size

    async def _admit(self, request: Request, exchange: Exchange, admit: Callable[[bytes], Result]) -> Result:
        """Reads the body, and gives it to `admit` on another thread."""
        limits, data = request.scope["app"].state.engine_client.data_processor.limits, bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > limits.max_body_bytes:
                raise too_large(limits.max_body_bytes)
        threads = self._image_threads if b'"image' in data else None  # so that no text waits behind images

        def in_turn() -> Result:
            """FastDeploy's queue holds pixels. While it has too many, images wait here as their files."""
            while threads and self._held_bytes > limits.held_bytes and not exchange.abandoned:
                time.sleep(0.02)
            return admit(bytes(data))

        admitting = asyncio.get_running_loop().run_in_executor(threads, in_turn)
        while not admitting.done():
            await asyncio.wait([admitting], timeout=0.1)
            exchange.abandoned = await request.is_disconnected()
        if exchange.abandoned and not admitting.exception():
            raise ClientDisconnect
        return admitting.result()


def _with_body(scope: Scope, body: dict[str, Any]) -> tuple[Scope, Receive]:
    """Nothing follows the body, since `attended` deals with a client that leaves."""
    messages: asyncio.Queue[Message] = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": pydantic_core.to_json(body)})
    headers = [pair for pair in scope["headers"] if pair[0] not in (b"content-type", b"content-length")]
    return {**scope, "headers": [*headers, (b"content-type", b"application/json")]}, messages.get


def _reporting(exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> Send:
    """Once the exchange has failed, the error takes the place of whatever FastDeploy sends."""
    reported = False

    async def send_or_report(message: Message) -> None:
        nonlocal reported
        if exchange.failure is None:
            await send(message)
        elif not reported:
            reported, error = True, ApiError.of(exchange.failure)
            if message["type"] == "http.response.start":
                await error.response()(scope, receive, send)
            else:
                await send({"type": "http.response.body", "body": encode_events([error.body(), DONE])})

    return send_or_report
