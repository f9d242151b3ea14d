"""One HTTP exchange with a client that may stall or leave at any time."""

import asyncio
from collections.abc import Coroutine, Iterable
from time import monotonic
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from fastdeploy_vl.protocol import limits
from fastdeploy_vl.protocol.body import too_large
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.events import encode_events
from fastdeploy_vl.server.budget import Share

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_T = TypeVar("_T")


class ClientGone(Exception):
    pass


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.streaming = False  # once it is, the status cannot change

    async def read_body(self, most: int, held: Share) -> bytes:
        headers = Headers(scope=self.scope)
        # Any web page can make a browser post other types here without asking first.
        foreign = "origin" in headers and not headers.get("content-type", "").startswith("application/json")
        if foreign or headers.get("content-encoding", "identity") != "identity":
            raise ApiError(415, "the body must be uncompressed application/json")
        if int(headers.get("content-length", 0)) > most:
            raise too_large(most)
        chunks, size, more = [], 0, True
        deadline = monotonic() + limits.IDLE_SECONDS
        while more:
            message = await self._receive_by(deadline)
            chunks.append(chunk := message.get("body", b""))
            if (size := size + len(chunk)) > most:
                raise too_large(most)
            held.take(len(chunk))
            more = message.get("more_body", False)
            # Bytes buy time, but a fast start cannot pay for a trickle later.
            deadline = min(deadline + len(chunk) / limits.MIN_BODY_RATE, monotonic() + limits.IDLE_SECONDS)
        return b"".join(chunks)

    async def unless_gone(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Runs `work` once the body is read, and cancels it if the client leaves."""
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            # More than once: before Python 3.12, `wait_for` loses a cancellation that comes with its result.
            while working.cancel() | leaving.cancel():
                await asyncio.wait([working, leaving], timeout=0.01)
        if working.cancelled():
            raise ClientGone
        return working.result()

    async def send_events(self, events: Iterable[Any]) -> None:
        """Server-sent events: JSON values, or DONE."""
        if not self.streaming:
            self.streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        body = encode_events(events)
        await self._send_in_time({"type": "http.response.body", "body": body, "more_body": True})

    async def end_events(self) -> None:
        await self._send_in_time({"type": "http.response.body"})

    async def _receive_by(self, deadline: float) -> Message:
        try:
            message = await asyncio.wait_for(self._receive(), deadline - monotonic())
        except asyncio.TimeoutError:
            pace = f"{limits.IDLE_SECONDS} seconds behind {limits.MIN_BODY_RATE} bytes a second"
            raise ApiError(408, f"the body stalled: it fell {pace}") from None
        if message["type"] == "http.disconnect":
            raise ClientGone
        return message

    async def _send_in_time(self, message: Message) -> None:
        try:
            await asyncio.wait_for(self._send(message), limits.IDLE_SECONDS)
        except (asyncio.TimeoutError, OSError):
            raise ClientGone from None
