"""The bodies of the requests that generate text."""

from dataclasses import fields
from typing import Any, Literal

from pydantic import Field, create_model, model_validator

from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import MAX_CHOICES, MAX_TOP_LOGPROBS
from fastdeploy_vl.protocol.requests import Body, ModelRequest


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding alone, and never sent


class TextPart(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"]
    content: str | list[TextPart]

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


_SAMPLING: dict[str, Any] = {
    each.name: (about["kind"] | None, Field(each.default, description=about["text"], **about["bounds"]))
    for each in fields(SamplingParams)
    for about in [each.metadata]
}
_Sampling: Any = create_model("Sampling", __base__=ModelRequest, **_SAMPLING)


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

    def _params(self, **own: Any) -> SamplingParams:
        values = {option.name: getattr(self, option.name) for option in fields(SamplingParams)} | own
        if self.stream and values["prompt_logprobs"] is not None:
            raise ApiError(400, "a prompt's logprobs cannot be streamed", param="stream")
        values["prediction"] = self.prediction and self.prediction.text()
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
    def _unlimited(cls, values: Any) -> Any:
        return (
            values | {"max_tokens": 2**31}
            if isinstance(values, dict) and values.get("max_tokens", 0) is None
            else values
        )

    def params(self) -> SamplingParams:
        if not (self.max_tokens or self.echo):
            raise ApiError(400, "max_tokens must be at least 1, unless echo is true", param="max_tokens")
        asked = [
            count
            for count in (self.prompt_logprobs, self.logprobs if self.echo else None)
            if count is not None
        ]
        return self._params(max_tokens=self.max_tokens or 1, prompt_logprobs=max(asked, default=None))
