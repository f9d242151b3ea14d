"""What stands in front of FastDeploy's HTTP routes: it admits a request whole, or refuses it with a 4xx.

FastDeploy drops the fields that it does not know, prepares prompts on its event loop, answers every fault
with a 500, and passes some on to its worker. It has no plugin group for its server, so the input processor
puts this into the app of its process.
"""

import asyncio
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pydantic_core
from fastdeploy import envs
from fastdeploy.utils import api_server_logger, parse_quantization
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_vl.checkpoint.identity import model_identity
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.admission import admit_body
from fastdeploy_vl.plugin.exchange import Exchange, attended
from fastdeploy_vl.plugin.installation import SERVER
from fastdeploy_vl.protocol.body import load_object, too_large
from fastdeploy_vl.protocol.callers import ALLOWED_HOSTS_VARIABLE, HostRule, bearer_token
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.events import DONE, encode_events

_ID_PREFIXES = {"/v1/chat/completions": "chatcmpl-", "/v1/completions": "cmpl-"}
# These need a pooling model or dynamic weights, and would stop the worker.
_CLOSED = ("/v1/embeddings", "/v1/reward", "/v1/sleep", "/v1/wakeup", "/v1/update_weights")
_IMAGE_THREADS = 8  # each may hold a decoded image, or wait for a download


def guard_server() -> None:
    """Does nothing unless this process runs FastDeploy's API server."""
    modules = sys.modules.get(SERVER), sys.modules["__main__"]
    server = next((m for m in modules if getattr(getattr(m, "__spec__", None), "name", None) == SERVER), None)
    if server is None or any(entry.cls is Gate for entry in server.app.user_middleware):
        return
    allowed = [os.environ.get(ALLOWED_HOSTS_VARIABLE, "")]
    hosts = HostRule(server.args.host, allowed, has_key=bool(server.tokens))
    asked = parse_quantization(server.args.quantization) or {}
    scheme = asked.get("quantization") if len(asked) < 2 else str(asked)
    identity = model_identity(open_family(server.args.model).checkpoint, scheme)
    # The last is innermost, so behind the API key.
    server.app.user_middleware.append(Middleware(Gate, hosts, len(server.tokens) > 1, identity))
    server.app.middleware_stack = None  # to have it built again
    os.environ.pop("FD_API_KEY", None)  # the app has read it, and /config-info would show it to anyone
    if not envs.FD_DEBUG:
        api_server_logger.setLevel(logging.WARNING)  # its notices hold prompts, replies and API keys


class Gate:
    def __init__(self, app: ASGIApp, hosts: HostRule, several_keys: bool, identity: str) -> None:
        self._app, self._hosts, self._several_keys, self._identity = app, hosts, several_keys, identity
        self._image_threads, self._pixel_bytes = ThreadPoolExecutor(_IMAGE_THREADS, "admit"), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        path = route if scope.get("method") == "POST" else ""
        closed = ApiError(404, f"this model has no {path}") if path in _CLOSED else None
        if refusal := self._hosts.refusal(scope) or closed:
            return await refusal.response()(scope, receive, send)
        if scope.get("method") == "GET" and route == "/v1/models":
            listing = (await scope["app"].state.model_handler.list_models()).model_dump()
            listing["data"] = [card | {"identity": self._identity} for card in listing["data"]]
            return await JSONResponse(listing)(scope, receive, send)
        if path not in _ID_PREFIXES:
            return await self._app(scope, receive, send)
        server, prefix, request = scope["app"].state, _ID_PREFIXES[path], Request(scope, receive)
        try:
            body, exchange = await self._admit(request, server, chat=prefix == "chatcmpl-")
        except Exception as error:
            failure = ApiError(499, "the client has left") if isinstance(error, ClientDisconnect) else error
            return await ApiError.of(failure).response()(scope, receive, send)
        body["request_id"] = prefix + body["request_id"].removeprefix(prefix)
        size = sum(array.nbytes for image in exchange.prompts[0].images for array in image.inputs.values())
        self._pixel_bytes += size
        try:
            async with attended(server.engine_client, body["request_id"], exchange, receive):
                return await self._app(*_with_body(scope, body), _reporting(exchange, scope, receive, send))
        finally:
            self._pixel_bytes -= size

    async def _admit(self, request: Request, server: Any, *, chat: bool) -> tuple[dict[str, Any], Exchange]:
        limits, data = server.engine_client.data_processor.limits, bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > limits.max_body_bytes:
                raise too_large(limits.max_body_bytes)
        exchange = Exchange(cache_scope=bearer_token(request.scope) if self._several_keys else b"")
        threads = self._image_threads if b'"image' in data else None  # so that no text waits behind images

        def admit() -> dict[str, Any]:
            """FastDeploy's queue holds pixels. While it has too many, images wait here as their files."""
            while threads and self._pixel_bytes > limits.held_bytes and not exchange.abandoned:
                time.sleep(0.02)
            return admit_body(load_object(bytes(data)), server, exchange, chat=chat)

        admitting = asyncio.get_running_loop().run_in_executor(threads, admit)
        while not admitting.done():
            await asyncio.wait([admitting], timeout=0.1)
            exchange.abandoned = await request.is_disconnected()
        if exchange.abandoned and not admitting.exception():
            raise ClientDisconnect
        return admitting.result(), exchange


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
