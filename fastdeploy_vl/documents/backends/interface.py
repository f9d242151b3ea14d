"""Defines the interface of every backend, and the parts of a request that they all build alike."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from fastdeploy_vl.models.recipe import Question

# A server may refuse a limit that its context has no room for, so a question's own is sent only up to this.
_MAX_SENT_TOKEN_LIMIT = 2000


class Chunk(NamedTuple):
    """A piece of a reply, as it is streamed."""

    text: str
    finish_reason: str | None = None
    logprobs: Sequence[float] = ()


Chunks: TypeAlias = Generator[Chunk, None, None]
Stream: TypeAlias = Callable[[Question], Chunks]  # It decodes greedily, until the generator is closed.
Result = TypeVar("Result")


class Backend(Protocol):
    """A model that answers questions. Any thread may use it."""

    context: int  # This is the model's context length, in tokens.
    crops_at_once: int  # This many of one page's second readings may be asked together.

    def attempt(self, work: Callable[[Stream], Result]) -> Result:
        """Runs `work` with a way to ask the model. A pool may run it on several servers, even at once."""


def token_limit(max_tokens: int | None, question: Question) -> int | None:
    """Gives the lower of the user's limit for a page and the question's own, if either applies."""
    limits = []
    if max_tokens and not question.about_fields:
        limits.append(max_tokens)
    if question.max_tokens and question.max_tokens <= _MAX_SENT_TOKEN_LIMIT:
        limits.append(question.max_tokens)
    return min(limits, default=None)


def messages_of(image: dict[str, Any] | None, prompt: str) -> list[dict[str, Any]]:
    if image is None:
        return [{"role": "user", "content": prompt}]
    return [{"role": "user", "content": [image, {"type": "text", "text": prompt}]}]


def no_repeat_fields(question: Question, id_of: Callable[[str], int]) -> dict[str, Any]:
    """Gives the question's rule against repeats, if it has one. `id_of` looks a token up."""
    rule = question.no_repeat
    if rule is None:
        return {}
    return {
        "ngram_size": rule.ngram_size,
        "window_size": rule.window_size,
        "whitelist_token_ids": [id_of(token) for token in rule.exempt_tokens],
    }


def response_format(question: Question) -> dict[str, Any] | None:
    if not question.schema:
        return None
    return {"type": "json_schema", "json_schema": {"name": "fields", "schema": dict(question.schema)}}
