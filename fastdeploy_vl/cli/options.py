"""Defines the flags that commands share: the predictor's options, under FastDeploy's names, and sampling."""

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
Flags: TypeAlias = Mapping[str, tuple[Any, str]]  # This maps each flag's name to its type and help.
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
    field.name: (field.metadata["kind"], field.metadata["text"])
    for field in fields(SamplingParams)
    if field.metadata["kind"] != dict[str, Any] and not field.name.endswith("logprobs")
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


def flag(help_text: str, *names: str, **option_settings: Any) -> Any:
    return typer.Option(*names, help=help_text, **option_settings)


def flag_group(
    group: str, flags: Flags, without: Collection[str] = (), **option_settings: Any
) -> Callable[[Command], Command]:
    """Adds flags to a command. Those that the user gives arrive as a dict, in the parameter named `group`."""
    flag_parameters = [
        _flag_parameter(name, kind, help_text, rich_help_panel=group.capitalize(), **option_settings)
        for name, (kind, help_text) in flags.items()
        if name not in without
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(*args: Any, **kwargs: Any) -> None:
            given = {}
            for parameter in flag_parameters:
                value = kwargs.pop(parameter.name, None)
                if value is not None:
                    given[parameter.name] = value
            command(*args, **kwargs, **{group: given})

        # Typer finds a command's flags in its signature, so they replace the group's parameter there.
        parameters = [parameter for name, parameter in signature(command).parameters.items() if name != group]
        parameters += flag_parameters
        with_flags.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def _flag_parameter(name: str, kind: Any, help_text: str, **option_settings: Any) -> Parameter:
    """Returns the parameter that Typer turns into an optional flag of the type `kind`."""
    option = flag(help_text, *_SPELLINGS.get(name, ()), **option_settings)
    annotation = cast(Any, Annotated)[kind | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def processor_kwargs(text: str | None) -> Any:
    """Parses the value of `--mm-processor-kwargs`."""
    if text is None:
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--mm-processor-kwargs is not valid JSON: {error}") from None


def lora_modules(given: Iterable[str]) -> dict[str, str]:
    """Parses the values of `--lora-modules`, and returns each adapter's path by its name."""
    modules: dict[str, str] = {}
    for text in given:
        name, path = _parse_lora_module(text)
        if name in modules and modules[name] != path:
            raise InputError(f"--lora-modules has two adapters named {brief(name)}")
        modules[name] = path
    return modules


def _parse_lora_module(text: str) -> tuple[str, str]:
    """Returns the name and path in `name=path`, or in vLLM's `{"name": ..., "path": ...}`."""
    name, _, path = text.partition("=")
    if text.startswith("{"):
        try:
            module = json.loads(text)
            name, path = module["name"], module["path"]
        except (ValueError, KeyError):
            name = ""  # The check below rejects this.
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise InputError(f"--lora-modules takes NAME=PATH, not {brief(text)}")
    return name, path
