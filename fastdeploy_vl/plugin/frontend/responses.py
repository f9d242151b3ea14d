"""Corrects what FastDeploy's handlers send to a client."""

import json
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from fastdeploy_vl.plugin.frontend.exchange import Exchange
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.events import DONE, encode_events

_TOO_MANY_REQUESTS = 429
_EVENT_PREFIX = b"data: "
_NO_CHOICES = b'"choices":[]'  # Only an event with usage has this, since quotes in text are escaped.


def api_error(failure: Exception) -> ApiError:
    """Returns the error that a client gets for a failure."""
    if isinstance(failure, ClientDisconnect):
        return ApiError(499, "the client has left")
    return ApiError.of(failure)


class CorrectedResponse:
    """An ASGI `send`. Once the exchange has failed, the error replaces whatever FastDeploy sends."""

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self._exchange = exchange
        self._send = send
        self._started = False
        self._complete = False
        self._usage_events: list[dict[str, Any]] = []

    async def __call__(self, message: Message) -> None:
        exchange = self._exchange
        if message.get("status") == _TOO_MANY_REQUESTS:
            complaint = "the server has as many requests as --max-concurrency allows; try again shortly"
            exchange.failure = ApiError(_TOO_MANY_REQUESTS, complaint, "queue_full")
        if exchange.failure:
            return
        if exchange.stopped_at_limit:
            message = self._with_right_finish_reasons(message)
        if self._started and exchange.stream:
            message = self._with_one_usage(message)
        self._started = True
        self._complete = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    async def report_failure(self) -> None:
        """Sends the exchange's failure, if it has one. Call it when FastDeploy's handler has returned."""
        if self._exchange.failure is None or self._complete:
            return
        error = api_error(self._exchange.failure)
        if self._started:
            await self._send({"type": "http.response.body", "body": encode_events([error.body(), DONE])})
            return
        response = error.response()
        await self._send(
            {"type": "http.response.start", "status": error.status, "headers": response.raw_headers}
        )
        await self._send({"type": "http.response.body", "body": response.body})

    def _with_one_usage(self, message: Message) -> Message:
        """Holds usage events back, and sends one at the end. FastDeploy sends one for each choice."""
        body = message.get("body", b"")
        if _NO_CHOICES in body:
            self._usage_events.append(json.loads(body.removeprefix(_EVENT_PREFIX)))
            return {**message, "body": b""}
        ends_stream = body.removeprefix(_EVENT_PREFIX).startswith(b"[DONE]")
        if not (ends_stream and self._usage_events):
            return message
        event = self._usage_events[-1]
        if len(self._usage_events) > 1:
            event["usage"].update(self._summed_usage())
        return {**message, "body": encode_events([event, DONE])}

    def _summed_usage(self) -> dict[str, int]:
        usages = [event["usage"] for event in self._usage_events]
        # Every choice reports its prompt, which is to count once.
        prompt = sum(usage["prompt_tokens"] for usage in usages) // self._exchange.choices
        completion = sum(usage["completion_tokens"] for usage in usages)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _with_right_finish_reasons(self, message: Message) -> Message:
        """Turns FastDeploy's "length" into "stop" for a reply that ended by itself at `max_tokens`."""
        if message["type"] == "http.response.start":
            # The body's length is about to change.
            headers = [pair for pair in message["headers"] if pair[0] != b"content-length"]
            return {**message, "headers": headers}
        # The body is a whole reply, or one event of a stream.
        data = message.get("body", b"").removeprefix(_EVENT_PREFIX)
        if not data.startswith(b"{"):
            return message
        reply = json.loads(data)
        for choice in reply.get("choices", ()):
            if choice["index"] in self._exchange.stopped_at_limit and choice.get("finish_reason") == "length":
                choice["finish_reason"] = "stop"
        body = encode_events([reply]) if self._exchange.stream else json.dumps(reply).encode()
        return {**message, "body": body}
