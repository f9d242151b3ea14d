"""Encodes server-sent events, as OpenAI's streams have them."""

from collections.abc import Iterable
from typing import Any

import pydantic_core

DONE = "[DONE]"


def encode_events(events: Iterable[Any]) -> bytes:
    """Returns the events as bytes of a stream. Each event is a JSON value, or DONE."""
    encoded = []
    for event in events:
        data = DONE.encode() if event is DONE else pydantic_core.to_json(event)
        encoded.append(b"data: " + data + b"\n\n")
    return b"".join(encoded)
