"""The backend that asks one OpenAI-compatible server."""

import contextlib
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

import httpx

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.backends import wire
from fastdeploy_vl.documents.backends.interface import (
    Chunks,
    Result,
    Stream,
    messages_of,
    no_repeat_fields,
    response_format,
    token_limit,
)
from fastdeploy_vl.documents.backends.listing import Listing, difference
from fastdeploy_vl.inputs.fetch import client_options
from fastdeploy_vl.models.recipe import Question

logger = logging.getLogger(__name__)

RETRY_SECONDS = (1, 4, 15)  # These are the pauses before a busy server is asked again.
_SILENCE_SECONDS = 1800  # A reply may take this long to begin, since a page may queue behind others on a CPU.
_CONTACT_SECONDS = 30  # Connecting, and listing the models, may take this long.

_BUSY = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
# Any other refusal to list the models only means that the server lacks that route.
_FAILED_LISTING = (HTTPStatus.UNAUTHORIZED, HTTPStatus.INTERNAL_SERVER_ERROR, *_BUSY)

# A page can be read without these fields. A refusal is about one of them if it has these words.
_LOGPROBS = "logprobs"
_NO_REPEAT = "vllm_xargs"
_REFUSAL_WORDS = {_LOGPROBS: re.compile(b"logprob"), _NO_REPEAT: re.compile(b"xargs|ngram_size|whitelist")}


