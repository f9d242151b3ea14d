"""Defines the bodies of the requests that generate text."""

from dataclasses import fields
from typing import Any, Literal

from pydantic import Field, create_model, model_validator

from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import MAX_CHOICES, MAX_TOP_LOGPROBS
from fastdeploy_vl.protocol.requests import Body, ModelRequest

_UNLIMITED_TOKENS = 2**31  # This is more than any context holds.


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # This only asks for padding, which is never sent.


class TextPart(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"]
    content: str | list[TextPart]

    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


def _sampling_fields() -> dict[str, Any]:
    """Returns a pydantic type and field for each of the `SamplingParams`, by name."""
    definitions = {}
    for option in fields(SamplingParams):
        metadata = option.metadata
        field = Field(option.default, description=metadata["text"], **metadata["bounds"])
        definitions[option.name] = (metadata["kind"] | None, field)
    return definitions


_Sampling: Any = create_model("Sampling", __base__=ModelRequest, **_sampling_fields())


class GenerationRequest(_Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: Any = Field(default=None, description="A string or a list of them.")
    guided_json: dict[str, Any] | str | None = None
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    prediction: Prediction | None = None
    cache_salt: str | None = Field(
        default=None, max_length=1024, description="Only equal salts share a cache."
    )

    def _params(self, **overrides: Any) -> SamplingParams:
        values = {option.name: getattr(self, option.name) for option in fields(SamplingParams)}
        values |= overrides
        if self.stream and values["prompt_logprobs"] is not None:
            raise ApiError(400, "a prompt's logprobs cannot be streamed", param="stream")
        values["prediction"] = self.prediction.text() if self.prediction else None
        return SamplingParams(**values)


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]] = Field(
        min_length=1, examples=[[{"role": "user", "content": "Describe a cat."}]]
    )
    max_completion_tokens: int | None = Field(default=None, ge=1, examples=[16])
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = Field(
        default=False, description="Without effect: the model's format has its own."
    )
    mm_processor_kwargs: dict[str, Any] | None = None

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return self._params(max_tokens=self.max_completion_tokens or self.max_tokens, logprobs=logprobs)


class CompletionRequest(GenerationRequest):
    prompt: str | list[int] | list[str] | list[list[int]] = Field(examples=["A cat is"])
    max_tokens: int = Field(
        default=16, ge=0, description="Null is the rest of the context, and 0 only echoes."
    )
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = Field(default=True, description="Whether a text gets the model's BOS.")

    @model_validator(mode="before")
    @classmethod
    def _allow_null_max_tokens(cls, values: Any) -> Any:
        """Reads a `max_tokens` of null as no limit, whereas a missing one has the default."""
        if isinstance(values, dict) and "max_tokens" in values and values["max_tokens"] is None:
            return values | {"max_tokens": _UNLIMITED_TOKENS}
        return values

    def params(self) -> SamplingParams:
        if not (self.max_tokens or self.echo):
            raise ApiError(400, "max_tokens must be at least 1, unless echo is true", param="max_tokens")
        prompt_logprobs = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            # An echoed prompt's tokens get logprobs too.
            prompt_logprobs = max(prompt_logprobs or 0, self.logprobs)
        return self._params(max_tokens=self.max_tokens or 1, prompt_logprobs=prompt_logprobs)
