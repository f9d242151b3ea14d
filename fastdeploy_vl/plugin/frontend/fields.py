"""Checks what a request's fields ask of its reply, before any reaches a worker. Imports no FastDeploy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastdeploy_vl.core.constraints import CONSTRAINT_FIELDS
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.params import NO_REPEAT_FIELDS, SamplingParams
from fastdeploy_vl.core.validation import listed, whole_number
from fastdeploy_vl.decoding.rules import ReplyRules
from fastdeploy_vl.inputs.processor import Processor

_MIN_TOP_P = 1e-5  # FastDeploy uses this for greedy decoding too.
_SEED_COUNT = 922_337_203_685_477_581  # FastDeploy takes only the seeds from 0 up to this.
_FOR_THE_SAMPLER = ("temperature", "top_p", "top_k", "min_p", "seed")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_FOR_THE_TEXT = ("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "skip_special_tokens")
_FOR_THE_LOGITS = ("min_tokens", "bad_words", "logit_bias", *CONSTRAINT_FIELDS, *NO_REPEAT_FIELDS)


def sampling_fields(fields: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Gives the fields that FastDeploy's sampler applies, within what its kernels take."""
    params = _params(fields, *_FOR_THE_SAMPLER, *_PENALTIES)
    values = {name: getattr(params, name) for name in _PENALTIES}
    temperature = params.effective_temperature(fields.get("n", 1))
    if not temperature:
        # Top-k keeps all of the tokens that tie, so top-p is needed to take the same one every time.
        return values | {"temperature": 1.0, "top_p": _MIN_TOP_P, "top_k": 1, "min_p": 0.0}
    if params.seed is not None:
        values["seed"] = params.seed % _SEED_COUNT
    top_k = params.top_k or 0
    if not 0 < top_k < vocab_size:
        top_k = 0  # This keeps every token.
    return values | {
        "temperature": temperature,
        "top_p": max(params.top_p or 1.0, _MIN_TOP_P),
        "top_k": top_k,
        "min_p": params.min_p or 0.0,
    }


def reply_length(fields: Mapping[str, Any], room: int) -> int:
    """Gives the most tokens that the reply may have. `room` is what the prompt leaves of the context."""
    names = "max_completion_tokens", "max_tokens", "response_max_tokens"
    asked = {name: whole_number(name, fields[name], 1) for name in names if name in fields}
    if "max_completion_tokens" in asked:
        asked.pop("max_tokens", None)
    return min([room, *asked.values()])


def reply_rules(fields: Mapping[str, Any], processor: Processor[Any], vocab_size: int) -> ReplyRules:
    """Gives the rules that we apply. FastDeploy's own ways of doing so are wrong, or can stop its worker."""
    fields = dict(fields)
    bias = fields.get("logits_processors_args", {}).get("logit_bias")
    if bias:
        if fields.get("logit_bias"):
            raise InputError("give logit_bias once: by itself, or among logits_processors_args")
        fields["logit_bias"] = bias
    if fields.get("guided_json_object"):
        fields["structured_outputs"] = {"json_object": True}
    params = _params(fields, *_FOR_THE_TEXT, *_FOR_THE_LOGITS)
    banned = token_ids("bad_words_token_ids", fields.get("bad_words_token_ids", ()), vocab_size)
    rules = ReplyRules.of(params, processor, vocab_size)
    return replace(rules, banned_ids=sorted(set(banned)))


def token_ids(name: str, ids: object, vocab_size: int) -> list[int]:
    """Checks the ids, since one outside the vocabulary would take the worker down."""
    return [whole_number(f"each of {name}", token, 0, vocab_size - 1) for token in listed(name, ids)]


def _params(fields: Mapping[str, Any], *names: str) -> SamplingParams:
    return SamplingParams(**{name: fields[name] for name in names if name in fields})
