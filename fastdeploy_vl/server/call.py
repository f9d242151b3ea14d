"""A route, and what it knows of a request besides its body."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastdeploy_vl.core.reply import Reply
from fastdeploy_vl.protocol.entrance import Visit
from fastdeploy_vl.server.budget import Share

SendEvents = Callable[[Iterable[Any]], Awaitable[None]]


@dataclass
class Call:
    visit: Visit
    place: Share  # in the queue; it has taken one
    held: Share  # bytes
    send_events: SendEvents | None = None  # None where nothing can be streamed
    replies: Sequence[Reply] = ()  # once it has been answered
    prompt_tokens: int = 0


class Route(NamedTuple):
    body: Any  # This is the class of its requests.
    summary: str
    answer: Callable[[Any, Call], Awaitable[dict[str, Any] | None]]  # It gives None once it has streamed.
