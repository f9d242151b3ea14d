"""OpenAI's format on the wire: addresses, images, streamed replies and errors."""

import base64
import io
import json
import math
import urllib.parse
from collections.abc import Iterator
from typing import Any

import httpx
from PIL import Image

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.backends.interface import Chunk

_MAX_PNG_BYTES = 16 << 20  # A larger image goes as JPEG, to stay within servers' limits on a body.
_MAX_MESSAGE_CHARACTERS = 300  # A server's error is cut to this length.


def api_root(url: str) -> str:
    """Gives the URL to which `/models` and `/chat/completions` are added."""
    malformed = InputError(f"the server must be a URL such as http://127.0.0.1:8000/v1, not {brief(url)}")
    try:
        httpx.URL(url)
        parts = urllib.parse.urlsplit(url)
        port = parts.port
    except (ValueError, TypeError, AttributeError, httpx.InvalidURL):
        raise malformed from None
    if parts.username is not None:
        raise InputError("the server's URL cannot hold a user or a password: give an API key")
    if parts.scheme not in ("http", "https") or not parts.hostname or port == 0 or parts.query:
        raise malformed
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"


def data_url(image: Image.Image) -> str:
    """Encodes an image without loss, unless it is a large photograph."""
    kind = "png"
    file = io.BytesIO()
    image.save(file, kind, compress_level=3)
    if file.tell() > _MAX_PNG_BYTES:
        kind = "jpeg"
        file = io.BytesIO()
        image.save(file, kind, quality=95)
    return f"data:image/{kind};base64,{base64.b64encode(file.getbuffer()).decode()}"


def chunks_in(response: httpx.Response) -> Iterator[Chunk]:
    """Yields the pieces of a chat completion. A server may also send it whole."""
    if response.headers.get("Content-Type", "").lower().startswith("application/json"):
        yield from _chunks_of_event(json.loads(response.read()))
        return

    for line in _lines(response):
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            yield Chunk("", "stop")
            return
        if data:
            yield from _chunks_of_event(json.loads(data))


def error_message(error: object) -> str:
    """Finds the message in an error's JSON, however the server nests it."""
    while isinstance(error, dict):
        inner = error.get("error") or error.get("message")
        if not inner:
            break
        error = inner
    return " ".join(str(error).split())[:_MAX_MESSAGE_CHARACTERS]


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Splits a body at line feeds. httpx's `iter_lines` would also split at a U+2028 within the text."""
    unfinished: list[bytes] = []
    for data in response.iter_bytes():
        unfinished.append(data)
        if b"\n" in data:
            *lines, rest = b"".join(unfinished).split(b"\n")
            unfinished = [rest]
            yield from lines
    yield b"".join(unfinished)


def _chunks_of_event(event: Any) -> Iterator[Chunk]:
    if event.get("error") or event.get("object") == "error":
        raise FastDeployVLError(f"the server failed: {error_message(event)}")
    if not event.get("choices"):
        return
    choice = event["choices"][0]
    message = choice.get("delta") or choice.get("message") or {}
    text = message.get("content") or ""
    text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair.
    yield Chunk(text, choice.get("finish_reason"), _logprobs_of(choice))


def _logprobs_of(choice: Any) -> list[float]:
    tokens = (choice.get("logprobs") or {}).get("content") or ()
    values = [token.get("logprob") for token in tokens]
    return [min(value, 0) for value in values if isinstance(value, int | float) and value > -math.inf]
