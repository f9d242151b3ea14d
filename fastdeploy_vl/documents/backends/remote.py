"""Reading through an OpenAI-compatible server."""

import base64
import contextlib
import io
import itertools
import json
import math
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

import httpx
from PIL import Image

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.backends.interface import (
    Chunk,
    Chunks,
    Result,
    Stream,
    messages_of,
    response_format,
    token_limit,
)
from fastdeploy_vl.inputs.fetch import client_options
from fastdeploy_vl.models.recipe import Question

RETRY_SECONDS = (1, 4, 15)
_SILENCE_SECONDS = 1800  # a page may queue behind others on a CPU
_CONTACT_SECONDS = 30
_BUSY = (429, 502, 503, 504)
_MAX_PNG_BYTES = 16 << 20
_USUAL_CONTEXT = 4096  # for a server that does not say


class Server(contextlib.AbstractContextManager["Server"]):
    """It follows no redirect, which could take the API key to another host."""

    crops_at_once = 1  # so that a poor page puts no more load on it than `batch_size` allows

    def __init__(
        self, url: str, model: str, api_key: str | None, max_tokens: int | None, *, patient: bool = True
    ) -> None:
        """A `patient` one tries again while it is busy."""
        self._url, self._pauses = api_root(url), RETRY_SECONDS if patient else ()
        self._fields = {"model": model, "temperature": 0, "stream": True}
        self._max_tokens = max_tokens
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key must be printable ASCII")
        headers = {"Content-Type": "application/json", "User-Agent": "fastdeploy-vl"}
        headers |= {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        # No connection is kept, since the server might close it just as a page is sent.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.Client(headers=headers, limits=limits, **client_options(self._url))
        self._model, self._has_logprobs = model, True
        try:
            self._listed = self._served_models()
        except BaseException:
            self._client.close()
            raise
        # Its address counts only if nothing else tells which weights it has.
        own = [each for each in self._listed if each["id"] == model] or self._listed
        known = sorted(str(each.get("identity") or each.get("root") or "") for each in own)
        self.identity: object = [model, known if known and all(known) else self.identity_v1()]
        self.weights = {str(each["identity"]) for each in own if each.get("identity")}  # only ours say
        lengths = [
            length for each in own if isinstance(length := each.get("max_model_len"), int) and length > 0
        ]
        self.context = min(lengths, default=_USUAL_CONTEXT)

    def __exit__(self, *_exception: object) -> None:
        self._client.close()

    def check_listed(self) -> None:
        """A server that takes any name would answer for an adapter that it lacks."""
        if self._model not in (names := [str(each["id"]) for each in self._listed]):
            raise InputError(
                f"{self._url} has no adapter {brief(self._model)}; it lists {', '.join(names) or 'no models'}"
            )

    def identity_v1(self) -> object:
        return [self._url, self._model, sorted(f"{each['id']} {each.get('root')}" for each in self._listed)]

    def attempt(self, work: Callable[[Stream], Result]) -> Result:
        return work(self.stream)

    def stream(self, question: Question) -> Chunks:
        assert question.image
        image = {"type": "image_url", "image_url": {"url": data_url(question.image)}}
        body = {**self._fields, "messages": messages_of(image, question.prompt)}
        body |= {"max_tokens": limit} if (limit := token_limit(self._max_tokens, question)) else {}
        body |= {"response_format": response_format(question)} if question.schema else {}
        body |= {"mm_processor_kwargs": dict(question.options)} if question.options else {}
        if question.prediction and any("identity" in each for each in self._listed):  # others may refuse it
            body["prediction"] = {"type": "content", "content": question.prediction}
        body |= {"skip_special_tokens": False} if question.special_tokens else {}
        with self._explained(), contextlib.closing(self._post(body)) as response:
            for event in _events(self._successful(response)):
                if event is None:
                    yield Chunk("", "stop")
                    return
                if event.get("error") or event.get("object") == "error":
                    raise FastDeployVLError(f"the server failed: {_message(event)}")
                for choice in (event.get("choices") or [])[:1]:
                    text = (choice.get("delta") or choice.get("message") or {}).get("content") or ""
                    tokens = (choice.get("logprobs") or {}).get("content") or ()
                    logprobs = [
                        min(value, 0)
                        for each in tokens
                        if isinstance(value := each.get("logprob"), int | float) and value > -math.inf
                    ]
                    yield Chunk(text.encode(errors="replace").decode(), choice.get("finish_reason"), logprobs)

    def _served_models(self) -> list[dict[str, Any]]:
        """Also finds a wrong address or key before any page is rendered. The route is optional."""
        with self._explained():
            response = self._send(
                self._client.build_request("GET", f"{self._url}/models", timeout=_CONTACT_SECONDS)
            )
            if response.status_code in (401, 500, *_BUSY):  # its pages must not pass for another model's
                self._successful(response)
            listing = response.read()
        try:
            return [{**each, "id": each["id"]} for each in json.loads(listing)["data"]]
        except (ValueError, LookupError, TypeError):
            return []

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        """Some servers give logprobs only with a flag, and refuse a request for them."""
        asking = self._has_logprobs
        try:
            data = json.dumps(body | ({"logprobs": True, "top_logprobs": 0} if asking else {})).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"mm_processor_kwargs cannot be sent as JSON: {error}") from None
        url = f"{self._url}/chat/completions"
        response = self._send(
            self._client.build_request(
                "POST", url, content=data, timeout=httpx.Timeout(_SILENCE_SECONDS, connect=_CONTACT_SECONDS)
            )
        )
        if asking and not response.is_success and b"logprob" in response.read().lower():
            self._has_logprobs = False
            return self._post(body)
        return response

    def _send(self, request: httpx.Request) -> httpx.Response:
        pauses = list(self._pauses)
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
        kind = InputError if response.status_code == 400 else FastDeployVLError
        raise kind(f"{self._url} answered {response.status_code}: {_message(detail)}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise FastDeployVLError(f"the connection to {self._url} failed: {error}") from None
        except InputError:
            raise
        except (ValueError, TypeError, AttributeError) as error:
            raise FastDeployVLError(f"{self._url} did not answer in OpenAI's format ({error})") from None


def api_root(url: str) -> str:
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
    pending: list[bytes] = []  # not with `iter_lines`, which also cuts at a U+2028 in the text
    for chunk in itertools.chain(response.iter_bytes(), [b"\n"]):
        pending.append(chunk)
        if b"\n" not in chunk:
            continue
        *lines, rest = b"".join(pending).split(b"\n")
        pending = [rest]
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
