"""The body of a chat completion request."""

from dataclasses import replace
from typing import Annotated, Any

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fastdeploy_vl.params import SamplingParams
from fastdeploy_vl.server.errors import ApiError
from fastdeploy_vl.server.limits import MAX_CHOICES, MAX_JSON_COMMAS, MAX_JSON_DEPTH, MAX_TOP_LOGPROBS
from fastdeploy_vl.validation import brief, depth_exceeds

# These cannot change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls", "prediction"),
}
# Fields of OpenAI, FastDeploy and vLLM that we lack, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "best_of": (1,),
    "min_tokens": (0,),
    "echo": (False,),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template_kwargs": ({},),
    "bad_words": ([],),
}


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
    values = _load_json(body)
    if not isinstance(values, dict):
        raise ApiError(400, f"the body must be a JSON object, not {brief(values)}")
    asked = {k: v for k, v in values.items() if k not in _IGNORED and v not in _NEUTRAL.get(k, ())}
    try:
        return ChatRequest.model_validate(asked)
    except ValidationError as failure:
        first = failure.errors()[0]
        field = ".".join(map(str, first["loc"]))[:200]
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"{brief(field)} is not supported", "unsupported_parameter", field) from None
        got = "" if first["type"] == "missing" else f" (got {brief(first['input'])})"
        raise ApiError(400, f"{field}: {first['msg']}{got}", param=field) from None


def _load_json(body: bytes) -> Any:
    if body.count(b",") > MAX_JSON_COMMAS:
        raise ApiError(400, f"the body has too many values: the limit is {MAX_JSON_COMMAS:,} commas")
    too_deep = ApiError(400, f"the body is nested too deeply: the limit is {MAX_JSON_DEPTH} levels")
    try:
        values = pydantic_core.from_json(
            body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        if "recursion" in str(error):
            raise too_deep from None
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if depth_exceeds(values, MAX_JSON_DEPTH):
        raise too_deep
    return values
