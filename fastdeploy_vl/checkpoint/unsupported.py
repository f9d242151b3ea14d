"""Rejects a checkpoint whose model_type we do not run, and says what it is."""

from collections.abc import Collection, Mapping
from typing import Any

from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.validation import brief

# Ports of DeepSeek-OCR to other libraries have these model types, and name their tensors in their own ways.
_DEEPSEEK_OCR_PORTS = ("deepseek_ocr", "deepseek_ocr2", "deepseekocr")


def check_config(model: str, config: Mapping[str, Any], model_types: Collection[str]) -> None:
    model_type = config.get("model_type")
    if model_type in _DEEPSEEK_OCR_PORTS:
        raise CheckpointError(
            f"{model} has the unsupported model_type {brief(model_type)}, which is a port of DeepSeek-OCR: "
            "use the authors' checkpoint, deepseek-ai/DeepSeek-OCR or deepseek-ai/DeepSeek-OCR-2"
        )
    if not isinstance(model_type, str) or model_type not in model_types:
        raise CheckpointError(
            f"{model} has the unsupported model_type {brief(model_type)}; "
            f"supported are {', '.join(model_types)}"
        )
