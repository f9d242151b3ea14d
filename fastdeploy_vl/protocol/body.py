"""From a request's bytes to the fields that ask for something."""

from collections.abc import Mapping
from typing import Any

import pydantic_core
from pydantic import ValidationError

from fastdeploy_vl.core.params import NO_REPEAT_FIELDS
from fastdeploy_vl.core.validation import brief, depth_exceeds
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import MAX_JSON_COMMAS, MAX_JSON_DEPTH

# These cannot change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority", "rid"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls", "guided_decoding_backend"),
    *("spaces_between_special_tokens", "include_reasoning", "separate_reasoning", "stream_reasoning"),
}
# Fields of OpenAI, FastDeploy, vLLM and SGLang that a server may lack, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "documents", "logits_processors", "allowed_token_ids"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("echo", "use_beam_search", "return_hidden_states"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    **dict.fromkeys(("suffix", "guided_regex"), ("",)),
    "response_format": ({},),
    "chat_template_kwargs": ({}, {"enable_thinking": False}, {"add_generation_prompt": True}),
}
_SGLANG_NAMES = {
    "regex": "guided_regex",
    "ebnf": "guided_grammar",
    "no_stop_trim": "include_stop_str_in_output",
}


def load_object(body: bytes) -> dict[str, Any]:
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
    if not isinstance(values, dict):
        raise ApiError(400, f"the body must be a JSON object, not {brief(values)}")
    return values


def asked_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    asked = {k: v for k, v in values.items() if k not in _IGNORED and v not in _NEUTRAL.get(k, ())}
    for theirs, ours in _SGLANG_NAMES.items():
        if value := asked.pop(theirs, None):
            if asked.get(ours):
                raise ApiError(400, f"a request takes only one of {theirs} and {ours}", param=theirs)
            asked[ours] = value
    for name, value in _extra_arguments(asked.pop("vllm_xargs", None)).items():
        if asked.get(name) is not None:
            raise ApiError(400, f"give {name} once: by itself, or within vllm_xargs", param=name)
        asked[name] = value
    return asked


def _extra_arguments(vllm_xargs: object) -> dict[str, Any]:
    """vLLM passes these to its logits processors. We have the one that it ships for DeepSeek-OCR."""
    if vllm_xargs is None:
        return {}
    if not isinstance(vllm_xargs, dict):
        raise ApiError(400, f"vllm_xargs must be an object, not {brief(vllm_xargs)}", param="vllm_xargs")
    for name in vllm_xargs:
        if name not in NO_REPEAT_FIELDS:
            raise unsupported(f"vllm_xargs.{name}")
    return {name: value for name, value in vllm_xargs.items() if value is not None}


def unsupported(field: str) -> ApiError:
    return ApiError(400, f"{brief(field)} is not supported", "unsupported_parameter", field[:200])


def invalid(failure: ValidationError) -> ApiError:
    first = failure.errors()[0]
    field = ".".join(map(str, first["loc"]))[:200]
    if first["type"] == "extra_forbidden":
        return unsupported(field)
    got = "" if first["type"] == "missing" or not field else f" (got {brief(first['input'])})"
    return ApiError(400, f"{field or 'the body'}: {first['msg']}{got}", param=field or None)


def too_large(most: int) -> ApiError:
    return ApiError(413, f"the body is too large: the limit is {most:,} bytes (--max-body-bytes)")
