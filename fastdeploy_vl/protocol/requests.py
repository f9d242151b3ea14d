"""Defines the bodies that both servers read in the same way."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import boolean
from fastdeploy_vl.inputs.messages import Ending
from fastdeploy_vl.protocol.body import asked_fields, invalid, load_object
from fastdeploy_vl.protocol.limits import MAX_PROMPTS

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/image_embeddings"
TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"

BodyT = TypeVar("BodyT", bound="Body")


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Drops the fields that are null. Clients send null for what they leave to the server."""
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def parse(cls: type[BodyT], body: bytes) -> BodyT:
        """Reads and checks a request's bytes. A fault in them raises an `ApiError`."""
        fields = asked_fields(load_object(body))
        try:
            return cls.model_validate(fields)
        except ValidationError as failure:
            raise invalid(failure) from None


class ModelRequest(Body):
    model: str | None = None
    lora_path: str | None = Field(default=None, description="An adapter's name, as SGLang takes it.")


class TokenizeRequest(ModelRequest):
    prompt: str | None = Field(default=None, examples=["Hello"])
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool = Field(default=True, description="Whether a prompt gets the model's BOS.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    return_token_strs: bool = False
    mm_processor_kwargs: dict[str, Any] | None = None


class DetokenizeRequest(ModelRequest):
    tokens: list[int] = Field(examples=[[40, 41]])


class EmbeddingRequest(ModelRequest):
    images: list[str] = Field(min_length=1, description="URLs, as in an image_url part.")
    mm_processor_kwargs: dict[str, Any] | None = None


def ending_of(fields: Mapping[str, Any]) -> Ending:
    """Returns what a request's fields ask to follow its last message."""
    open_reply = fields.get("add_generation_prompt")
    continued = fields.get("continue_final_message")
    if continued is not None and boolean("continue_final_message", continued):
        if open_reply:
            raise InputError("a request takes only one of add_generation_prompt and continue_final_message")
        return Ending.CONTINUED
    if open_reply is None or boolean("add_generation_prompt", open_reply):
        return Ending.REPLY
    return Ending.CLOSED


def prompts_in(prompt: Any, choices: int) -> list[Any]:
    """Returns the prompts in a completion's `prompt`, which is a text, token ids, or a list of either."""
    is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts = [prompt] if is_single else prompt
    if len(prompts) * choices > MAX_PROMPTS:
        raise InputError(
            f"there are too many prompts: with n choices each, the limit is {MAX_PROMPTS} in all"
        )
    return prompts
