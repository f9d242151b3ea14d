"""Accepts the flags that tell vLLM how a checkpoint is quantized. We read that from the checkpoint."""

from collections.abc import Sequence
from typing import Any

from fastdeploy_vl.core.errors import InputError

# Each of vLLM's names has the formats that it may stand for, as values of `prequantized.settings.Format`.
_FORMATS = {
    "bitsandbytes": ("bitsandbytes",),
    "compressed-tensors": ("compressed-tensors",),
    **dict.fromkeys(("gptq", "gptq_marlin"), ("GPTQ",)),
    **dict.fromkeys(("awq", "awq_marlin"), ("AWQ",)),
    "auto-round": ("GPTQ", "AWQ"),
}
_LOAD_FORMAT = "--load-format=bitsandbytes"  # `VllmCommand` has joined the flag and its value.


def without_quantized_flags(
    model: str, settings: dict[str, Any], words: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """Drops those flags from the engine's settings and the other words, if they are true of the model."""
    settings = dict(settings)
    revision = settings.get("revision")
    if settings.get("quantization") in _FORMATS:
        _check_is_quantized(model, revision, "--quantization", settings.pop("quantization"))
    if _LOAD_FORMAT in words:
        _check_is_quantized(model, revision, "--load-format", "bitsandbytes")
    return settings, [word for word in words if word != _LOAD_FORMAT]


def _check_is_quantized(model: str, revision: str | None, flag: str, method: str) -> None:
    """Rejects `flag` unless the checkpoint was quantized with `method`."""
    # These are slow to import.
    from fastdeploy_vl.checkpoint.prequantized.settings import methods_in_config, methods_in_files
    from fastdeploy_vl.checkpoint.source import open_checkpoint
    from fastdeploy_vl.models.registry import FAMILIES

    checkpoint = open_checkpoint(model, FAMILIES, weights=False, revision=revision)
    declared = methods_in_config(model, checkpoint.config) or methods_in_files(model, checkpoint.folder)
    formats = [declaration.format.value for declaration in declared]
    stored = formats[0] if formats else checkpoint.quantization
    if stored is None:
        raise InputError(
            f"{flag} {method} is for a checkpoint that is so quantized, and {model} is not: "
            "to quantize it while loading, use --quantization wint8 or wint4"
        )
    if stored not in _FORMATS[method]:
        raise InputError(f"{model} is quantized with {stored}, not {method}: it loads without {flag}")
