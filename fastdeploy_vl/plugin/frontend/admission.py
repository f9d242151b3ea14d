"""Checks every field of a chat or completion request, and decides where it goes."""

import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from fastdeploy.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
from fastdeploy.utils import ParameterError
from pydantic import ValidationError

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.params import NO_REPEAT_FIELDS
from fastdeploy_vl.core.validation import brief, whole_number
from fastdeploy_vl.plugin.frontend.exchange import Admitted, Exchange
from fastdeploy_vl.plugin.installation import ADAPTER_VARIABLE
from fastdeploy_vl.protocol.body import asked_fields, invalid, unsupported
from fastdeploy_vl.protocol.entrance import salted_scope
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import MAX_CHOICES
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.protocol.requests import prompts_in

# FastDeploy's server sees only these fields.
FORWARDED = {
    "model",
    "stream",
    "stream_options",
    "max_streaming_response_tokens",
    "n",
    "echo",
    "logprobs",
    "top_logprobs",
    "temp_scaled_logprobs",
    "top_p_normalized_logprobs",
    "include_logprobs_decode_token",
    "return_token_ids",
    "collect_metrics",
    "trace_context",
    "disaggregate_info",
}
# Its server would drop or misread these fields, so they go to the processor as they are.
ADDED = {
    "mm_processor_kwargs",
    "response_format",
    "logit_bias",
    "ignore_eos",
    "skip_special_tokens",
    "structured_outputs",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "cache_salt",
    "lora_path",
    "seed",
}
# These have no effect: the models neither reason, draft nor take videos, and we hash the images ourselves.
IGNORED = {"reasoning_effort", "reasoning_max_tokens", "include_draft_logprobs", "video_fps", "mm_hashes"}
# A request with one of these fields is rejected. `suffix` would set FastDeploy's inner fields.
# `prompt_logprobs` needs a whole prompt's logits, for which the worker's memory profiling leaves no room.
REFUSED = {"tools", "structural_tag", "suffix", "best_of", "prompt_logprobs"}

_MAX_REQUEST_ID_CHARACTERS = 200


def admit_body(
    values: Mapping[str, Any], server: Any, exchange: Exchange, request_id: str, *, chat: bool
) -> dict[str, Any]:
    """Checks a request, puts its prompts into `exchange`, and returns the body for FastDeploy.

    `server` is the state of FastDeploy's app.
    """
    fields = _typed_fields(values, chat)
    client = server.engine_client
    for name in ("cache_salt", "lora_path"):
        if not isinstance(fields.get(name, ""), str):
            raise InputError(f"{name} must be a string, not {brief(fields[name])}")
    fields["model"] = served_name(server, fields.get("model"), fields.get("lora_path"))
    exchange.cache_scope = salted_scope(exchange.cache_scope, fields.get("cache_salt"))
    _check_against_config(fields, client.fd_config)
    exchange.stream = fields.get("stream", False)
    if chat and fields.get("logprobs"):
        fields.setdefault("top_logprobs", 0)  # Without this field FastDeploy gives no logprobs.
    _check_logprobs(fields, client)

    body = {name: value for name, value in fields.items() if name in FORWARDED}
    body["request_id"] = _unique_id(values.get("request_id"), request_id)
    exchange.choices = whole_number("n", fields.get("n", 1), 1, MAX_CHOICES)
    if chat:
        if fields.get("disable_chat_template"):
            fields = _without_template(fields)
        requests = [fields]
        # This is a placeholder. The processor takes the real prompt from the exchange.
        body["messages"] = [{"role": "user", "content": ""}]
    else:
        sent_prompts = fields.pop("prompt_token_ids", fields["prompt"])
        prompts = prompts_in(sent_prompts, exchange.choices)
        requests = [fields | {"prompt": prompt} for prompt in prompts]
        body["prompt"] = prompts
    exchange.prompts = _admit_prompts(requests, client, exchange)
    _check_image_count(exchange.prompts, client.fd_config)
    return body


def served_name(server: Any, model: str | None, lora_path: str | None) -> str:
    """Returns the model's name for the reply, or raises if this server has no such model."""
    adapter = os.environ.get(ADAPTER_VARIABLE)
    if adapter:
        # Weights with an adapter in them answer to its name alone, and not to FastDeploy's `default`.
        names = ServedNames([], [adapter])
    else:
        base_name = server.model_handler.model_name()
        is_supported = server.model_handler.is_supported_model(model)[0]
        names = ServedNames([base_name], any_name=is_supported)
    name, _adapter = names.resolve(model, lora_path)
    return name


