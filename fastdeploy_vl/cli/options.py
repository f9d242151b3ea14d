"""The flags that commands share: the predictor's options, under FastDeploy's names, and sampling."""

import functools
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields
from enum import Enum
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, TypeAlias, cast

import typer

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.protocol.limits import ServerLimits

API_KEY_VARIABLE = "FASTDEPLOY_VL_API_KEY"
Model = Annotated[str, typer.Argument(help="A Hugging Face id or a folder.", show_default=False)]
Output = Annotated[str, typer.Argument(help="The folder to write.", show_default=False)]
Flags: TypeAlias = Mapping[str, tuple[Any, str]]  # by name, each one's type and help
Command: TypeAlias = Callable[..., None]

ENGINE: Flags = {
    "revision": (str, "A branch, tag or commit of a Hugging Face id."),
    "device": (str, "auto, cpu, gpu or gpu:N."),
    "pipeline_parallel_size": (int, "Split the layers over this many GPUs: it adds memory, not speed."),
    "dtype": (str, "auto, float32, bfloat16 or float16."),
    "quantization": (str, "wint8 or wint4: quantize the decoder while loading."),
    "max_model_len": (int, "The context in tokens; by default the model's."),
    "max_num_seqs": (int, "Requests that run at once."),
    "max_num_batched_tokens": (int, "The most tokens in one step."),
    "enable_prefix_caching": (bool, "Reuse the cache for prompts that begin alike."),
    "kv_cache_bytes": (int, "The size of the KV cache."),
    "gpu_memory_utilization": (float, "The share of a GPU's memory that may be used."),
    "num_threads": (int, "By default, the cores that this process may use."),
    "mm_processor_kwargs": (str, "Image options as JSON, such as '{\"do_image_splitting\": false}'."),
}
SAMPLING: Flags = {
    each.name: (each.metadata["kind"], each.metadata["text"])
    for each in fields(SamplingParams)
    if each.metadata["kind"] != dict[str, Any] and not each.name.endswith("logprobs")
}
LIMITS: Flags = {
    "max_body_bytes": (int, f"Of a body, or a download; by default {ServerLimits.max_body_bytes}."),
    "max_images": (int, f"In a request; by default {ServerLimits.max_images}."),
    "max_image_pixels": (int, f"Of an image after resizing; by default {ServerLimits.max_image_pixels}."),
}
SERVED: Flags = {
    "served_model_name": (list[str], "The name to ask for; without it or adapters, any will do."),
    "lora_modules": (list[str], "NAME=PATH: an adapter, which requests pick as their model."),
    "allowed_local_media_path": (str, "Requests may name the files in this folder."),
    "allowed_media_domains": (list[str], "Requests may name this host's URLs; may be repeated."),
}
_SPELLINGS = {"pipeline_parallel_size": ("--pipeline-parallel-size", "-pp")}  # The short one is vLLM's.
Revision = Annotated[str | None, typer.Option(help=ENGINE["revision"][1])]
MmProcessorKwargs = Annotated[str | None, typer.Option(help=ENGINE["mm_processor_kwargs"][1])]


class EngineKind(str, Enum):
    AUTO = "auto"
    EMBEDDED = "embedded"
    FASTDEPLOY = "fastdeploy"


def flag(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, **more)


def flag_group(
    group: str, flags: Flags, without: Collection[str] = (), **more: Any
) -> Callable[[Command], Command]:
    """Gives a command these flags. Those that the user gives arrive as a dict, in its parameter `group`."""
    added, annotated = [], cast(Any, Annotated)
    for name, (kind, text) in flags.items():
        option = flag(text, *_SPELLINGS.get(name, ()), rich_help_panel=group.capitalize(), **more)
        hint = annotated[kind | None, option]
        if name not in without:
            added.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint))

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(*arguments: Any, **named: Any) -> None:
            given = {flag.name: value for flag in added if (value := named.pop(flag.name, None)) is not None}
            command(*arguments, **named, **{group: given})

        own = [parameter for name, parameter in signature(command).parameters.items() if name != group]
        with_flags.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *added]}
        return with_flags

    return decorate


def processor_kwargs(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--mm-processor-kwargs is not valid JSON: {error}") from None


def lora_modules(given: Iterable[str]) -> dict[str, str]:
    """From `name=path`, or vLLM's `{"name": ..., "path": ...}`."""
    modules: dict[str, str] = {}
    for text in given:
        name, _, path = text.partition("=")
        if text.startswith("{"):
            try:
                name, path = (json.loads(text)[key] for key in ("name", "path"))
            except (ValueError, KeyError):
                name = ""
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise InputError(f"--lora-modules takes NAME=PATH, not {brief(text)}")
        if modules.setdefault(name, path) != path:
            raise InputError(f"--lora-modules has two adapters named {brief(name)}")
    return modules