class Server:
    """A client of one server. It follows no redirect, which could take the API key to another host."""

    crops_at_once = 1  # A poor page must put no more load on the server than `batch_size` allows.

    def __init__(
        self, url: str, model: str, api_key: str | None, max_tokens: int | None, *, retries: bool = True
    ) -> None:
        """Contacts the server, so that a wrong address or key shows before any page is rendered.

        With `retries`, a busy server is asked again. A pool turns to another server instead.
        """
        self.url = wire.api_root(url)
        self.model = model
        self._max_tokens = max_tokens
        self._pauses = RETRY_SECONDS if retries else ()
        self._refused_fields: set[str] = set()
        self._refusing = threading.Lock()
        self._token_ids: dict[str, int] = {}
        self._may_have_restarted = False
        self._client = _open_client(self.url, api_key)
        try:
            self.listing = self._list_models()
        except BaseException:
            self.close()
            raise
        self.context = self.listing.context

    @property
    def identity(self) -> object:
        """Gives JSON that changes with the model. The address counts only if nothing tells the weights."""
        return [self.model, self.listing.weights() or self.address_identity]

    @property
    def address_identity(self) -> object:
        cards = sorted(f"{card['id']} {card.get('root')}" for card in self.listing.cards)
        return [self.url, self.model, cards]

    def check_has_adapter(self) -> None:
        """Refuses a server that takes any name, and so would answer for an adapter that it lacks."""
        if self.model not in self.listing.names:
            names = ", ".join(self.listing.names) or "no models"
            raise InputError(f"{self.url} has no adapter {brief(self.model)}; it lists {names}")

    def attempt(self, work: Callable[[Stream], Result]) -> Result:
        return work(self.stream)

    def stream(self, question: Question) -> Chunks:
        if self._may_have_restarted:
            self._check_same_model()
        rule = self._no_repeat_rule(question)
        body = self._body(question) | {_LOGPROBS: True, "top_logprobs": 0}
        if rule:
            body[_NO_REPEAT] = rule
        with self._explained(), contextlib.closing(self._post(body)) as response:
            self._raise_for_status(response)
            yield from wire.chunks_in(response)

    def close(self) -> None:
        self._client.close()

    def _list_models(self) -> Listing:
        request = self._client.build_request("GET", f"{self.url}/models", timeout=_CONTACT_SECONDS)
        with self._explained():
            response = self._send(request)
            if response.status_code in _FAILED_LISTING:
                self._raise_for_status(response)
            return Listing(response.read(), self.model)

    def _check_same_model(self) -> None:
        """Refuses a server that has come back with other weights, whose pages would mix with the rest."""
        change = difference(self.listing, self._list_models())
        if change:
            raise FastDeployVLError(f"{self.url} has changed its model during the run: {change}")
        self._may_have_restarted = False

    def _body(self, question: Question) -> dict[str, Any]:
        image = None
        if question.image:
            image = {"type": "image_url", "image_url": {"url": wire.data_url(question.image)}}
        body = {
            "model": self.model,
            "temperature": 0,
            "stream": True,
            "messages": messages_of(image, question.prompt),
        }
        max_tokens = token_limit(self._max_tokens, question)
        if max_tokens:
            body["max_tokens"] = max_tokens
        if question.schema:
            body["response_format"] = response_format(question)
        if question.options:
            body["mm_processor_kwargs"] = dict(question.options)
        if question.prediction and self.listing.is_ours:  # Other servers may refuse it.
            body["prediction"] = {"type": "content", "content": question.prediction}
        if question.special_tokens:
            body["skip_special_tokens"] = False
        return body

    def _no_repeat_rule(self, question: Question) -> dict[str, Any]:
        if question.no_repeat is None:
            return {}
        for token, published_id in question.no_repeat.exempt_tokens.items():
            if token not in self._token_ids:
                served_id = self._look_up(token)
                self._token_ids[token] = published_id if served_id is None else served_id
        return no_repeat_fields(question, self._token_ids.__getitem__)

    def _look_up(self, token: str) -> int | None:
        """Asks for a token's id, by a route that vLLM and our servers have. Others give None."""
        url = f"{self.url.removesuffix('/v1')}/tokenize"
        body = {"model": self.model, "prompt": token, "add_special_tokens": False}
        request = self._client.build_request("POST", url, json=body, timeout=_CONTACT_SECONDS)
        with (
            contextlib.suppress(httpx.HTTPError, ValueError),
            contextlib.closing(self._send(request)) as response,
        ):
            match json.loads(response.read()):
                case {"tokens": [int(token_id)]}:
                    return token_id
        return None

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        """Leaves out each optional field that the server refuses, and from then on does not send it."""
        left_out = set(self._refused_fields)
        while True:
            sent = _without(body, left_out)
            response = self._send(self._chat_request(sent))
            if response.is_success:
                self._note_refusals(left_out)
                return response
            refusal = response.read().lower()
            blamed = [
                name for name, words in _REFUSAL_WORDS.items() if name in sent and words.search(refusal)
            ]
            if not blamed:
                return response
            left_out.add(blamed[0])

    def _note_refusals(self, fields: set[str]) -> None:
        """Call it once a request has gone through without them, since an error may just quote a request."""
        with self._refusing:
            if _NO_REPEAT in fields - self._refused_fields:
                logger.warning(
                    "%s refuses the model's rule against repeats, so more of its replies may run away.",
                    self.url,
                )
            self._refused_fields = self._refused_fields | fields

    def _chat_request(self, body: dict[str, Any]) -> httpx.Request:
        try:
            content = json.dumps(body).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"mm_processor_kwargs cannot be sent as JSON: {error}") from None
        timeout = httpx.Timeout(_SILENCE_SECONDS, connect=_CONTACT_SECONDS)
        return self._client.build_request(
            "POST", f"{self.url}/chat/completions", content=content, timeout=timeout
        )

    def _send(self, request: httpx.Request) -> httpx.Response:
        for pause in self._pauses:
            response = self._client.send(request, stream=True)
            if response.status_code not in _BUSY:
                return response
            response.close()
            time.sleep(pause)
        return self._client.send(request, stream=True)

    def _raise_for_status(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        detail: object = response.reason_phrase
        with contextlib.suppress(ValueError, httpx.HTTPError):
            detail = json.loads(response.read())
        message = f"{self.url} answered {response.status_code}: {wire.error_message(detail)}"
        if response.status_code == HTTPStatus.BAD_REQUEST:
            raise InputError(message)
        self._may_have_restarted = True  # A proxy answers in this way for a server that is down.
        raise FastDeployVLError(message)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns failures of the connection, and of reading the reply, into errors that name the server."""
        try:
            yield
        except httpx.HTTPError as error:
            self._may_have_restarted = True
            raise FastDeployVLError(f"the connection to {self.url} failed: {error}") from None
        except InputError:
            raise
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            raise FastDeployVLError(f"{self.url} did not answer in OpenAI's format ({error})") from None


def _without(body: dict[str, Any], fields: set[str]) -> dict[str, Any]:
    if _LOGPROBS in fields:
        fields = fields | {"top_logprobs"}
    return {name: value for name, value in body.items() if name not in fields}


def _open_client(url: str, api_key: str | None) -> httpx.Client:
    headers = {"Content-Type": "application/json", "User-Agent": "fastdeploy-vl"}
    if api_key:
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key must be printable ASCII")
        headers["Authorization"] = f"Bearer {api_key.strip()}"
    # No connection is kept, since the server might close it just as a page is sent.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(headers=headers, limits=limits, **client_options(url))
