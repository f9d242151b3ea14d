"""Reads a request's bytes, and keeps the fields that ask for something."""

import codecs
from collections.abc import Mapping
from typing import Any

import pydantic_core
from pydantic import ValidationError

from fastdeploy_vl.core.params import NO_REPEAT_FIELDS
from fastdeploy_vl.core.validation import brief, depth_exceeds
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import MAX_JSON_COMMAS, MAX_JSON_DEPTH

_MAX_PARAM_LENGTH = 200  # An error repeats at most this many characters of a field's name.

# These fields cannot change an answer.
_IGNORED_FIELDS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "request_id",
    "priority",
    "rid",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
    "guided_decoding_backend",
    "spaces_between_special_tokens",
    "include_reasoning",
    "separate_reasoning",
    "stream_reasoning",
}
# A server may lack these fields of OpenAI, FastDeploy, vLLM and SGLang. The values here ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "documents": ([],),
    "logits_processors": ([],),
    "allowed_token_ids": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "best_of": (1,),
    "length_penalty": (1,),
    "echo": (False,),
    "use_beam_search": (False,),
    "return_hidden_states": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "suffix": ("",),
    "guided_regex": ("",),
    "response_format": ({},),
    "chat_template_kwargs": ({}, {"enable_thinking": False}, {"add_generation_prompt": True}),
}
_SGLANG_NAMES = {
    "regex": "guided_regex",
    "ebnf": "guided_grammar",
    "no_stop_trim": "include_stop_str_in_output",
}


def load_object(body: bytes) -> dict[str, Any]:
    """Parses a body as a JSON object, within the limits on its values and its depth."""
    if body.count(b",") > MAX_JSON_COMMAS:
        raise ApiError(400, f"the body has too many values: the limit is {MAX_JSON_COMMAS:,} commas")
    too_deep = ApiError(400, f"the body is nested too deeply: the limit is {MAX_JSON_DEPTH} levels")
    try:
        values = pydantic_core.from_json(
            body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        if "recursion" in str(error):
            raise too_deep from None
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if depth_exceeds(values, MAX_JSON_DEPTH):
        raise too_deep
    if not isinstance(values, dict):
        raise ApiError(400, f"the body must be a JSON object, not {brief(values)}")
    return values


def asked_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the fields that ask for nothing, and gives SGLang's and vLLM's own fields our names."""
    asked = {}
    for name, value in values.items():
        if name not in _IGNORED_FIELDS and value not in _NEUTRAL_VALUES.get(name, ()):
            asked[name] = value

    for theirs, ours in _SGLANG_NAMES.items():
        value = asked.pop(theirs, None)
        if not value:
            continue
        if asked.get(ours):
            raise ApiError(400, f"a request takes only one of {theirs} and {ours}", param=theirs)
        asked[ours] = value

    vllm_xargs = asked.pop("vllm_xargs", None)
    for name, value in _extra_arguments(vllm_xargs).items():
        if asked.get(name) is not None:
            raise ApiError(400, f"give {name} once: by itself, or within vllm_xargs", param=name)
        asked[name] = value
    return asked


def _extra_arguments(vllm_xargs: object) -> dict[str, Any]:
    """Returns the fields within `vllm_xargs`.

    vLLM passes these to its logits processors. We have the one that it ships for DeepSeek-OCR.
    """
    if vllm_xargs is None:
        return {}
    if not isinstance(vllm_xargs, dict):
        raise ApiError(400, f"vllm_xargs must be an object, not {brief(vllm_xargs)}", param="vllm_xargs")
    for name in vllm_xargs:
        if name not in NO_REPEAT_FIELDS:
            raise unsupported(f"vllm_xargs.{name}")
    return {name: value for name, value in vllm_xargs.items() if value is not None}


def unsupported(field: str) -> ApiError:
    """Returns the error for a field that the server does not have."""
    param = field[:_MAX_PARAM_LENGTH]
    return ApiError(400, f"{brief(field)} is not supported", "unsupported_parameter", param)


def invalid(failure: ValidationError) -> ApiError:
    """Returns the error for the first field that pydantic has rejected."""
    first = failure.errors()[0]
    field = ".".join(map(str, first["loc"]))[:_MAX_PARAM_LENGTH]
    if first["type"] == "extra_forbidden":
        return unsupported(field)
    if not field:
        return ApiError(400, f"the body: {first['msg']}")
    message = f"{field}: {first['msg']}"
    if first["type"] != "missing":
        message += f" (got {brief(first['input'])})"
    return ApiError(400, message, param=field)


def too_large(max_bytes: int) -> ApiError:
    return ApiError(413, f"the body is too large: the limit is {max_bytes:,} bytes (--max-body-bytes)")
