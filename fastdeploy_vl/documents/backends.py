"""Where a page is sent: the embedded engine, or an OpenAI-compatible server."""

import base64
import contextlib
import io
import itertools
import json
import time
import urllib.parse
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import httpx
from PIL import Image

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.inputs.fetch import client_options

if TYPE_CHECKING:
    from fastdeploy_vl.engine.engine import Engine

Chunks: TypeAlias = Generator[tuple[str, str | None], None, None]  # text, and at the end the finish reason

_SILENCE_SECONDS = 1800  # a page may queue behind others on a CPU
_CONTACT_SECONDS = 30
_BUSY = (429, 502, 503, 504)
_RETRY_SECONDS = (1, 4, 15)
_MAX_PNG_BYTES = 16 << 20


class Backend(Protocol):
    identity: object  # JSON that changes with the model

    def stream(self, image: Image.Image, prompt: str, options: Mapping[str, Any]) -> Chunks:
        """A greedy reply; `options` are `mm_processor_kwargs`. Closing it stops the decoding."""


class Embedded:
    def __init__(self, engine: "Engine", max_tokens: int | None) -> None:
        self._engine, self._params = engine, SamplingParams(max_tokens=max_tokens)
        # As saved pages of version 1 have it. The scores tell decoders apart.
        scores = engine.score(engine.prepare([{"role": "user", "content": "Hi"}]), [10, 20, 30, 40])
        rounded, options = [round(score, 3) for score in scores], engine.image_options.model_dump(mode="json")
        self.identity: object = [engine.fingerprint_v1.hex(), rounded, options, engine.max_model_len]

    def stream(self, image: Image.Image, prompt: str, options: Mapping[str, Any]) -> Chunks:
        messages = _question({"type": "image", "image": image}, prompt)
        job, reply = self._engine.submit(self._engine.prepare(messages, options), self._params), None
        try:
            while not reply:
                _, piece = job.receive()
                yield piece.text, reply.finish_reason if (reply := piece.reply) else None
        finally:
            job.cancel()


class Server(contextlib.AbstractContextManager["Server"]):
    """It follows no redirect, which could take the API key to another host."""

    def __init__(self, url: str, model: str, api_key: str | None, max_tokens: int | None) -> None:
        self._url = _api_root(url)
        self._fields = {"model": model, "temperature": 0, "stream": True}
        self._fields |= {} if max_tokens is None else {"max_tokens": max_tokens}
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key must be printable ASCII")
        headers = {"Content-Type": "application/json", "User-Agent": "fastdeploy-vl"}
        headers |= {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        # No connection is kept, since the server might close it just as a page is sent.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.Client(headers=headers, limits=limits, **client_options(self._url))
        self.identity: object = [self._url, model, self._served_models()]

    def __exit__(self, *_exception: object) -> None:
        self._client.close()

    def stream(self, image: Image.Image, prompt: str, options: Mapping[str, Any]) -> Chunks:
        messages = _question({"type": "image_url", "image_url": {"url": data_url(image)}}, prompt)
        body = {**self._fields, "messages": messages}
        body |= {"mm_processor_kwargs": dict(options)} if options else {}
        try:
            data = json.dumps(body).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"mm_processor_kwargs cannot be sent as JSON: {error}") from None
        with self._explained(), contextlib.closing(self._post(data)) as response:
            for event in _events(self._successful(response)):
                if event is None:
                    yield "", "stop"
                    return
                if event.get("error") or event.get("object") == "error":
                    raise FastDeployVLError(f"the server failed: {_message(event)}")
                for choice in (event.get("choices") or [])[:1]:
                    text = (choice.get("delta") or choice.get("message") or {}).get("content") or ""
                    yield text.encode(errors="replace").decode(), choice.get("finish_reason")

    def _served_models(self) -> list[str]:
        """Also finds a wrong address or key before any page is rendered. The route is optional."""
        with self._explained():
            response = self._client.get(f"{self._url}/models", timeout=_CONTACT_SECONDS)
            if response.status_code == 401:
                self._successful(response)
        try:
            return sorted(f"{model['id']} {model.get('root')}" for model in response.json()["data"])
        except (ValueError, LookupError, TypeError):
            return []

    def _post(self, body: bytes) -> httpx.Response:
        url, pauses = f"{self._url}/chat/completions", list(_RETRY_SECONDS)
        request = self._client.build_request("POST", url, content=body, timeout=_SILENCE_SECONDS)
        while (response := self._client.send(request, stream=True)).status_code in _BUSY and pauses:
            response.close()
            time.sleep(pauses.pop(0))
        return response

    def _successful(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        detail: object = response.reason_phrase
        with contextlib.suppress(ValueError, httpx.HTTPError):
            detail = json.loads(response.read())
        raise FastDeployVLError(f"{self._url} answered {response.status_code}: {_message(detail)}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise FastDeployVLError(f"the connection to {self._url} failed: {error}") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise FastDeployVLError(f"{self._url} did not answer in OpenAI's format ({error})") from None


def _question(image: dict[str, Any], prompt: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image, {"type": "text", "text": prompt}]}]


def _api_root(url: str) -> str:
    try:
        parts = urllib.parse.urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and httpx.URL(url)
    except (ValueError, TypeError, AttributeError, httpx.InvalidURL):
        valid = False
    if valid and parts.username is not None:
        raise InputError("the server's URL cannot hold a user or a password: give an API key")
    if not valid or parts.query:
        raise InputError(f"the server must be a URL such as http://127.0.0.1:8000/v1, not {brief(url)}")
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"


def _events(response: httpx.Response) -> Iterator[Any]:
    """The JSON of each server-sent event, and None for `[DONE]`. A server may also not stream."""
    if response.headers.get("Content-Type", "").lower().startswith("application/json"):
        yield json.loads(response.read())
        return
    line = b""  # not with `iter_lines`, which also cuts at a U+2028 in the text
    for chunk in itertools.chain(response.iter_bytes(), [b"\n"]):
        *lines, line = (line + chunk).split(b"\n")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            yield from [None if data == b"[DONE]" else json.loads(data)] if data else ()


def _message(error: object) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return " ".join(str(error).split())[:300]


def data_url(image: Image.Image) -> str:
    """PNG, unless a large photograph would then pass servers' limits."""
    file, kind = io.BytesIO(), "png"
    image.save(file, kind, compress_level=3)
    if file.tell() > _MAX_PNG_BYTES:
        file, kind = io.BytesIO(), "jpeg"
        image.save(file, kind, quality=95)
    return f"data:image/{kind};base64,{base64.b64encode(file.getbuffer()).decode()}"
