"""Builds the ASGI application with all of the server's routes."""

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
    api = Api(service, names)
    engine = service.engine
    created = int(time.time())
    endpoint = Endpoint(api.routes, service.limits)
    endpoint.metrics = Metrics(engine, endpoint.places)
    registry = endpoint.metrics.registry
    for path in api.routes:
        app.router.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]
    app.router.routes.extend(page_routes(service.limits))

    def model_card(name: str) -> dict[str, Any]:
        lora = name if name in names.adapters else None
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "fastdeploy_vl",
            # The remaining fields are not OpenAI's.
            "parent": names.base[0] if lora else None,
            "max_model_len": engine.max_model_len,
            "identity": engine.identity(lora),
        }

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card(name) for name in names.all]}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        if name not in names.all:
            raise ApiError(404, f"this server has {', '.join(names.all)}", "model_not_found", "model")
        return model_card(name)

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
    _add_to_openapi(app, api.routes)
    return Entrance(app, api_keys, hosts)


async def _error_response(_request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return ApiError.of(error).response()
    response = ApiError(error.status_code, error.detail).response()
    response.headers.update(error.headers or {})
    return response


def _add_to_openapi(app: FastAPI, routes: Mapping[str, Route]) -> None:
    """Describes the routes that read their own bodies, since FastAPI cannot see into them."""
    description = app.openapi()
    for path, route in routes.items():
        schema = route.body.model_json_schema(ref_template="#/components/schemas/{model}")
        components = description.setdefault("components", {})
        shared_schemas = components.setdefault("schemas", {})
        shared_schemas.update(schema.pop("$defs", {}))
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
