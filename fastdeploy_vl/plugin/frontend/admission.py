"""The fate of every field in the body of a chat or completion request."""

import functools
import os
import uuid
from collections.abc import Mapping
from typing import Any

from fastdeploy.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
from fastdeploy.utils import ParameterError
from pydantic import ValidationError

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.params import NO_REPEAT_FIELDS
from fastdeploy_vl.core.validation import brief, whole_number
from fastdeploy_vl.plugin.frontend.exchange import Exchange
from fastdeploy_vl.plugin.installation import ADAPTER_VARIABLE
from fastdeploy_vl.protocol.body import asked_fields, invalid, unsupported
from fastdeploy_vl.protocol.entrance import salted
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import MAX_CHOICES
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.protocol.requests import prompts_in

# FastDeploy's server sees these alone.
FORWARDED = {
    *("model", "stream", "stream_options", "max_streaming_response_tokens", "n", "echo"),
    *("logprobs", "top_logprobs", "temp_scaled_logprobs", "top_p_normalized_logprobs"),
    *("include_logprobs_decode_token", "return_token_ids", "collect_metrics", "trace_context"),
    "disaggregate_info",
}
# Fields that its server would drop or misread, and that go to the processor as they are.
ADDED = {
    *("mm_processor_kwargs", "response_format", "logit_bias", "ignore_eos", "skip_special_tokens"),
    *("structured_outputs", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("cache_salt", "lora_path", "seed"),
}
# These models neither reason, draft nor take videos, and we hash the images ourselves.
IDLE = {"reasoning_effort", "reasoning_max_tokens", "include_draft_logprobs", "video_fps", "mm_hashes"}
# `suffix` sets FastDeploy's inner fields. The profile run leaves no room for a whole prompt's logits.
REFUSED = {"tools", "structural_tag", "suffix", "best_of", "prompt_logprobs"}


def admit_body(
    values: Mapping[str, Any], server: Any, exchange: Exchange, request_id: str, *, chat: bool
) -> dict[str, Any]:
    """The body for FastDeploy. The prompts go into `exchange`, and `server` is the state of its app."""
    fields, client = _typed_fields(values, chat), server.engine_client
    for name in ("cache_salt", "lora_path"):
        if not isinstance(fields.get(name, ""), str):
            raise InputError(f"{name} must be a string, not {brief(fields[name])}")
    fields["model"] = served_name(server, fields.get("model"), fields.get("lora_path"))
    exchange.cache_scope = salted(exchange.cache_scope, fields.get("cache_salt"))
    _check_against_config(fields, client.fd_config)
    exchange.stream = fields.get("stream", False)
    if chat and fields.get("logprobs"):
        fields.setdefault("top_logprobs", 0)  # without which FastDeploy gives none
    _check_logprobs(fields, client)
    body = {name: value for name, value in fields.items() if name in FORWARDED}
    body["request_id"] = _unique_id(values.get("request_id"), request_id)
    choices = whole_number("n", fields.get("n", 1), 1, MAX_CHOICES)
    exchange.choices = choices
    if chat:
        requests = [_without_template(fields) if fields.get("disable_chat_template") else fields]
        body["messages"] = [{"role": "user", "content": ""}]
    else:
        body["prompt"] = prompts = prompts_in(fields.pop("prompt_token_ids", fields["prompt"]), choices)
        requests = [fields | {"prompt": prompt} for prompt in prompts]
    admit = functools.partial(client.data_processor.admit, context=client.max_model_len, exchange=exchange)
    first = admit(requests[0])
    exchange.prompts = [first, *(admit(request, like=first) for request in requests[1:])]
    most = (client.fd_config.limit_mm_per_prompt or {}).get("image")
    if most is not None and any(len(prompt.images) > most for prompt in exchange.prompts):
        raise InputError(f"there are too many images: the limit is {most} (--limit-mm-per-prompt)")
    return body


def served_name(server: Any, model: str | None, lora_path: str | None) -> str:
    """Weights with an adapter in them answer to its name alone, and not to FastDeploy's `default`."""
    if adapter := os.environ.get(ADAPTER_VARIABLE):
        return ServedNames([], [adapter]).resolve(model, lora_path)[0]
    names = ServedNames(
        [server.model_handler.model_name()], any_name=server.model_handler.is_supported_model(model)[0]
    )
    return names.resolve(model, lora_path)[0]


def _typed_fields(values: Mapping[str, Any], chat: bool) -> dict[str, Any]:
    """Those that ask for something, in the types that FastDeploy declares."""
    model = ChatCompletionRequest if chat else CompletionRequest
    asked = {
        name: value
        for name, value in asked_fields(values).items()
        if value is not None and name not in (*IDLE, "prediction")
    }
    for name in asked:
        if name in REFUSED or not (name in model.model_fields or name in ADDED or name in NO_REPEAT_FIELDS):
            raise unsupported(name)
    declared = model.model_fields.keys() - ADDED
    try:
        typed = model.model_validate({name: value for name, value in asked.items() if name in declared})
    except ValidationError as failure:
        raise invalid(failure) from None
    except TypeError:  # its validators compare these before their types are checked
        raise InputError(
            "logprobs and top_logprobs must be numbers, or for chat logprobs a boolean"
        ) from None
    asked.update(typed.model_dump(include=set(asked) - {"messages", "guided_json"}, exclude_unset=True))
    return asked


def _check_against_config(fields: Mapping[str, Any], config: Any) -> None:
    if "disaggregate_info" in fields and config.scheduler_config.splitwise_role == "mixed":
        raise unsupported("disaggregate_info")
    arguments = fields.get("logits_processors_args", {}).keys() - {"logit_bias"}
    if arguments and not config.structured_outputs_config.logits_processors:
        raise InputError(
            "logits_processors_args takes only logit_bias, unless the server has --logits-processors"
        )


def _check_logprobs(fields: Mapping[str, Any], client: Any) -> None:
    """By FastDeploy's rules, which it would apply later and answer with a 500."""
    if fields.get("logprobs", False) is not False and not client.enable_logprob:
        raise ApiError(400, "logprobs need a server that was started with --enable-logprob", param="logprobs")
    try:
        client.valid_parameters({name: fields.get(name) for name in ("logprobs", "top_logprobs")})
    except (ParameterError, ValueError) as error:
        raise ApiError(400, str(error.args[-1]), param="logprobs") from None


def _unique_id(wanted: object, header: str) -> str:
    """FastDeploy routes tokens by id, so two requests that shared one would get each other's."""
    if wanted is None:
        wanted = header
    if not (isinstance(wanted, str) and wanted.isprintable() and len(wanted) <= 200):
        raise InputError(f"request_id must be at most 200 printable characters, not {brief(wanted)}")
    return f"{wanted}-{uuid.uuid4()}"


def _without_template(fields: dict[str, Any]) -> dict[str, Any]:
    match fields["messages"]:
        case [{"content": str(text)}]:
            return fields | {"messages": None, "prompt": text}
    raise InputError("disable_chat_template takes one message, whose content is the prompt as a string")
