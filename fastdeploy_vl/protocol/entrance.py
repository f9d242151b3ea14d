"""What every request meets first, in both servers: its id and log line, CORS, the Host rule and the key."""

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

VISIT = "fastdeploy_vl.visit"  # in an ASGI scope
_ID_HEADER, _PLAIN_ID = "X-Request-Id", re.compile(r"[ -~]{1,200}")


@dataclass
class Visit:
    request_id: str
    key: bytes = b""  # the API key, so that no cache tells one key of another
    status: int | None = None  # for the log, if it is not that of the response's start
    notes: dict[str, object] = field(default_factory=dict)  # for the log, so never a request's content


class Entrance:
    def __init__(self, app: ASGIApp, keys: Sequence[str], hosts: HostRule) -> None:
        self._app, self._hosts = app, hosts
        self._keys = [key.encode(errors="surrogateescape") for key in keys]
        self._inner: ASGIApp = self._guard
        if hosts.origins:
            everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": [_ID_HEADER]}
            self._inner = CORSMiddleware(self._guard, hosts.origins, **everything)  # type: ignore[arg-type]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given, start, logged = Headers(scope=scope).get(_ID_HEADER, ""), time.perf_counter(), False
        scope[VISIT] = visit = Visit(given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex)

        def log_once() -> None:
            nonlocal logged
            if not logged:
                logged, notes = True, {"id": visit.request_id, **visit.notes}
                words = [_plain(scope["method"]), _plain(scope["path"]), str(visit.status or 500)]
                words += [
                    f"{time.perf_counter() - start:.3f}s",
                    *(f"{k}={_plain(v)}" for k, v in notes.items()),
                ]
                logger.info("%s", " ".join(words))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = visit.status or message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"x-request-id", visit.request_id.encode()),
                ]
            elif not message.get("more_body"):
                log_once()  # before the client has its whole reply
            await send(message)

        try:
            await self._inner(scope, receive, send_with_id)
        finally:
            log_once()

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Before any body is read."""
        refusal, route = self._hosts.refusal(scope), scope["path"].removeprefix(scope.get("root_path", ""))
        if self._keys and route.startswith(("/v1", TOKENIZE, DETOKENIZE)):
            scope[VISIT].key = token = bearer_token(scope)
            if not any(hmac.compare_digest(token, key) for key in self._keys):
                complaint = "send this server's API key as `Authorization: Bearer KEY`"
                refusal = ApiError(401, complaint, "invalid_api_key")
        await (refusal.response() if refusal else self._app)(scope, receive, send)


def salted(key: bytes, salt: str | None) -> bytes:
    """A cache scope. vLLM's clients divide a key's cache further with `cache_salt`."""
    return key + b"\n" + urllib.parse.quote(salt, errors="replace").encode() if salt else key


def _plain(value: object) -> str:
    """Nothing that a client sends can break the line, or pass for another field."""
    return urllib.parse.quote(str(value)[:200], safe="/:", errors="replace")
