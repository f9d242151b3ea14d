"""Where a page is sent: the embedded engine, or an OpenAI-compatible server."""

import base64
import contextlib
import http.client
import io
import json
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from PIL import Image

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.validation import brief

if TYPE_CHECKING:
    from fastdeploy_vl.inputs.processor import Processor
    from fastdeploy_vl.predictor import Predictor

Chunks: TypeAlias = Generator[tuple[str, str | None], None, None]  # text, and at the end the finish reason

_SILENCE_SECONDS = 1800  # a page may queue behind others on a CPU
_CONTACT_SECONDS = 30
_BUSY = (429, 502, 503, 504)
_RETRY_SECONDS = (1, 4, 15)
_MAX_PNG_BYTES = 16 << 20
_MAX_LINE_BYTES = 16 << 20


class Backend(Protocol):
    identity: object  # JSON that changes with the model

    def stream(self, image: Image.Image, prompt: str, options: Mapping[str, Any]) -> Chunks:
        """A greedy reply; `options` are `mm_processor_kwargs`. Closing it stops the decoding."""


def processor_of(predictor: "Predictor") -> "Processor[Any]":
    """All that documents need of a predictor beyond its public interface."""
    return predictor._processor


class Embedded:
    def __init__(self, predictor: "Predictor", max_tokens: int | None) -> None:
        self._predictor, self._params = predictor, SamplingParams(temperature=0, max_tokens=max_tokens)
        processor = processor_of(predictor)
        # The scores tell decoders apart (adapters, quantization) without hashing gigabytes.
        scores = predictor.score([{"role": "user", "content": "Hi"}], [10, 20, 30, 40])
        self.identity: object = [
            processor.encoder_fingerprint.hex(),
            [round(score, 3) for score in scores],
            processor.options.model_dump(mode="json"),
            predictor.max_model_len,
        ]

    def stream(self, image: Image.Image, prompt: str, options: Mapping[str, Any]) -> Chunks:
        content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
        messages = [{"role": "user", "content": content}]
        pieces = self._predictor.stream(messages, self._params, mm_processor_kwargs=options)
        with contextlib.closing(pieces):
            for piece in pieces:
                yield piece.text, piece.reply.finish_reason if piece.reply else None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would take the API key along to any host."""

    def redirect_request(self, *_arguments: Any) -> None:
        return None


class Server:
    def __init__(self, url: str, model: str, api_key: str | None, max_tokens: int | None) -> None:
        self._url = _api_root(url)
        self._fields = {"model": model, "temperature": 0, "stream": True}
        if max_tokens is not None:
            self._fields["max_tokens"] = max_tokens
        self._headers = {"Content-Type": "application/json", "User-Agent": "fastdeploy-vl"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise InputError("the API key must be printable ASCII")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.identity: object = [self._url, model, self._served_models()]

    def stream(self, image: Image.Image, prompt: str, options: Mapping[str, Any]) -> Chunks:
        content = [
            {"type": "image_url", "image_url": {"url": data_url(image)}},
            {"type": "text", "text": prompt},
        ]
        body = {**self._fields, "messages": [{"role": "user", "content": content}]}
        if options:
            body["mm_processor_kwargs"] = dict(options)
        try:
            data = json.dumps(body).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"mm_processor_kwargs cannot be sent as JSON: {error}") from None
        with self._explained(), self._post(data) as response:
            for event in _events(response):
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
            try:
                with self._open("models", None, _CONTACT_SECONDS) as response:
                    listing = response.read(_MAX_LINE_BYTES)
            except urllib.error.HTTPError as error:
                if error.code == 401:
                    raise
                error.close()
                return []
        try:
            return sorted(f"{model['id']} {model.get('root')}" for model in json.loads(listing)["data"])
        except (ValueError, LookupError, TypeError):
            return []

    def _post(self, body: bytes) -> Any:
        for pause in _RETRY_SECONDS:
            try:
                return self._open("chat/completions", body, _SILENCE_SECONDS)
            except urllib.error.HTTPError as error:
                if error.code not in _BUSY:
                    raise
                error.close()
            time.sleep(pause)
        return self._open("chat/completions", body, _SILENCE_SECONDS)

    def _open(self, route: str, body: bytes | None, timeout: float) -> Any:
        request = urllib.request.Request(f"{self._url}/{route}", body, self._headers)
        return urllib.request.build_opener(_NoRedirects).open(request, timeout=timeout)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except urllib.error.HTTPError as error:
            detail: object = error.reason
            with error, contextlib.suppress(OSError, ValueError, http.client.HTTPException):
                detail = json.loads(error.read(1 << 16))
            raise FastDeployVLError(f"{self._url} answered {error.code}: {_message(detail)}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise FastDeployVLError(f"the connection to {self._url} failed: {cause}") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise FastDeployVLError(f"{self._url} did not answer in OpenAI's format ({error})") from None


def _api_root(url: str) -> str:
    try:
        parts = urllib.parse.urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, TypeError, AttributeError):
        valid = False
    if valid and parts.username is not None:
        raise InputError("the server's URL cannot hold a user or a password: give an API key")
    if not valid or parts.query:
        raise InputError(f"the server must be a URL such as http://127.0.0.1:8000/v1, not {brief(url)}")
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"


def _events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The JSON of each server-sent event, and None for `[DONE]`. A server may also not stream."""
    if response.headers.get_content_type() == "application/json":
        yield json.loads(response.read(_MAX_LINE_BYTES))
        return
    while line := response.readline(_MAX_LINE_BYTES):
        if line.startswith(b"data:") and (data := line[5:].strip()):
            yield None if data == b"[DONE]" else json.loads(data)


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
