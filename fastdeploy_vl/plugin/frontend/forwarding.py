"""Hands an admitted request to FastDeploy's own handler of its route."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import pydantic_core
from starlette.types import ASGIApp, Message, Receive, Send

from fastdeploy_vl.plugin.frontend.engine_link import EngineLink
from fastdeploy_vl.plugin.frontend.exchange import Exchange
from fastdeploy_vl.plugin.frontend.responses import CorrectedResponse
from fastdeploy_vl.protocol.requests import CHAT, COMPLETIONS

_ID_PREFIXES = {CHAT: "chatcmpl-", COMPLETIONS: "cmpl-"}
_POLL_SECONDS = 0.02  # A request that waits for memory looks again this often.


class Forwarder:
    """Calls FastDeploy's handlers, and counts the memory that the requests under way hold."""

    def __init__(self, routes: ASGIApp, app: Any) -> None:
        """`app` is FastDeploy's application once it has started, and `routes` is its part behind the gate."""
        self._routes = routes
        self._app = app
        self._link = EngineLink(app.state.engine_client)
        self._limits = app.state.engine_client.data_processor.limits
        self.held_bytes = 0  # This counts the pixels and features of the requests under way.

    async def forward(
        self,
        route: str,
        body: dict[str, Any],
        exchange: Exchange,
        receive: Receive,
        send: Send | None = None,
        headers: list[tuple[bytes, bytes]] | None = None,
    ) -> None:
        """Returns when the reply is over. `receive` is only watched for a client that leaves.

        A caller that gives no `send` reads the reply, or its failure, from the exchange.
        """
        prefix = _ID_PREFIXES[route]
        body["request_id"] = prefix + body["request_id"].removeprefix(prefix)
        # Nothing follows the body, so FastDeploy never learns of a client that leaves.
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": pydantic_core.to_json(body)})
        response = CorrectedResponse(exchange, send or _discard)
        with self.holding(_image_bytes(exchange)):
            async with self._link.track_request(body["request_id"], exchange, receive):
                try:
                    await self._routes(self._scope(route, headers or []), inbox.get, response)
                except Exception:
                    # FastDeploy's handler of completions trips over its own handling of a failed exchange.
                    if exchange.failure is None:
                        raise
        if send:
            await response.report_failure()

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Counts `size` more bytes as held until the block ends."""
        self.held_bytes += size
        try:
            yield
        finally:
            self.held_bytes -= size

    def wait_for_room(self, exchange: Exchange) -> None:
        """Blocks while FastDeploy's queue holds too many pixels, so that images wait as their files."""
        while self.held_bytes > self._limits.held_bytes and not exchange.abandoned:
            time.sleep(_POLL_SECONDS)

    def _scope(self, route: str, headers: list[tuple[bytes, bytes]]) -> dict[str, Any]:
        kept = [(name, value) for name, value in headers if name not in (b"content-type", b"content-length")]
        return {
            "type": "http",
            "method": "POST",
            "path": route,
            "query_string": b"",
            "headers": [*kept, (b"content-type", b"application/json")],
            "app": self._app,
        }


async def _discard(_message: Message) -> None:
    pass


def _image_bytes(exchange: Exchange) -> int:
    """Counts the bytes of a request's pixels and features. Only a chat has images, and it has one prompt."""
    total = 0
    for image in exchange.prompts[0].images:
        arrays = [*image.inputs.values(), image.features]
        total += sum(array.nbytes for array in arrays if array is not None)
    return total
