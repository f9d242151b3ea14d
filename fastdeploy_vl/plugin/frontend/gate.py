"""Stands in front of FastDeploy's HTTP routes. It admits a request whole, or refuses it with a 4xx.

Left alone, FastDeploy drops the fields that it does not know, prepares prompts on its event loop, answers
every fault with a 500, and passes some faults on to its worker.
"""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fastdeploy_vl.plugin.frontend import conversions, routes
from fastdeploy_vl.plugin.frontend.admission import admit_body
from fastdeploy_vl.plugin.frontend.documents import FastDeployModel
from fastdeploy_vl.plugin.frontend.exchange import Exchange
from fastdeploy_vl.plugin.frontend.forwarding import Forwarder
from fastdeploy_vl.plugin.frontend.responses import api_error
from fastdeploy_vl.protocol.body import load_object, too_large
from fastdeploy_vl.protocol.entrance import VISIT
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.requests import CHAT, COMPLETIONS, DETOKENIZE, EMBEDDINGS, TOKENIZE
from fastdeploy_vl.server.documents import DOCUMENTS, Documents
from fastdeploy_vl.server.endpoint import Endpoint
from fastdeploy_vl.server.page import page_routes

Result = TypeVar("Result")

_IMAGE_THREADS = 8  # Each may hold a decoded image, or wait for a download.
_WATCH_SECONDS = 0.1  # While a request is being admitted, its client is looked for this often.


class Gate:
    """The middleware. It is made before FastDeploy has reached its engine, so it builds `_Routes` late."""

    def __init__(self, app: ASGIApp, several_keys: bool, identity: str) -> None:
        """With `several_keys`, each API key gets a cache scope of its own.

        `identity` is a digest of the model's weights and config, which /v1/models reports.
        """
        self._app = app
        self._several_keys = several_keys
        self._identity = identity
        self._routes: _Routes | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if self._routes is None:
            self._routes = _Routes(self._app, scope["app"], self._several_keys, self._identity)
        route = _route_of(scope)
        method, answer = self._routes.table.get(route, (None, None))
        if answer is None:
            refusal = routes.refusal(route)
            answer = refusal.response() if refusal else self._app
        elif scope["method"].replace("HEAD", "GET") != method:
            answer = ApiError(405, f"{route} takes {method}").response()
        return await answer(scope, receive, send)


class _Routes:
    """The routes that we answer, or check before FastDeploy does."""

    def __init__(self, fastdeploy_routes: ASGIApp, app: Any, several_keys: bool, identity: str) -> None:
        self._server = app.state
        self._several_keys = several_keys
        self._identity = identity
        self._limits = app.state.engine_client.data_processor.limits
        self._forwarder = Forwarder(fastdeploy_routes, app)
        self._image_threads = ThreadPoolExecutor(_IMAGE_THREADS, "admit")
        # Embeddings have their own pool, since all image threads may be waiting for the memory they hold.
        self._encoding_threads = ThreadPoolExecutor(_IMAGE_THREADS, "embed")

        documents = Documents(FastDeployModel(app.state, self._forwarder, several_keys))
        self.table: dict[str, tuple[str, ASGIApp]] = {
            CHAT: ("POST", self._generate),
            COMPLETIONS: ("POST", self._generate),
            EMBEDDINGS: ("POST", self._convert),
            TOKENIZE: ("POST", self._convert),
            DETOKENIZE: ("POST", self._convert),
            DOCUMENTS: ("POST", Endpoint({DOCUMENTS: documents.route}, self._limits)),
            "/v1/models": ("GET", self._list_models),
            **{page.path: ("GET", page.app) for page in page_routes(self._limits)},
        }

    async def _list_models(self, scope: Scope, receive: Receive, send: Send) -> None:
        models = await self._server.model_handler.list_models()
        listing = models.model_dump()
        listing["data"] = [card | {"identity": self._identity} for card in listing["data"]]
        await JSONResponse(listing)(scope, receive, send)

    async def _generate(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Admits a chat or completion request, and hands it to FastDeploy."""
        route = _route_of(scope)
        visit = scope[VISIT]  # This has the request's id, and takes notes for its line in the log.
        exchange = self._new_exchange(scope)

        def admit(data: bytes) -> dict[str, Any]:
            return admit_body(load_object(data), self._server, exchange, visit.request_id, chat=route == CHAT)

        try:
            body = await self._admit(Request(scope, receive), exchange, admit)
        except Exception as error:
            return await api_error(error).response()(scope, receive, send)
        visit.notes["model"] = body["model"]
        visit.notes["prompt_tokens"] = sum(len(each.task["prompt_token_ids"]) for each in exchange.prompts)
        return await self._forwarder.forward(route, body, exchange, receive, send, scope["headers"])

    async def _convert(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers the routes that turn text into ids, ids into text, or images into embeddings."""
        route = _route_of(scope)
        request = Request(scope, receive)
        exchange = self._new_exchange(scope)
        try:
            if route == EMBEDDINGS:
                answer = await self._embed(request, exchange)
            else:
                answer = await self._admit(
                    request,
                    exchange,
                    lambda data: conversions.tokenize_or_detokenize(route, data, self._server),
                )
        except Exception as error:
            return await api_error(error).response()(scope, receive, send)
        content = await asyncio.to_thread(pydantic_core.to_json, answer)
        return await Response(content, media_type="application/json")(scope, receive, send)

    async def _embed(self, request: Request, exchange: Exchange) -> dict[str, Any]:
        """Answers /v1/image_embeddings.

        Only the worker has the vision encoder, so each image goes there with a request for one token.
        """
        loop = asyncio.get_running_loop()
        encoding = await self._admit(
            request, exchange, lambda data: conversions.Encoding(data, self._server, exchange)
        )
        with self._forwarder.holding(encoding.reply_bytes), contextlib.closing(encoding):
            for index in range(len(encoding.images)):
                body = await loop.run_in_executor(self._encoding_threads, encoding.request_for, index)
                await self._forwarder.forward(COMPLETIONS, body, exchange, request.receive)
                if exchange.failure:
                    raise exchange.failure
                if await request.is_disconnected():
                    raise ClientDisconnect
            return await loop.run_in_executor(self._encoding_threads, encoding.answer)

    def _new_exchange(self, scope: Scope) -> Exchange:
        return Exchange(cache_scope=scope[VISIT].key if self._several_keys else b"")

    async def _admit(self, request: Request, exchange: Exchange, admit: Callable[[bytes], Result]) -> Result:
        """Reads the body, and gives it to `admit` on another thread."""
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > self._limits.max_body_bytes:
                raise too_large(self._limits.max_body_bytes)
        has_images = b'"image' in data

        def admit_in_turn() -> Result:
            if has_images:
                self._forwarder.wait_for_room(exchange)
            return admit(bytes(data))

        threads = self._image_threads if has_images else None  # No text is to wait behind images.
        admitting = asyncio.get_running_loop().run_in_executor(threads, admit_in_turn)
        while not admitting.done():
            await asyncio.wait([admitting], timeout=_WATCH_SECONDS)
            exchange.abandoned = await request.is_disconnected()
        if exchange.abandoned and not admitting.exception():
            raise ClientDisconnect
        return admitting.result()


def _route_of(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))
