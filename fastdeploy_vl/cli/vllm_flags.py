"""Lets `serve` and `batch` take the command lines that were written for vLLM."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from typer.core import TyperCommand

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief

_ValueTest: TypeAlias = Callable[[str], bool]


def _any_value(value: str) -> bool:
    """Accepts every value but an empty one."""
    return bool(value)


def _one_of(*values: str) -> _ValueTest:
    return lambda value: value in values


def _overrides_only_architectures(value: str) -> bool:
    return _json_object("--hf-overrides", value).keys() <= {"architectures"}


def _is_built_in_template(path: str) -> bool:
    """Recognizes the file that vLLM needs for a format that we have built in."""
    return os.path.basename(path) == "template_deepseek_vl2.jinja"


# Neither engine has these, and they change no answer. A checkpoint's own code never runs.
_IGNORED_SWITCHES = re.compile(
    "--(no-)?(trust-remote-code|async-scheduling|enforce-eager|enable-lora|enable-tower-connector-lora"
    "|enable-mm-embeds|enable-request-id-headers|enable-prompt-tokens-details|disable-mm-preprocessor-cache"
    "|(en|dis)able-log-requests|disable-log-stats|disable-uvicorn-access-log|skip-mm-profiling)"
)
# Each of these is dropped if its value passes the test, since it then changes no answer either.
_IGNORED_OPTIONS: dict[str, _ValueTest] = {
    "--max-lora-rank": _any_value,
    "--max-loras": _any_value,
    "--max-cpu-loras": _any_value,
    "--uvicorn-log-level": _any_value,
    "--mm-processor-cache-gb": _any_value,
    "--mm-processor-cache-type": _any_value,
    "--mm-encoder-tp-mode": _any_value,
    "--chat-template-content-format": _any_value,
    "--compilation-config": _any_value,
    "--tokenizer-mode": _one_of("auto"),
    "--load-format": _one_of("auto"),
    "--kv-cache-dtype": _one_of("auto"),
    "--lora-dtype": _one_of("auto"),
    "--task": _one_of("auto", "generate"),
    "--runner": _one_of("auto", "generate"),
    "--distributed-executor-backend": _one_of("mp", "uni"),
    "--generation-config": _one_of("auto", "vllm"),
    "--max-model-len": _one_of("-1", "auto"),
    "--hf-overrides": _overrides_only_architectures,
    # vLLM needs this class for DeepSeek-OCR's rule against repeats, which any request can have here.
    "--logits-processors": _one_of("vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor"),
    "--chat-template": _is_built_in_template,
}
# FastDeploy has these switches and options, and the embedded engine has no use for them.
_SWITCHES_IGNORED_BY_EMBEDDED = (
    "--enable-chunked-prefill",
    "--no-enable-chunked-prefill",
    "--enable-logprob",
    "--disable-custom-all-reduce",
)
_OPTIONS_IGNORED_BY_EMBEDDED: dict[str, _ValueTest] = {
    "--tensor-parallel-size": _one_of("1"),
    "--data-parallel-size": _one_of("1"),
    "--swap-space": _any_value,
    "--max-logprobs": _any_value,
    "--block-size": _any_value,
    "--seed": _one_of("0"),
}
# vLLM takes several values after one of these flags, where Typer needs the flag before each.
_LIST_OPTIONS = (
    "--lora-modules",
    "--served-model-name",
    "--api-key",
    "--allowed-media-domains",
    "--allowed-origins",
)
_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_LENGTH_UNITS = {"k": 1000, "K": 1024}
_MEDIA_LIMIT = "--limit-mm-per-prompt"


class VllmCommand(TyperCommand):
    """A command that translates vLLM's flags before Typer parses them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        argument_count = sum(parameter.param_type_name == "argument" for parameter in self.params)
        arguments_come_first = not any(word.startswith("-") for word in args[:argument_count])
        allow_lists = len(args) > argument_count and arguments_come_first
        return super().parse_args(ctx, _translate(args, allow_lists=allow_lists))


