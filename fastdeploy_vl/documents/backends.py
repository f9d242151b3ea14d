"""Where a page is sent: the embedded engine, or an OpenAI-compatible server."""

import base64
import contextlib
import io
import itertools
import json
import math
import time
import urllib.parse
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import httpx
from PIL import Image

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.inputs.fetch import client_options
from fastdeploy_vl.models.recipe import Question

if TYPE_CHECKING:
    from fastdeploy_vl.engine.engine import Engine


class Chunk(NamedTuple):
    text: str
    finish_reason: str | None = None
    logprobs: Sequence[float] = ()


Chunks: TypeAlias = Generator[Chunk, None, None]

_SILENCE_SECONDS = 1800  # a page may queue behind others on a CPU
_CONTACT_SECONDS = 30
_BUSY = (429, 502, 503, 504)
_RETRY_SECONDS = (1, 4, 15)
_MOST_CROP_TOKENS = 2000
_MAX_PNG_BYTES = 16 << 20


class Backend(Protocol):
    identity: object  # JSON that changes with the model
    crops_at_once: int  # of one page's second readings

    def identity_v1(self) -> object:
        """As the keys of saved pages of version 1 have it."""

    def stream(self, question: Question) -> Chunks:
        """A greedy reply. Closing it stops the decoding."""


class Embedded:
    crops_at_once = 16

    def __init__(self, engine: "Engine", max_tokens: int | None, lora: str | None = None) -> None:
        self._engine, self._max_tokens, self._lora = engine, max_tokens, lora
        self._limits = [engine.image_options.model_dump(mode="json"), engine.max_model_len]
        self.identity: object = [engine.identity(lora), engine.dtype, *self._limits]

    def identity_v1(self) -> object:
        if self._lora:  # those pages were read without one
            return self.identity
        engine = self._engine  # the scores tell decoders apart
        scores = engine.score(
            engine.prepare([{"role": "user", "content": "Hi"}]), [10, 20, 30, 40], exact=True
        )
        return [engine.fingerprint_v1.hex(), [round(score, 3) for score in scores], *self._limits]

    def stream(self, question: Question) -> Chunks:
        messages = _messages({"type": "image", "image": question.image}, question.prompt)
        skip = False if question.special_tokens else None
        params = SamplingParams(
            max_tokens=_limit(self._max_tokens, question),
            logprobs=0,
            skip_special_tokens=skip,
            prediction=question.prediction,
        )
        job, reply = (
            self._engine.submit([self._engine.prepare(messages, question.options, self._lora)], params),
            None,
        )
        try:
            while not reply:
                _, piece = job.receive()
                reason = reply.finish_reason if (reply := piece.reply) else None
                yield Chunk(piece.text, reason, piece.token_logprobs or ())
        finally:
            job.cancel()


class Server(contextlib.AbstractContextManager["Server"]):
    """It follows no redirect, which could take the API key to another host."""

    crops_at_once = 1  # so that a poor page puts no more load on it than `batch_size` allows

    def __init__(self, url: str, model: str, api_key: str | None, max_tokens: int | None) -> None:
        self._url = _api_root(url)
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

    def stream(self, question: Question) -> Chunks:
        assert question.image
        image = {"type": "image_url", "image_url": {"url": data_url(question.image)}}
        body = {**self._fields, "messages": _messages(image, question.prompt)}
        body |= {"max_tokens": limit} if (limit := _limit(self._max_tokens, question)) else {}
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
        response = self._send(self._client.build_request("POST", url, content=data, timeout=_SILENCE_SECONDS))
        if asking and not response.is_success and b"logprob" in response.read().lower():
            self._has_logprobs = False
            return self._post(body)
        return response

    def _send(self, request: httpx.Request) -> httpx.Response:
        pauses = list(_RETRY_SECONDS)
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


def _limit(max_tokens: int | None, question: Question) -> int | None:
    """A server may refuse a limit that its context has no room for, so a crop's large one is not sent."""
    own = question.most_tokens if (question.most_tokens or 0) <= _MOST_CROP_TOKENS else None
    return min(filter(None, (max_tokens, own)), default=None)


def _messages(image: dict[str, Any], prompt: str) -> list[dict[str, Any]]:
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
