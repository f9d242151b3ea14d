"""Lets `serve` and `batch` take the command lines that were written for vLLM."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from typer.core import TyperCommand

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief

# Neither engine has these, and they change no answer. A checkpoint's own code never runs.
_IDLE_SWITCHES = re.compile(
    "--(no-)?(trust-remote-code|async-scheduling|enforce-eager|enable-lora|enable-tower-connector-lora"
    "|enable-mm-embeds|enable-request-id-headers|enable-prompt-tokens-details|disable-mm-preprocessor-cache"
    "|(en|dis)able-log-requests|disable-log-stats|disable-uvicorn-access-log|skip-mm-profiling)"
)
_IDLE_OPTIONS: dict[str, Callable[[str], bool]] = {  # each with the values for which it is
    **dict.fromkeys(("--max-lora-rank", "--max-loras", "--max-cpu-loras", "--uvicorn-log-level"), bool),
    **dict.fromkeys(("--mm-processor-cache-gb", "--mm-processor-cache-type", "--mm-encoder-tp-mode"), bool),
    **dict.fromkeys(("--chat-template-content-format", "--compilation-config"), bool),
    **dict.fromkeys(("--tokenizer-mode", "--load-format", "--kv-cache-dtype", "--lora-dtype"), "auto".__eq__),
    **dict.fromkeys(("--task", "--runner"), ("auto", "generate").__contains__),
    "--distributed-executor-backend": ("mp", "uni").__contains__,
    "--generation-config": ("auto", "vllm").__contains__,
    "--max-model-len": ("-1", "auto").__contains__,
    "--hf-overrides": lambda value: _json_object("--hf-overrides", value).keys() <= {"architectures"},
    # vLLM needs this class for DeepSeek-OCR's rule against repeats, which any request can have here.
    "--logits-processors": "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor".__eq__,
    # vLLM needs this file for a format that we have built in.
    "--chat-template": lambda value: os.path.basename(value) == "template_deepseek_vl2.jinja",
}
# FastDeploy has these, and the embedded engine has no use for them.
_EMBEDDED_SWITCHES = (
    "--enable-chunked-prefill",
    "--no-enable-chunked-prefill",
    "--enable-logprob",
    "--disable-custom-all-reduce",
)
_EMBEDDED_OPTIONS: dict[str, Callable[[str], bool]] = {
    **dict.fromkeys(("--tensor-parallel-size", "--data-parallel-size"), "1".__eq__),
    **dict.fromkeys(("--swap-space", "--max-logprobs", "--block-size"), bool),
    "--seed": "0".__eq__,
}
_LISTS = (
    "--lora-modules",
    "--served-model-name",
    "--api-key",
    "--allowed-media-domains",
    "--allowed-origins",
)
_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
}
_DTYPES = {"half": "float16", "float": "float32"}
_MEDIA_LIMIT = "--limit-mm-per-prompt"


class VllmCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        positionals = sum(parameter.param_type_name == "argument" for parameter in self.params)
        lists = len(args) > positionals and not any(word.startswith("-") for word in args[:positionals])
        return super().parse_args(ctx, _in_our_spelling(args, lists=lists))


def _in_our_spelling(words: Sequence[str], *, lists: bool) -> list[str]:
    """With `lists` a flag may have several values, since no argument can follow them."""
    left, ours = list(words)[::-1], list[str]()
    while left:
        if (word := left.pop()) == "--":
            return [*ours, word, *left[::-1]]
        name, joined, value = word.partition("=")
        name = name.replace("_", "-") if name.startswith("--") else _SHORT.get(name, name)
        if _IDLE_SWITCHES.fullmatch(name):
            continue
        known = name in (*_IDLE_OPTIONS, *_LISTS, "--dtype") or name.startswith(_MEDIA_LIMIT)
        if not known or not (joined or left):
            ours.append(name + joined + value)
            continue
        values = [value if joined else left.pop()]
        while lists and name in _LISTS and left and not left[-1].startswith("-"):
            values.append(left.pop())
        if name.startswith(_MEDIA_LIMIT):
            name, values = _MEDIA_LIMIT, _image_limit(name.partition(".")[2], values[0])
        elif name == "--max-model-len" and (short := re.fullmatch(r"(\d+)([kK])", values[0])):
            values = [str(int(short[1]) * (1000 if short[2] == "k" else 1024))]
        elif name == "--dtype":
            values = [_DTYPES.get(values[0], values[0])]
        if not (name in _IDLE_OPTIONS and _IDLE_OPTIONS[name](values[0])):
            ours += (f"{name}={value}" for value in values)
    return ours


def _image_limit(kind: str, text: str) -> list[str]:
    """As JSON, from that or `image=1`, or with `kind` from a number. Empty if it is for other media."""
    if text.startswith("{"):
        count = _json_object(_MEDIA_LIMIT, text).get("image")
        count = count.get("count") if isinstance(count, dict) else count
    else:
        count = dict(
            pair.partition("=")[::2] for pair in (f"{kind}={text}" if kind else text).split(",")
        ).get("image")
    if not (count is None or str(count).isdecimal()) or not (kind or "=" in text or text.startswith("{")):
        raise InputError(f'{_MEDIA_LIMIT} takes a limit such as {{"image": 2}}, not {brief(text)}')
    return [] if count is None else [json.dumps({"image": int(count)})]


def for_embedded(words: Sequence[str]) -> tuple[dict[str, int], list[str]]:
    """Of the flags that are not ours: the limits that they set, and those that only FastDeploy can follow."""
    left, limits, foreign = list(words)[::-1], {}, list[str]()
    while left:
        name, joined, value = (word := left.pop()).partition("=")
        if name == _MEDIA_LIMIT and joined:
            limits["max_images"] = json.loads(value)["image"]
        elif name in _EMBEDDED_OPTIONS and (joined or left):
            value = value if joined else left.pop()
            foreign += [] if _EMBEDDED_OPTIONS[name](value) else [f"{name} {value}"]
        elif name not in _EMBEDDED_SWITCHES:
            foreign.append(word)
    return limits, foreign


def _json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{flag} takes a JSON object, not {brief(text)}") from None
