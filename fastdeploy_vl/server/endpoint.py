"""Serves the routes that take a body over HTTP, within the server's limits."""

import asyncio
import contextlib
from collections.abc import Mapping

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fastdeploy_vl.protocol.entrance import VISIT, Visit
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.events import DONE
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.server.budget import HELD_UNIT, Budget
from fastdeploy_vl.server.call import Call, Route
from fastdeploy_vl.server.connection import ClientGone, Connection
from fastdeploy_vl.server.metrics import Metrics

_CLIENT_CLOSED_REQUEST = 499


class Endpoint:
    """Answers these routes as a plain ASGI application, so that it sees a disconnect without streaming."""

    def __init__(self, routes: Mapping[str, Route], limits: ServerLimits) -> None:
        self._routes = routes
        self._max_body_bytes = limits.max_body_bytes
        self.places = Budget(
            limits.max_concurrency,
            "choices",
            f"the queue is full at {limits.max_concurrency} (--max-concurrency)",
        )
        self._bytes = Budget(limits.max_held_bytes, HELD_UNIT, "the waiting requests fill their memory")
        self.metrics: Metrics | None = None  # A server that has our metrics sets this.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection(scope, receive, send)
        visit = scope[VISIT]
        status = 200
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = self._routes[path]
        try:
            with self.places.share() as place, self._bytes.share() as held:
                place.take(1)
                call = Call(visit, place, held, connection.send_events)
                # The body gets no name here, so that `_answer` can free it once it is parsed.
                response = await connection.unless_gone(
                    _answer(route, await connection.read_body(self._max_body_bytes, held), call)
                )
            if self.metrics:
                self.metrics.finished(call.replies, call.prompt_tokens)
        except ClientGone as error:
            _drop_frames(error)
            self._note_status(visit, _CLIENT_CLOSED_REQUEST)
            return
        except Exception as error:
            failure = ApiError.of(error)
            _drop_frames(error)
            status = failure.status
            response = failure.response()
            if connection.streaming:
                with contextlib.suppress(ClientGone):
                    await connection.send_events([failure.body()])
        self._note_status(visit, status)
        if connection.streaming:
            with contextlib.suppress(ClientGone):
                await connection.send_events([DONE])
                await connection.end_events()
        elif response:
            await response(scope, receive, send)

    def _note_status(self, visit: Visit, status: int) -> None:
        visit.status = status
        if self.metrics:
            self.metrics.requests.labels(status).inc()


async def _answer(route: Route, body: bytes, call: Call) -> Response | None:
    """Returns the route's response, or None if it was streamed."""
    request = await asyncio.to_thread(route.body.parse, body)
    del body  # Otherwise a waiting request would be held twice.
    answer = await route.answer(request, call)
    if answer is None:
        return None
    content = await asyncio.to_thread(pydantic_core.to_json, answer)
    return Response(content, media_type="application/json")


def _drop_frames(error: Exception) -> None:
    """Frees an error's frames. They hold the body and the pixels in a cycle that would outlast the budget."""
    error.__traceback__ = None
    error.__context__ = None
    error.__cause__ = None
