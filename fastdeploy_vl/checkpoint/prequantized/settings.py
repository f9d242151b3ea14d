"""Reads what a `quantization_config` declares, and rejects by name every variant that we cannot decode.

The writer is the tool that quantized the checkpoint. In its 4-bit integer formats, a group of inputs shares
a scale and a zero point, and weight = (code - zero point) * scale.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.validation import Model, brief, parse

# Early releases of compressed-tensors wrote the second key.
CONFIG_KEYS = ("quantization_config", "compression_config")
# AutoGPTQ, AutoAWQ and auto-round each have a file of their own, which may leave out the method.
_METHODS_BY_FILE = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}
# Such a key declares that the weights were rotated before they were quantized.
_ROTATION_KEY = re.compile("rotation|hadamard|spinquant|transform_config")
_UNQUANTIZED_BITS = 16  # A module with at least this many is left in floats.
_PER_CHANNEL = -1  # This group size stands for one scale per output.


class Format(Enum):
    GPTQ = "GPTQ"
    AWQ = "AWQ"
    COMPRESSED_TENSORS = "compressed-tensors"
    BITSANDBYTES = "bitsandbytes"


@dataclass(frozen=True)
class Grouping:
    """Says how the inputs of a 4-bit matrix share scales."""

    size: int | None  # None stands for one scale per output.
    symmetric: bool = False  # Every zero point is 8.
    permuted: bool = False  # A tensor gives the group of each input.


@dataclass(frozen=True)
class Block:
    """The weights of an FP8 matrix that share a scale. None stands for a whole axis."""

    outputs: int | None
    inputs: int | None


@dataclass(frozen=True)
class Method:
    """A format with all the settings that a config declares for it.

    A config may give modules different settings. A matrix's own are told by the shape of its scales.
    """

    format: Format
    groupings: tuple[Grouping, ...] = ()
    blocks: tuple[Block, ...] = ()
    zero_offset: int = 0  # The writer subtracted this from each zero point.


class _UnsupportedError(Exception):
    """Signals a variant that we cannot decode. The message names it."""


def unsupported(model: str, variant: str) -> CheckpointError:
    return CheckpointError(
        f"{model} was quantized with {variant}, which is unsupported. Supported are 4-bit GPTQ and AWQ, "
        "compressed-tensors' W4A16 and FP8, and bitsandbytes' NF4; or use the original checkpoint, with "
        "--quantization wint8 or wint4 if it is too large"
    )


def methods_in_config(model: str, config: Mapping[str, Any]) -> list[Method]:
    """Reads the settings at the top of config.json and in its parts, such as `language_config`."""
    parts = [part for part in (config, *config.values()) if isinstance(part, Mapping)]
    return [
        _read_method(model, part[key], f"the {key} of {model}")
        for part in parts
        for key in CONFIG_KEYS
        if part.get(key)
    ]


def methods_in_files(model: str, folder: Path) -> list[Method]:
    """Reads the files that the writers of GPTQ and AWQ put beside config.json."""
    methods = []
    for name, usual_method in _METHODS_BY_FILE.items():
        settings = read_json(folder / name, optional=True)
        if settings:
            methods.append(_read_method(model, {"quant_method": usual_method} | settings, str(folder / name)))
    return methods


def _read_method(model: str, settings: object, source: str) -> Method:
    if not isinstance(settings, Mapping):
        raise CheckpointError(f"{source} must be a JSON object, not {brief(settings)}")
    name = settings.get("quant_method")
    if name is None and ("load_in_4bit" in settings or "load_in_8bit" in settings):
        name = "bitsandbytes"
    if name is None:
        raise unsupported(model, "an unnamed method")
    reader = _READERS.get(str(name).lower())
    if reader is None:
        raise unsupported(model, f"the method {brief(name)}")
    for key, value in settings.items():
        if value and _ROTATION_KEY.search(key):
            raise unsupported(model, f"rotations ({brief(key)})")
    try:
        return reader(settings, source)
    except _UnsupportedError as variant:
        raise unsupported(model, str(variant)) from None


def _parse(schema: type[Model], settings: Mapping[str, Any], source: str) -> Model:
    """Validates the settings without their nulls, which writers put for options left at the default."""
    given = {key: value for key, value in settings.items() if value is not None}
    return parse(schema, given, source, CheckpointError)


class _IntegerSettings(BaseModel):
    """The keys that GPTQ, AWQ and auto-round share."""

    bits: float = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(ge=_PER_CHANNEL, validation_alias=AliasChoices("group_size", "q_group_size"))
    sym: bool = False  # This becomes `Grouping.symmetric`.
    desc_act: bool = False  # This is GPTQ's activation order, and becomes `Grouping.permuted`.
    data_type: str = "int"
    act_bits: int = _UNQUANTIZED_BITS
    # Both hold the settings that differ for some modules, by name or pattern.
    dynamic: dict[str, dict[str, Any] | bool] = {}
    extra_config: dict[str, dict[str, Any]] = {}


def _groupings(name: str, settings: Mapping[str, Any], source: str) -> tuple[Grouping, ...]:
    """Gives the general grouping, and those of the modules that have their own."""
    _check_integers(name, settings)
    general = _parse(_IntegerSettings, settings, source)
    groupings = []
    for own in (general, *_overridden(name, general, source)):
        if own.bits >= _UNQUANTIZED_BITS:
            continue
        if own.bits != 4:
            raise _UnsupportedError(f"{name} in {own.bits:g} bits")
        if own.act_bits < _UNQUANTIZED_BITS:
            raise _UnsupportedError(f"{name} with {own.act_bits}-bit activations")
        if own.group_size == 0:
            raise _UnsupportedError(f"{name} with one scale per tensor")
        size = None if own.group_size == _PER_CHANNEL else own.group_size
        groupings.append(Grouping(size, own.sym, own.desc_act))
    return tuple(dict.fromkeys(groupings))


def _overridden(name: str, general: _IntegerSettings, source: str) -> Iterator[_IntegerSettings]:
    """Yields the settings of each pattern of modules that has its own, filled up with the general ones."""
    inherited = general.model_dump(exclude={"dynamic", "extra_config"})
    for pattern, changes in (general.dynamic | general.extra_config).items():
        is_left_in_floats = pattern.startswith("-:")
        if is_left_in_floats or not isinstance(changes, dict):
            continue
        given = {key: value for key, value in changes.items() if value is not None}
        own = _parse(_IntegerSettings, inherited | given, f"{source}, for {brief(pattern)}")
        if own.bits < _UNQUANTIZED_BITS:
            _check_integers(name, given)
        yield own


def _check_integers(name: str, settings: Mapping[str, Any]) -> None:
    data_type = settings.get("data_type") or "int"
    if data_type not in ("int", "int_sym", "int_asym"):
        raise _UnsupportedError(f"{name} with the data type {brief(data_type)}")


def _read_gptq(settings: Mapping[str, Any], source: str) -> Method:
    if settings.get("is_marlin_format"):
        raise _UnsupportedError("GPTQ in the format 'marlin'")
    for key in ("checkpoint_format", "format"):
        if str(settings.get(key) or "gptq").lower() != "gptq":
            raise _UnsupportedError(f"GPTQ in the format {brief(settings[key])}")
    if (settings.get("pack_dtype") or "int32") != "int32":
        raise _UnsupportedError(f"GPTQ packed into {brief(settings['pack_dtype'])}")
    if settings.get("adapter"):
        raise _UnsupportedError("GPTQ with an adapter that corrects it (EoRA)")
    return Method(Format.GPTQ, _groupings("GPTQ", settings, source), zero_offset=1)


def _read_awq(settings: Mapping[str, Any], source: str) -> Method:
    for key in ("version", "format", "checkpoint_format"):
        if str(settings.get(key) or "gemm").lower() != "gemm":
            raise _UnsupportedError(f"AWQ in the format {brief(settings[key])}")
    if settings.get("backend") == "llm-awq":
        raise _UnsupportedError("AWQ in the format 'llm-awq'")
    return Method(Format.AWQ, _groupings("AWQ", settings, source))


# Each `packing_format` of auto-round has the format and `zero_offset` that it stands for.
_AUTO_ROUND_PACKINGS = {
    "auto_round": (Format.GPTQ, 0),
    "auto_round:gptqmodel": (Format.GPTQ, 0),
    "auto_round:auto_gptq": (Format.GPTQ, 1),
    "auto_round:auto_awq": (Format.AWQ, 0),
}


def _read_auto_round(settings: Mapping[str, Any], source: str) -> Method:
    packing = str(settings.get("packing_format"))
    if packing not in _AUTO_ROUND_PACKINGS:
        raise _UnsupportedError(f"auto-round in the packing format {brief(packing)}")
    stored_format, zero_offset = _AUTO_ROUND_PACKINGS[packing]
    return Method(stored_format, _groupings("auto-round", settings, source), zero_offset=zero_offset)


def _read_bitsandbytes(settings: Mapping[str, Any], _source: str) -> Method:
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        raise _UnsupportedError("bitsandbytes' LLM.int8")
    kind = settings.get("bnb_4bit_quant_type", "fp4")
    if kind != "nf4":
        raise _UnsupportedError(f"bitsandbytes' type {brief(kind)}")
    return Method(Format.BITSANDBYTES)


class _Weights(BaseModel):
    """The part of compressed-tensors' `QuantizationArgs` that decides how weights are stored."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None


