"""What the predictor returns."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True)
class Timings:
    """Seconds since the request was queued, which is after its images were decoded and resized."""

    first_token: float
    total: float


@dataclass(frozen=True)
class Reply:
    text: str  # without the stop token or stop string
    token_ids: list[int]  # with them
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    # Given `SamplingParams.logprobs`, and taken before penalties and temperature:
    logprobs: list[dict[int, float]] | None  # for each step the best ids, best first
    token_logprobs: list[float] | None  # of the chosen tokens
    num_cached_tokens: int  # prompt tokens that the prefix cache supplied
    timings: Timings
    # Given `SamplingParams.prompt_logprobs`, for each prompt token: the best ids there, and then its own.
    prompt_logprobs: list[dict[int, float] | None] | None = None  # the first token has None


@dataclass(frozen=True)
class Piece:
    """One step of a streamed reply. `text` is empty while a character or stop string is incomplete."""

    text: str
    token_ids: list[int]
    reply: Reply | None = None  # on the last piece
    logprobs: list[dict[int, float]] | None = None  # as in `Reply`, for `token_ids`
    token_logprobs: list[float] | None = None
