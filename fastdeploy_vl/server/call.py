"""Defines a route, and what it knows of a request besides its body."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastdeploy_vl.core.reply import Reply
from fastdeploy_vl.protocol.entrance import Visit
from fastdeploy_vl.server.budget import Share

SendEvents = Callable[[Iterable[Any]], Awaitable[None]]


@dataclass
class Call:
    """One request while a route answers it."""

    visit: Visit
    place: Share  # These are its places in the queue, one for each choice. It has taken the first already.
    held: Share  # These are the bytes of memory that it holds.
    send_events: SendEvents | None = None  # This is None where nothing can be streamed.
    replies: Sequence[Reply] = ()  # The route fills these in once it has answered.
    prompt_tokens: int = 0


class Route(NamedTuple):
    """A route that takes a JSON body."""

    body: Any  # This is the class of its requests.
    summary: str
    answer: Callable[[Any, Call], Awaitable[dict[str, Any] | None]]  # It gives None once it has streamed.