class _ConfigGroup(BaseModel):
    weights: _Weights | None = None  # This is None if the group rounds only activations.
    format: str | None = None


class _CompressedSettings(BaseModel):
    config_groups: dict[str, _ConfigGroup] = {}
    format: str = "fakequant"
    sparsity_config: dict[str, Any] = {}


def _read_compressed_tensors(settings: Mapping[str, Any], source: str) -> Method:
    parsed = _parse(_CompressedSettings, settings, source)
    sparsity = parsed.sparsity_config.get("format", "dense")
    if sparsity != "dense":
        raise _UnsupportedError(f"compressed-tensors' sparsity {brief(sparsity)}")
    groupings = []
    blocks = []
    for group in parsed.config_groups.values():
        weights = group.weights
        if weights is None:
            continue
        kind = f"{weights.type.upper()}{weights.num_bits}"
        stored_format = group.format or parsed.format
        if kind == "INT4" and stored_format in ("pack-quantized", "mixed-precision"):
            groupings.append(_compressed_grouping(weights))
        elif kind == "FLOAT8" and stored_format in ("float-quantized", "naive-quantized", "mixed-precision"):
            blocks.append(_compressed_block(weights))
        else:
            raise _UnsupportedError(
                f"compressed-tensors' {brief(kind)} weights in the format {brief(stored_format)}"
            )
    return Method(Format.COMPRESSED_TENSORS, tuple(groupings), tuple(blocks))


def _compressed_grouping(weights: _Weights) -> Grouping:
    if weights.strategy == "channel":
        return Grouping(None, weights.symmetric)
    if weights.strategy == "group" and (weights.group_size or 0) > 0:
        return Grouping(weights.group_size, weights.symmetric, weights.actorder in (True, "group", "dynamic"))
    raise _UnsupportedError(f"compressed-tensors' INT4 with the strategy {brief(weights.strategy)}")


def _compressed_block(weights: _Weights) -> Block:
    if not weights.symmetric:
        raise _UnsupportedError("compressed-tensors' FP8 with zero points")
    if weights.strategy == "tensor":
        return Block(None, None)
    if weights.strategy == "channel":
        return Block(1, None)
    if weights.strategy == "block" and weights.block_structure:
        return Block(*weights.block_structure)
    raise _UnsupportedError(f"compressed-tensors' FP8 with the strategy {brief(weights.strategy)}")


_READERS: dict[str, Callable[[Mapping[str, Any], str], Method]] = {
    "gptq": _read_gptq,
    "awq": _read_awq,
    "auto-round": _read_auto_round,
    "bitsandbytes": _read_bitsandbytes,
    "compressed-tensors": _read_compressed_tensors,
}
