"""Requests that have passed every check, on their way through FastDeploy and back."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fastdeploy.engine.request import RequestStatus
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from fastdeploy_vl.decoding.grammar import Grammar
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.plugin.folder import IMAGES_KEY
from fastdeploy_vl.plugin.replies import ReplyRules, RuledReply


@dataclass(frozen=True)
class Admitted:
    """One prompt."""

    task: dict[str, Any]  # the keys of FastDeploy's request that we decide
    rules: ReplyRules
    grammar: Grammar | None

    @property
    def images(self) -> Sequence[PromptImage]:
        return (self.task["multimodal_inputs"] or {}).get(IMAGES_KEY, ())  # type: ignore[no-any-return]


@dataclass
class Exchange:
    """What belongs to one HTTP request, and goes when that does."""

    prompts: list[Admitted] = field(default_factory=list)  # those that FastDeploy has yet to ask for
    replies: dict[str, tuple[RuledReply, int]] = field(default_factory=dict)  # by id, each with max_tokens
    failure: Exception | None = None
    cache_scope: bytes = b""  # its API key, where there are several
    abandoned: bool = False  # by its client, while it was being admitted


CURRENT_EXCHANGE: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


class _Outputs(asyncio.Queue[Any]):
    """The engine's outputs for one request. An exception among them is raised."""

    async def get(self) -> Any:
        if isinstance(output := await super().get(), Exception):
            raise output
        return output


@contextlib.asynccontextmanager
async def attended(client: Any, name: str, exchange: Exchange, receive: Receive) -> AsyncIterator[None]:
    """Around FastDeploy's handler of the request `name`. `client` is that of its engine.

    FastDeploy listens for a stream only once its response has begun, and drops what comes sooner. If it is
    cancelled by then, the request keeps its place among the concurrent ones for ever. So it is never
    cancelled: a client that leaves is an error among the outputs, after which it does clean up.
    """
    connections, outputs = client.connection_manager, _Outputs()

    async def get_connection(request_id: str, _choices: int = 1) -> tuple[None, _Outputs]:
        return None, connections.request_map[request_id]

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        outputs.put_nowait(ClientDisconnect("the client has left"))

    connections.get_connection, connections.request_map[name] = get_connection, outputs
    token, watcher = CURRENT_EXCHANGE.set(exchange), asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        CURRENT_EXCHANGE.reset(token)
        connections.request_map.pop(name, None)
        for unfinished in exchange.replies:
            client._send_task({"request_id": unfinished, "status": RequestStatus.ABORT.value})
