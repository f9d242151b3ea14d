"""POST /v1/chat/completions."""

import asyncio
import contextlib
from collections.abc import Sequence

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fastdeploy_vl.core.reply import Reply
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.events import DONE
from fastdeploy_vl.server.budget import Budget, Share
from fastdeploy_vl.server.connection import ClientGone, Connection
from fastdeploy_vl.server.metrics import Metrics
from fastdeploy_vl.server.protocol import StreamOptions, parse_request
from fastdeploy_vl.server.replies import Completion, counts
from fastdeploy_vl.server.service import Pieces, Service

CACHE_SCOPE = "cache_scope"  # in an ASGI scope: the API key, so that no cache tells one key of another


class ChatCompletions:
    """An ASGI application, since it must watch for a disconnect whether it streams or not."""

    def __init__(self, service: Service, names: Sequence[str], *, any_name: bool) -> None:
        self._service, self._names, self._any_name = service, names, any_name
        limits = service.limits
        self._places = Budget(
            limits.max_concurrency,
            "choices",
            f"the queue is full at {limits.max_concurrency} (--max-concurrency)",
        )
        self._bytes = Budget(
            max(limits.held_bytes, 2 * limits.max_body_bytes),
            "bytes with its images' files",
            "the waiting requests fill their memory",
        )
        self.metrics = Metrics(service.engine, self._places)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, status = Connection(scope, receive, send), 200
        try:
            with self._places.share() as place, self._bytes.share() as held:
                place.take(1)
                most = self._service.limits.max_body_bytes
                work = self._answer(await connection.read_body(most, held), connection, place, held)
                response = await connection.unless_gone(work)
        except ClientGone as error:
            _drop_frames(error)
            self.metrics.requests.labels(499).inc()
            return
        except Exception as error:
            failure = ApiError.of(error)
            _drop_frames(error)
            status, response = failure.status, failure.response()
            if connection.streaming:
                with contextlib.suppress(ClientGone):
                    await connection.send_events([failure.body()])
        self.metrics.requests.labels(status).inc()
        if connection.streaming:
            with contextlib.suppress(ClientGone):
                await connection.send_events([DONE])
                await connection.end_events()
        elif response:
            await response(scope, receive, send)

    def _name_for(self, asked: str | None) -> str:
        if asked in self._names:
            return str(asked)
        if asked and not self._any_name:
            complaint = f"there is no model {brief(asked)}; this server has {', '.join(self._names)}"
            raise ApiError(404, complaint, "model_not_found", "model")
        return self._names[0]

    async def _answer(
        self, body: bytes, connection: Connection, place: Share, held: Share
    ) -> Response | None:
        """None once it has been streamed."""
        chat = await asyncio.to_thread(parse_request, body)
        del body  # or a waiting request would be held twice
        completion = Completion(self._name_for(chat.model), self._service.engine.processor.token_bytes)
        if chat.n > self._places.total:
            raise ApiError(400, f"n is above --max-concurrency, {self._places.total}", param="n")
        place.take(chat.n - 1)
        async with self._service.completing(chat, held, connection.scope.get(CACHE_SCOPE, b"")) as pieces:
            if chat.stream:
                await connection.send_events(map(completion.opening, range(chat.n)))
                self.metrics.finished(await _stream(pieces, completion, connection, chat.stream_options))
                return None
            ends = {index: piece.reply async for batch in pieces for index, piece in batch if piece.reply}
        self.metrics.finished(replies := [ends[index] for index in range(chat.n)])
        content = await asyncio.to_thread(lambda: pydantic_core.to_json(completion.whole(replies)))
        return Response(content, media_type="application/json")


def _drop_frames(error: Exception) -> None:
    """They hold the body and the pixels in a cycle, which would outlast the request's budget."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


async def _stream(
    pieces: Pieces, completion: Completion, connection: Connection, options: StreamOptions
) -> list[Reply]:
    ends, tokens = {}, 0
    async for batch in pieces:
        events = []
        for index, piece in batch:
            tokens += len(piece.token_ids)
            if piece.reply:
                ends[index] = piece.reply
            if piece.text or piece.reply or piece.logprobs:
                events.append(event := completion.step(index, piece))
                if options.include_usage:
                    event["usage"] = (
                        counts(pieces.prompt_tokens, tokens) if options.continuous_usage_stats else None
                    )
        if events:
            await connection.send_events(events)
    replies = [ends[index] for index in sorted(ends)]
    if options.include_usage:
        await connection.send_events([completion.closing(replies)])
    return replies
