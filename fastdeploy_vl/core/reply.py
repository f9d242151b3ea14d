"""Defines the replies that the predictor returns."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True)
class Timings:
    """Holds the seconds since the request was queued, which is after its images were decoded and resized."""

    first_token: float
    total: float


@dataclass(frozen=True)
class Reply:
    """The finished answer to one prompt."""

    text: str  # It leaves out the stop token or stop string.
    token_ids: list[int]  # They include the stop token or stop string.
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    # These two are set given `SamplingParams.logprobs`, and are taken before penalties and temperature.
    logprobs: list[dict[int, float]] | None  # Each step has its best ids, best first.
    token_logprobs: list[float] | None  # These belong to the chosen tokens.
    num_cached_tokens: int  # The prefix cache supplied this many of the prompt's tokens.
    timings: Timings
    # This is set given `SamplingParams.prompt_logprobs`. Each prompt token has the best ids at its place,
    # and then its own. The first token has None.
    prompt_logprobs: list[dict[int, float] | None] | None = None


@dataclass(frozen=True)
class Piece:
    """One step of a streamed reply. `text` is empty while a character or stop string is incomplete."""

    text: str
    token_ids: list[int]
    reply: Reply | None = None  # Only the last piece has it.
    logprobs: list[dict[int, float]] | None = None  # These are as in `Reply`, for this piece's tokens.
    token_logprobs: list[float] | None = None