def _typed_fields(values: Mapping[str, Any], chat: bool) -> dict[str, Any]:
    """Returns the fields that ask for something, in the types that FastDeploy declares."""
    request_class = ChatCompletionRequest if chat else CompletionRequest
    asked = {
        name: value
        for name, value in asked_fields(values).items()
        if value is not None and name not in IGNORED and name != "prediction"
    }
    for name in asked:
        is_known = name in request_class.model_fields or name in ADDED or name in NO_REPEAT_FIELDS
        if name in REFUSED or not is_known:
            raise unsupported(name)

    declared_names = request_class.model_fields.keys() - ADDED
    declared = {name: value for name, value in asked.items() if name in declared_names}
    try:
        typed = request_class.model_validate(declared)
    except ValidationError as failure:
        raise invalid(failure) from None
    except TypeError:  # FastDeploy's validators compare these fields before their types are checked.
        raise InputError(
            "logprobs and top_logprobs must be numbers, or for chat logprobs a boolean"
        ) from None
    converted_names = set(asked) - {"messages", "guided_json"}
    asked.update(typed.model_dump(include=converted_names, exclude_unset=True))
    return asked


def _admit_prompts(requests: Sequence[Mapping[str, Any]], client: Any, exchange: Exchange) -> list[Admitted]:
    """Admits requests that differ only in their prompts. They all share the first one's compiled rules."""
    processor = client.data_processor
    context = client.max_model_len
    first = processor.admit(requests[0], context=context, exchange=exchange)
    admitted = [first]
    for request in requests[1:]:
        admitted.append(processor.admit(request, context=context, exchange=exchange, like=first))
    return admitted


def _check_image_count(prompts: Sequence[Admitted], config: Any) -> None:
    limits = config.limit_mm_per_prompt or {}
    max_images = limits.get("image")
    if max_images is not None and any(len(prompt.images) > max_images for prompt in prompts):
        raise InputError(f"there are too many images: the limit is {max_images} (--limit-mm-per-prompt)")


def _check_against_config(fields: Mapping[str, Any], config: Any) -> None:
    """Rejects the fields that this server was not started for."""
    if "disaggregate_info" in fields and config.scheduler_config.splitwise_role == "mixed":
        raise unsupported("disaggregate_info")
    other_arguments = fields.get("logits_processors_args", {}).keys() - {"logit_bias"}
    if other_arguments and not config.structured_outputs_config.logits_processors:
        raise InputError(
            "logits_processors_args takes only logit_bias, unless the server has --logits-processors"
        )


def _check_logprobs(fields: Mapping[str, Any], client: Any) -> None:
    """Applies FastDeploy's rules for logprobs now. It would apply them later, and answer with a 500."""
    wants_logprobs = fields.get("logprobs", False) is not False  # A completion asks for them with 0 too.
    if wants_logprobs and not client.enable_logprob:
        raise ApiError(400, "logprobs need a server that was started with --enable-logprob", param="logprobs")
    try:
        client.valid_parameters({name: fields.get(name) for name in ("logprobs", "top_logprobs")})
    except (ParameterError, ValueError) as error:
        raise ApiError(400, str(error.args[-1]), param="logprobs") from None


def _unique_id(from_body: object, from_header: str) -> str:
    """Makes the client's request id unique.

    FastDeploy routes tokens by id, so two requests that shared one would get each other's.
    """
    wanted = from_header if from_body is None else from_body
    if not (isinstance(wanted, str) and wanted.isprintable() and len(wanted) <= _MAX_REQUEST_ID_CHARACTERS):
        raise InputError(
            f"request_id must be at most {_MAX_REQUEST_ID_CHARACTERS} printable characters, "
            f"not {brief(wanted)}"
        )
    return f"{wanted}-{uuid.uuid4()}"


def _without_template(fields: dict[str, Any]) -> dict[str, Any]:
    """Turns a chat's only message into a plain prompt."""
    match fields["messages"]:
        case [{"content": str(text)}]:
            return fields | {"messages": None, "prompt": text}
    raise InputError("disable_chat_template takes one message, whose content is the prompt as a string")
