"""What a request's fields ask of its reply, checked before any reaches a worker. Imports no FastDeploy."""

from collections.abc import Mapping
from typing import Any

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.params import MAX_STOP_LENGTH, SamplingParams
from fastdeploy_vl.core.validation import boolean, brief, listed, number, whole_number
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.plugin.guided import guided_grammar
from fastdeploy_vl.plugin.replies import ReplyRules

MAX_BAD_WORDS = 1024

_FOR_THE_SAMPLER = ("temperature", "top_p", "top_k", "min_p", "seed")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_FOR_THE_TEXT = ("stop", "stop_token_ids", "ignore_eos", "skip_special_tokens")


def sampling_fields(fields: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Those that FastDeploy's sampler applies, within what its kernels take."""
    params = _params(fields, *_FOR_THE_SAMPLER, *_PENALTIES)
    values = {name: getattr(params, name) for name in _PENALTIES}
    if not (temperature := params.effective_temperature(fields.get("n", 1))):
        return values | {"temperature": 1.0, "top_p": 1.0, "top_k": 1, "min_p": 0.0}
    return values | {
        "temperature": temperature,
        "top_p": max(params.top_p or 1.0, 1e-5),
        "top_k": params.top_k if 0 < (params.top_k or 0) < vocab_size else 0,
        "min_p": params.min_p or 0.0,
    }


def reply_length(fields: Mapping[str, Any], room: int) -> int:
    """The most tokens, FastDeploy's end token included. `room` is what the prompt leaves of the context."""
    names = "max_completion_tokens", "max_tokens", "response_max_tokens"
    asked = {name: whole_number(name, fields[name], 1) for name in names if name in fields}
    if "max_completion_tokens" in asked:
        asked.pop("max_tokens", None)
    return min([room, *asked.values()])


def reply_rules(fields: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int) -> ReplyRules:
    """Those that we apply, since FastDeploy's own ways of doing so are wrong or can stop its worker."""
    params, (grammar, subject) = _params(fields, *_FOR_THE_TEXT), guided_grammar(fields)
    least = whole_number("min_tokens", fields.get("min_tokens", 0), 0)
    if grammar and (params.ignore_eos or least > 1):
        raise InputError(
            f"{subject}, which decides where the reply ends: leave out ignore_eos and min_tokens"
        )
    words = listed("bad_words", fields.get("bad_words", ()))
    if len(words) > MAX_BAD_WORDS or not all(
        isinstance(word, str) and word.strip() and len(word) <= MAX_STOP_LENGTH for word in words
    ):
        raise InputError(
            f"bad_words takes at most {MAX_BAD_WORDS} words of 1 to {MAX_STOP_LENGTH} characters"
        )
    spellings = [tokenizer.encode(space + word.lstrip()) for word in words for space in ("", " ")]
    banned = set(token_ids("bad_words_token_ids", fields.get("bad_words_token_ids", ()), vocab_size))
    return ReplyRules(
        grammar=grammar,
        grammar_subject=subject,
        stop=list(params.stop or ()),
        stop_token_ids=sorted(set(token_ids("stop_token_ids", params.stop_token_ids, vocab_size))),
        min_tokens=least,
        ignore_eos=params.ignore_eos,
        banned_ids=sorted(banned.union(*(ids for ids in spellings if len(ids) == 1))),
        banned_runs=[ids for ids in spellings if len(ids) > 1],
        logit_bias=_logit_bias(fields, vocab_size),
        skip_special_tokens=params.skip_special_tokens,
        keep_stop=boolean("include_stop_str_in_output", fields.get("include_stop_str_in_output", False)),
    )


def token_ids(name: str, ids: object, vocab_size: int) -> list[int]:
    """One outside the vocabulary would take the worker down."""
    return [whole_number(f"each of {name}", token, 0, vocab_size - 1) for token in listed(name, ids)]


def _params(fields: Mapping[str, Any], *names: str) -> SamplingParams:
    return SamplingParams(**{name: fields[name] for name in names if name in fields})


def _logit_bias(fields: Mapping[str, Any], vocab_size: int) -> list[tuple[int, float]]:
    """OpenAI's field, or the same among FastDeploy's `logits_processors_args`."""
    ours, theirs = fields.get("logit_bias"), fields.get("logits_processors_args", {}).get("logit_bias")
    if ours and theirs:
        raise InputError("give logit_bias once: by itself, or among logits_processors_args")
    biases = ours or theirs or {}
    if not isinstance(biases, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not be {brief(biases)}")
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key for key in biases]
    values = [number("each value of logit_bias", bias, -100, 100) for bias in biases.values()]
    return list(dict(zip(token_ids("logit_bias's keys", keys, vocab_size), values, strict=True)).items())
