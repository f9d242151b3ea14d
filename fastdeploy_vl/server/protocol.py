"""The body of a chat completion request."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.protocol.body import asked_fields, invalid, load_object
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import MAX_CHOICES, MAX_TOP_LOGPROBS


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Clients send null for what they leave to the server."""
        return {k: v for k, v in values.items() if v is not None} if isinstance(values, dict) else values


class StreamOptions(_Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding alone, and never sent


class ChatRequest(_Body):
    model: str | None = None
    messages: list[dict[str, Any]] = Field(
        min_length=1, examples=[[{"role": "user", "content": "Describe a cat."}]]
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_completion_tokens: int | None = Field(default=None, ge=1, examples=[16])
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1, ge=0)
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[Any, Field(description="A string or a list of them.")] = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    skip_special_tokens: bool | None = None
    response_format: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def params(self) -> list[SamplingParams]:
        """One per choice. The first has the request's seed, and the others count up from it."""
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        values = {name: getattr(self, name) for name in SamplingParams.__dataclass_fields__}
        values["max_tokens"] = self.max_completion_tokens or self.max_tokens
        values["logprobs"] = self.top_logprobs if self.logprobs else None
        seeds = [None if self.seed is None else self.seed + index for index in range(self.n)]
        first = SamplingParams(**values)
        return [replace(first, seed=seed) for seed in seeds]


def parse_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate(asked_fields(load_object(body)))
    except ValidationError as failure:
        raise invalid(failure) from None
