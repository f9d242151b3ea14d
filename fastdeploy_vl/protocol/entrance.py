"""Meets every request first, in both servers: with its id and log line, CORS, the Host rule and the key."""

import hmac
import logging
import re
import time
import urllib.parse
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_vl.protocol.callers import HostRule, bearer_token
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.requests import DETOKENIZE, TOKENIZE

logger = logging.getLogger("fastdeploy_vl.requests")

VISIT = "fastdeploy_vl.visit"  # An ASGI scope has its `Visit` under this key.
_ID_HEADER = "X-Request-Id"
_PLAIN_ID = re.compile(r"[ -~]{1,200}")  # A client's own id is kept only if it is short, printable ASCII.
_ROUTES_WITH_KEY = ("/v1", TOKENIZE, DETOKENIZE)  # Paths that begin so need the API key.
_MAX_LOGGED_CHARACTERS = 200  # This holds for each value in a log line.


@dataclass
class Visit:
    """Holds what is known of one request, for its log line and its cache scope."""

    request_id: str
    key: bytes = b""  # This is the API key. Requests with different keys share no cached work.
    status: int | None = None  # A route sets this if the log needs another status than the response's.
    notes: dict[str, object] = field(default_factory=dict)  # These are logged, so they hold no content.


class Entrance:
    """The ASGI middleware that stands in front of all routes."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], hosts: HostRule) -> None:
        self._app = app
        self._hosts = hosts
        self._keys = [key.encode(errors="surrogateescape") for key in keys]
        self._inner: ASGIApp = self._guard
        if hosts.origins:
            self._inner = CORSMiddleware(
                self._guard,
                hosts.origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=[_ID_HEADER],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given_id = Headers(scope=scope).get(_ID_HEADER, "")
        start = time.perf_counter()
        request_id = given_id if _PLAIN_ID.fullmatch(given_id) else uuid.uuid4().hex
        visit = Visit(request_id)
        scope[VISIT] = visit
        logged = False

        def log_once() -> None:
            nonlocal logged
            if not logged:
                logged = True
                _log_request(scope, visit, seconds=time.perf_counter() - start)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = visit.status or message["status"]
                id_header = (b"x-request-id", visit.request_id.encode())
                message["headers"] = [*message.get("headers", ()), id_header]
            elif not message.get("more_body"):
                log_once()  # The line is written before the client has its whole reply.
            await send(message)

        try:
            await self._inner(scope, receive, send_with_id)
        finally:
            log_once()

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Checks the Host, the Origin and the key before any body is read. A wrong key is reported first."""
        refusal = self._hosts.refusal(scope)
        route = scope["path"].removeprefix(scope.get("root_path", ""))
        if self._keys and route.startswith(_ROUTES_WITH_KEY):
            token = bearer_token(scope)
            scope[VISIT].key = token
            if not any(hmac.compare_digest(token, key) for key in self._keys):
                message = "send this server's API key as `Authorization: Bearer KEY`"
                refusal = ApiError(401, message, "invalid_api_key")

        if refusal is not None:
            response = refusal.response()
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def salted_scope(key: bytes, salt: str | None) -> bytes:
    """Returns a cache scope: requests share cached prefixes and images only if their scopes are equal.

    It is made of the API key and of `cache_salt`, with which vLLM's clients divide a key's cache further.
    """
    if not salt:
        return key
    return key + b"\n" + urllib.parse.quote(salt, errors="replace").encode()


def _log_request(scope: Scope, visit: Visit, seconds: float) -> None:
    status = visit.status or 500
    words = [_quote_for_log(scope["method"]), _quote_for_log(scope["path"]), str(status), f"{seconds:.3f}s"]
    notes = {"id": visit.request_id, **visit.notes}
    for name, value in notes.items():
        words.append(f"{name}={_quote_for_log(value)}")
    logger.info("%s", " ".join(words))


def _quote_for_log(value: object) -> str:
    """Escapes a value, so that nothing a client sends can break the line or pass for another field."""
    text = str(value)[:_MAX_LOGGED_CHARACTERS]
    return urllib.parse.quote(text, safe="/:", errors="replace")
