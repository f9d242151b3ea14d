"""The body of a chat completion request."""

from dataclasses import fields
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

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


class TextPart(_Body):
    type: Literal["text"]
    text: str


class Prediction(_Body):
    type: Literal["content"]
    content: str | list[TextPart]

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


_SAMPLING: dict[str, Any] = {
    each.name: (about["kind"] | None, Field(each.default, description=about["text"], **about["bounds"]))
    for each in fields(SamplingParams)
    for about in [each.metadata]
}
_Sampling: Any = create_model("Sampling", __base__=_Body, **_SAMPLING)


class ChatRequest(_Sampling):
    model: str | None = None
    messages: list[dict[str, Any]] = Field(
        min_length=1, examples=[[{"role": "user", "content": "Describe a cat."}]]
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_completion_tokens: int | None = Field(default=None, ge=1, examples=[16])
    stop: Any = Field(default=None, description="A string or a list of them.")
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    prediction: Prediction | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        values = {option.name: getattr(self, option.name) for option in fields(SamplingParams)}
        values["max_tokens"] = self.max_completion_tokens or values["max_tokens"]
        values["logprobs"] = self.top_logprobs if self.logprobs else None
        values["prediction"] = self.prediction and self.prediction.text()
        return SamplingParams(**values)


def parse_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate(asked_fields(load_object(body)))  # type: ignore[no-any-return]
    except ValidationError as failure:
        raise invalid(failure) from None
