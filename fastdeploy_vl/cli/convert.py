"""`fastdeploy-vl convert` writes a checkpoint in Paddle's layout."""

from typing import Any

import fastdeploy_vl
from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.terminal import print_result

_CONVERSION_FLAGS: options.Flags = {
    "revision": options.ENGINE["revision"],
    "quantization": (str, "wint8 or wint4: quantize the decoder."),
    "lora": (str, "Merge this PEFT adapter."),
    "language_model_only": (bool, "Write the Llama or Qwen2 decoder for PaddleNLP."),
    "overwrite": (bool, "Replace an earlier conversion."),
}


@options.flag_group("conversion", _CONVERSION_FLAGS)
def convert(source: options.Model, output: options.Output, *, conversion: dict[str, Any]) -> None:
    """Write a checkpoint in Paddle's layout, optionally quantized or with an adapter merged."""
    folder = fastdeploy_vl.convert(source, output, **conversion)
    size = sum(path.stat().st_size for path in folder.iterdir())
    print_result(f"wrote {size / 1e6:,.1f} MB to {folder}")
