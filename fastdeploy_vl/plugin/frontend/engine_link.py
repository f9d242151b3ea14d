"""Stands between FastDeploy's request handlers and its connection to the scheduler."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastdeploy.engine.request import ControlRequest, RequestStatus
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from fastdeploy_vl.plugin.frontend.exchange import CURRENT_EXCHANGE, Exchange
from fastdeploy_vl.plugin.installation import installed_release
from fastdeploy_vl.plugin.tasks import ABORT_METHOD


class ExchangeFailed(Exception):
    """Ends FastDeploy's handler. It does not name the cause, which FastDeploy would log."""

    MESSAGE = "fastdeploy_vl has ended this request"


class _Outputs(asyncio.Queue[list[dict[str, Any]]]):
    """The scheduler's outputs for one HTTP request, as its exchange has read them."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange

    def fail(self, error: Exception) -> None:
        self._exchange.failure = error
        self.put_nowait([])

    async def get(self) -> list[dict[str, Any]]:
        while True:
            received = await super().get()
            outputs = self._exchange.read(received)
            if self._exchange.failure:
                raise ExchangeFailed(ExchangeFailed.MESSAGE)
            if outputs:
                return outputs


class EngineLink:
    """Passes each request's outputs through its exchange, and aborts the replies that nobody waits for."""

    def __init__(self, engine_client: Any) -> None:
        self._client = engine_client
        self._connections = engine_client.connection_manager
        self._get_connection = self._connections.get_connection
        self._connections.get_connection = self._get_own_connection
        self._aborts: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to tasks.
        if not installed_release().pickles_control_requests:
            # The scheduler unpickles whatever comes. On JSON it would reopen its socket, and lose requests.
            engine_client.zmq_client.send_json = engine_client.zmq_client.send_pyobj

    @contextlib.asynccontextmanager
    async def track_request(self, name: str, exchange: Exchange, receive: Receive) -> AsyncIterator[None]:
        """Goes around FastDeploy's handler of the request `name`, and aborts the replies that it leaves.

        FastDeploy listens for a stream only once its response has begun, and may drop what comes sooner. If
        it is cancelled by then, the request keeps its place among the concurrent ones for ever. So it is
        never cancelled. A client that leaves is an error among the outputs, after which it does clean up.
        """
        outputs = _Outputs(exchange)

        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            outputs.fail(ClientDisconnect())

        self._connections.request_map[name] = outputs
        token = CURRENT_EXCHANGE.set(exchange)
        watcher = asyncio.create_task(watch_client())
        try:
            yield
        finally:
            watcher.cancel()
            CURRENT_EXCHANGE.reset(token)
            self._connections.request_map.pop(name, None)
            if exchange.replies:
                self._abort(list(exchange.replies))

    async def _get_own_connection(self, request_id: str, *arguments: Any) -> tuple[Any, asyncio.Queue[Any]]:
        """Does what FastDeploy's method does, but keeps the queue of a request that is being tracked."""
        tracked = self._connections.request_map.get(request_id)
        dealer, new_queue = await self._get_connection(request_id, *arguments)
        if tracked is None:
            return dealer, new_queue
        self._connections.request_map[request_id] = tracked
        return dealer, tracked

    def _abort(self, request_ids: list[str]) -> None:
        if installed_release().aborts_safely:
            for request_id in request_ids:
                self._client._send_task({"request_id": request_id, "status": RequestStatus.ABORT.value})
            return
        task = asyncio.create_task(self._abort_by_control_method(request_ids))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    async def _abort_by_control_method(self, request_ids: list[str]) -> None:
        name = f"control-{uuid.uuid4()}"
        request = ControlRequest(name, ABORT_METHOD, {"request_ids": request_ids})
        await self._client.run_control_method(request)
        await self._connections.cleanup_request(name)
