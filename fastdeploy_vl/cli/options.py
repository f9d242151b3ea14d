"""The predictor's options as flags, under FastDeploy's names."""

import json
from typing import Annotated, Any

import typer

from fastdeploy_vl.core.errors import InputError

API_KEY_VARIABLE = "FASTDEPLOY_VL_API_KEY"


def engine_flag(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Engine")


Model = Annotated[str, typer.Argument(help="A Hugging Face id or a folder.", show_default=False)]
Device = Annotated[str, engine_flag("auto, cpu, gpu or gpu:N.")]
DType = Annotated[str, engine_flag("auto, float32, bfloat16 or float16.")]
Quantization = Annotated[str | None, engine_flag("wint8 or wint4: quantize the decoder while loading.")]
MaxModelLen = Annotated[int | None, engine_flag("The context in tokens; by default the model's.")]
MaxNumBatchedTokens = Annotated[int, engine_flag("The most tokens in one step.")]
KvCacheBytes = Annotated[int | None, engine_flag("The size of the KV cache.")]
NumThreads = Annotated[int | None, engine_flag("By default, the cores that this process may use.")]
MmProcessorKwargs = Annotated[
    str | None, engine_flag("Image options as JSON, such as '{\"do_image_splitting\": false}'.")
]


def processor_kwargs(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--mm-processor-kwargs is not valid JSON: {error}") from None
