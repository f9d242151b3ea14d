"""Reads from and writes to an HTTP client that may stall or leave at any time."""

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

_CANCEL_RETRY_SECONDS = 0.01  # A task that outlives its cancellation by this long is cancelled again.

_T = TypeVar("_T")


class ClientGone(Exception):
    """The client has disconnected, or has stopped reading."""


class Connection:
    """One HTTP request and its response."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self._receive = receive
        self._send = send
        self.streaming = False  # Once this is true, the status cannot change.

    async def read_body(self, max_bytes: int, held: Share) -> bytes:
        """Returns the body, whose bytes count towards `held`. Rejects one that is too large or too slow."""
        self._check_headers(max_bytes)
        chunks = []
        size = 0
        deadline = monotonic() + limits.IDLE_SECONDS
        more_body = True
        while more_body:
            message = await self._receive_by(deadline)
            chunk = message.get("body", b"")
            chunks.append(chunk)
            size += len(chunk)
            if size > max_bytes:
                raise too_large(max_bytes)
            held.take(len(chunk))
            more_body = message.get("more_body", False)
            # Each chunk extends the deadline. The cap keeps a fast start from paying for a trickle later.
            deadline += len(chunk) / limits.MIN_BODY_RATE
            deadline = min(deadline, monotonic() + limits.IDLE_SECONDS)
        return b"".join(chunks)

    async def unless_gone(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Runs `work`, and cancels it if the client leaves. Call it once the body has been read."""
        working = asyncio.ensure_future(work)
        leaving = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            # This repeats because before Python 3.12, `wait_for` loses a cancellation that comes with
            # its result.
            while _cancel_both(working, leaving):
                await asyncio.wait([working, leaving], timeout=_CANCEL_RETRY_SECONDS)
        if working.cancelled():
            raise ClientGone
        return working.result()

    async def send_events(self, events: Iterable[Any]) -> None:
        """Sends server-sent events, each of which is a JSON value or `DONE`."""
        if not self.streaming:
            self.streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        body = encode_events(events)
        await self._send_in_time({"type": "http.response.body", "body": body, "more_body": True})

    async def end_events(self) -> None:
        await self._send_in_time({"type": "http.response.body"})

    def _check_headers(self, max_bytes: int) -> None:
        headers = Headers(scope=self.scope)
        is_json = headers.get("content-type", "").startswith("application/json")
        is_compressed = headers.get("content-encoding", "identity") != "identity"
        # Any web page can make a browser post other types than JSON here without asking first.
        is_from_browser = "origin" in headers
        if (is_from_browser and not is_json) or is_compressed:
            raise ApiError(415, "the body must be uncompressed application/json")
        if int(headers.get("content-length", 0)) > max_bytes:
            raise too_large(max_bytes)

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


def _cancel_both(first: asyncio.Future[Any], second: asyncio.Future[Any]) -> bool:
    """Cancels two tasks, and tells whether either of them was still running."""
    first_was_running = first.cancel()
    second_was_running = second.cancel()
    return first_was_running or second_was_running
