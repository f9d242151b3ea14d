"""`fastdeploy-vl convert`."""

from typing import Annotated

import typer

import fastdeploy_vl
from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.terminal import print_result


def convert(
    source: options.Model,
    output: Annotated[str, typer.Argument(help="The folder to write.", show_default=False)],
    quantization: Annotated[str | None, typer.Option(help="wint8 or wint4: quantize the decoder.")] = None,
    lora: Annotated[str | None, typer.Option(metavar="ADAPTER", help="Merge this PEFT adapter.")] = None,
    language_model_only: Annotated[
        bool, typer.Option("--language-model-only", help="Write the Llama or Qwen2 decoder for PaddleNLP.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier conversion.")] = False,
) -> None:
    """Write a checkpoint in Paddle's layout, optionally quantized or with an adapter merged."""
    folder = fastdeploy_vl.convert(
        source,
        output,
        quantization=quantization,
        lora=lora,
        language_model_only=language_model_only,
        overwrite=overwrite,
    )
    size = sum(path.stat().st_size for path in folder.iterdir())
    print_result(f"wrote {size / 1e6:,.1f} MB to {folder}")