def _translate(words: Sequence[str], *, allow_lists: bool) -> list[str]:
    """Rewrites a command line in our spelling, without the flags that we ignore.

    `allow_lists` lets a flag have several values, which is safe if no positional argument can follow them.
    """
    remaining = deque(words)
    translated: list[str] = []
    while remaining:
        word = remaining.popleft()
        if word == "--":
            return [*translated, word, *remaining]
        name, equals_sign, joined_value = word.partition("=")
        name = _canonical_name(name)
        if _IGNORED_SWITCHES.fullmatch(name):
            continue
        has_value = bool(equals_sign or remaining)
        if not (has_value and _needs_translation(name)):
            translated.append(name + equals_sign + joined_value)
            continue

        value = joined_value if equals_sign else remaining.popleft()
        translated += _translate_option(name, value)
        if allow_lists and name in _LIST_OPTIONS:
            while remaining and not remaining[0].startswith("-"):
                translated.append(f"{name}={remaining.popleft()}")
    return translated


def _canonical_name(name: str) -> str:
    """Returns a flag's long name, with hyphens for underscores. Any other word stays as it is."""
    if name.startswith("--"):
        return name.replace("_", "-")
    return _SHORT_FLAGS.get(name, name)


def _needs_translation(name: str) -> bool:
    return name in (*_IGNORED_OPTIONS, *_LIST_OPTIONS, "--dtype") or name.startswith(_MEDIA_LIMIT)


def _translate_option(name: str, value: str) -> list[str]:
    """Returns the option as the one word `name=value`, or no word if we ignore it."""
    if name.startswith(_MEDIA_LIMIT):
        modality = name.partition(".")[2]
        count = _image_limit(modality, value)
        if count is None:
            return []
        return [f"{_MEDIA_LIMIT}={json.dumps({'image': count})}"]

    if name == "--max-model-len":
        value = _expand_length(value)
    elif name == "--dtype":
        value = _DTYPE_ALIASES.get(value, value)
    if name in _IGNORED_OPTIONS and _IGNORED_OPTIONS[name](value):
        return []
    return [f"{name}={value}"]


def _expand_length(text: str) -> str:
    """Writes out a length such as `8k` or `8K`. Any other text stays as it is."""
    match = re.fullmatch(r"(\d+)([kK])", text)
    if not match:
        return text
    number, unit = match.groups()
    return str(int(number) * _LENGTH_UNITS[unit])


def _image_limit(modality: str, text: str) -> int | None:
    """Returns the number of images that `--limit-mm-per-prompt` allows, or None if it is for other media.

    The text is JSON, or pairs such as `image=1,video=0`. It is a number if the flag names a modality, as
    `--limit-mm-per-prompt.image` does.
    """
    error = InputError(f'{_MEDIA_LIMIT} takes a limit such as {{"image": 2}}, not {brief(text)}')
    if text.startswith("{"):
        count = _json_object(_MEDIA_LIMIT, text).get("image")
        if isinstance(count, dict):
            count = count.get("count")
    elif modality:
        count = _parse_pairs(f"{modality}={text}").get("image")
    elif "=" in text:
        count = _parse_pairs(text).get("image")
    else:
        raise error

    if count is None:
        return None
    if not str(count).isdecimal():
        raise error
    return int(count)


def _parse_pairs(text: str) -> dict[str, str]:
    """Parses `key=value,key=value`."""
    pairs = {}
    for pair in text.split(","):
        key, _, value = pair.partition("=")
        pairs[key] = value
    return pairs


def split_for_embedded_engine(words: Sequence[str]) -> tuple[dict[str, int], list[str]]:
    """Sorts the flags that are not ours.

    Returns the limits that they set, and the flags that only FastDeploy can follow.
    """
    remaining = deque(words)
    limits = {}
    fastdeploy_only = []
    while remaining:
        word = remaining.popleft()
        name, equals_sign, joined_value = word.partition("=")
        has_value = bool(equals_sign or remaining)
        if name == _MEDIA_LIMIT and equals_sign:
            limits["max_images"] = json.loads(joined_value)["image"]
        elif name in _OPTIONS_IGNORED_BY_EMBEDDED and has_value:
            value = joined_value if equals_sign else remaining.popleft()
            can_ignore = _OPTIONS_IGNORED_BY_EMBEDDED[name]
            if not can_ignore(value):
                fastdeploy_only.append(f"{name} {value}")
        elif name not in _SWITCHES_IGNORED_BY_EMBEDDED:
            fastdeploy_only.append(word)
    return limits, fastdeploy_only


def _json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{flag} takes a JSON object, not {brief(text)}") from None
