"""Says what a checkpoint is, when it is none that we run."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.validation import brief


def check_config(model: str, config: Mapping[str, Any], model_types: Collection[str]) -> None:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in model_types:
        raise CheckpointError(
            f"{model} has the unsupported model_type {brief(model_type)}; "
            f"supported are {', '.join(model_types)}"
        )
    for part in (config, *config.values()):
        if isinstance(part, Mapping) and (settings := part.get("quantization_config")):
            raise _quantized(model, _method(settings))


def check_storage(model: str, tensors: Mapping[str, StoredTensor]) -> None:
    """Some tools leave no trace in config.json."""
    if any(name.endswith(".qweight") for name in tensors):
        raise _quantized(model, "GPTQ" if any(name.endswith(".g_idx") for name in tensors) else "AWQ or GPTQ")
    if any(tensor.type_name.startswith("F8_") for tensor in tensors.values()):
        raise _quantized(model, "FP8")


def _method(settings: object) -> str:
    method = settings.get("quant_method") if isinstance(settings, Mapping) else None
    if method in ("awq", "gptq", "fp8"):
        return str(method).upper()
    in_floats = re.search(r"fp8|float-quantized", str(settings), re.IGNORECASE)
    return ("FP8, by " if in_floats else "") + (brief(method) if method else "an unnamed method")


def _quantized(model: str, method: str) -> CheckpointError:
    return CheckpointError(
        f"{model} was quantized by another tool ({method}), which is unsupported: "
        "use the original checkpoint, with --quantization wint8 or wint4 if it is too large"
    )
