"""The server's routes."""

import hmac
import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fastdeploy_vl.core import __version__
from fastdeploy_vl.protocol.callers import HostRule, bearer_token
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.server.chat import CACHE_SCOPE, ChatCompletions
from fastdeploy_vl.server.page import page_routes
from fastdeploy_vl.server.protocol import ChatRequest
from fastdeploy_vl.server.service import Service

CHAT_PATH = "/v1/chat/completions"


def create_app(
    service: Service, names: Sequence[str], *, any_name: bool, api_keys: Sequence[str], hosts: HostRule
) -> FastAPI:
    """With `any_name`, a request may call the model what it likes."""
    app = FastAPI(title="fastdeploy_vl", version=__version__, docs_url=None, redoc_url=None)
    chat, created = ChatCompletions(service, names, any_name=any_name), int(time.time())
    app.router.add_route(CHAT_PATH, chat, ["POST"])  # type: ignore[arg-type]
    app.router.routes.extend(page_routes())

    def card(name: str) -> dict[str, Any]:
        ours = {"max_model_len": service.engine.max_model_len, "identity": service.engine.identity}
        return {"id": name, "object": "model", "created": created, "owned_by": "fastdeploy_vl", **ours}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(card, names))}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        if name not in names:
            raise ApiError(404, f"this server has {', '.join(names)}", "model_not_found", "model")
        return card(name)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if reason := service.engine.stopped:
            raise ApiError(503, reason)
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(chat.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(_Guard, keys=api_keys, hosts=hosts)
    _describe_chat(app)
    return app


async def _error_response(_request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return ApiError.of(error).response()
    response = ApiError(error.status_code, error.detail).response()
    response.headers.update(error.headers or {})
    return response


def _describe_chat(app: FastAPI) -> None:
    """FastAPI cannot see into a route that reads its own body."""
    description = app.openapi()
    schema = ChatRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    description.setdefault("components", {}).setdefault("schemas", {}).update(schema.pop("$defs"))
    description["paths"][CHAT_PATH] = {
        "post": {
            "summary": "Create a chat completion",
            "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
            "responses": {
                "200": {"description": "A completion, or its chunks as server-sent events"},
                "default": {"description": "An error in OpenAI's shape"},
            },
        }
    }
    app.openapi = lambda: description  # type: ignore[method-assign]


class _Guard:
    """Checks the Host, and for /v1 the key, before any body is read."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], hosts: HostRule) -> None:
        self._app, self._hosts = app, hosts
        self._keys = [key.encode(errors="surrogateescape") for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._hosts.refusal(scope)
        if self._keys and scope["type"] == "http" and scope["path"].startswith("/v1"):
            scope[CACHE_SCOPE] = token = bearer_token(scope)
            if not any(hmac.compare_digest(token, key) for key in self._keys):
                complaint = "send this server's API key as `Authorization: Bearer KEY`"
                refusal = ApiError(401, complaint, "invalid_api_key")
        await (refusal.response() if refusal else self._app)(scope, receive, send)
