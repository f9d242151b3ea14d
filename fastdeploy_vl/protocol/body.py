"""From a request's bytes to the fields that ask for something."""

from collections.abc import Mapping
from typing import Any

import pydantic_core
from pydantic import ValidationError

from fastdeploy_vl.core.validation import brief, depth_exceeds
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import MAX_JSON_COMMAS, MAX_JSON_DEPTH

# These cannot change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
}
# Fields of OpenAI, FastDeploy and vLLM that a server may lack, with the values that ask for nothing.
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
    return {k: v for k, v in values.items() if k not in _IGNORED and v not in _NEUTRAL.get(k, ())}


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
