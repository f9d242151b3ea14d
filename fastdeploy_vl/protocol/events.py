"""Server-sent events, as OpenAI's streams have them."""

from collections.abc import Iterable
from typing import Any

import pydantic_core

DONE = "[DONE]"


def encode_events(events: Iterable[Any]) -> bytes:
    """Each is a JSON value, or DONE."""
    lines = (DONE.encode() if event is DONE else pydantic_core.to_json(event) for event in events)
    return b"".join(b"data: " + line + b"\n\n" for line in lines)
