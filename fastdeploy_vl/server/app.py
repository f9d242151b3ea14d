"""The server's routes."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from fastdeploy_vl.core import __version__
from fastdeploy_vl.protocol.callers import HostRule
from fastdeploy_vl.protocol.entrance import Entrance
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.server.api import Api
from fastdeploy_vl.server.call import Route
from fastdeploy_vl.server.endpoint import Endpoint
from fastdeploy_vl.server.metrics import Metrics
from fastdeploy_vl.server.page import page_routes
from fastdeploy_vl.server.service import Service


def create_app(service: Service, names: ServedNames, *, api_keys: Sequence[str], hosts: HostRule) -> ASGIApp:
    app = FastAPI(title="fastdeploy_vl", version=__version__, docs_url=None, redoc_url=None)
    api, engine, created = Api(service, names), service.engine, int(time.time())
    endpoint = Endpoint(api.routes, service.limits)
    endpoint.metrics = Metrics(engine, endpoint.places)
    registry = endpoint.metrics.registry
    for path in api.routes:
        app.router.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]
    app.router.routes.extend(page_routes(service.limits))

    def card(name: str) -> dict[str, Any]:
        lora = name if name in names.adapters else None
        ours = {
            "parent": lora and names.base[0],
            "max_model_len": engine.max_model_len,
            "identity": engine.identity(lora),
        }
        return {"id": name, "object": "model", "created": created, "owned_by": "fastdeploy_vl", **ours}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(card, names.all))}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        if name not in names.all:
            raise ApiError(404, f"this server has {', '.join(names.all)}", "model_not_found", "model")
        return card(name)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if reason := service.engine.stopped:
            raise ApiError(503, reason)
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    _describe(app, api.routes)
    return Entrance(app, api_keys, hosts)


async def _error_response(_request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return ApiError.of(error).response()
    response = ApiError(error.status_code, error.detail).response()
    response.headers.update(error.headers or {})
    return response


def _describe(app: FastAPI, routes: Mapping[str, Route]) -> None:
    """FastAPI cannot see into a route that reads its own body."""
    description = app.openapi()
    for path, route in routes.items():
        schema = route.body.model_json_schema(ref_template="#/components/schemas/{model}")
        description.setdefault("components", {}).setdefault("schemas", {}).update(schema.pop("$defs", {}))
        description["paths"][path] = {
            "post": {
                "summary": route.summary,
                "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
                "responses": {
                    "200": {"description": "JSON, or with `stream` its chunks as server-sent events"},
                    "default": {"description": "An error in OpenAI's shape"},
                },
            }
        }
    app.openapi = lambda: description  # type: ignore[method-assign]
