"""Joins the codes, scales and other stored tensors of each quantized layer into one weight."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fastdeploy_vl.checkpoint.prequantized import nf4
from fastdeploy_vl.checkpoint.prequantized.base import Module
from fastdeploy_vl.checkpoint.prequantized.fp8 import take_fp8
from fastdeploy_vl.checkpoint.prequantized.int4 import take_awq, take_gptq, take_w4a16
from fastdeploy_vl.checkpoint.prequantized.settings import Format, Method, methods_in_files, unsupported
from fastdeploy_vl.checkpoint.tensors import FLOAT_TYPES, FP8_TYPE, StoredTensor
from fastdeploy_vl.core.errors import CheckpointError

# These serve to round activations and the KV cache, which we leave unrounded.
_ACTIVATION_SUFFIXES = tuple(
    f".{activation}_{parameter}"
    for activation in ("input", "output", "q", "k", "v")
    for parameter in ("scale", "zero_point")
)
# These tensors give away an unsupported variant, for folders whose config does not.
_UNSUPPORTED_SUFFIXES = {
    ".quant_state.bitsandbytes__fp4": "bitsandbytes' type 'fp4'",
    ".SCB": "bitsandbytes' LLM.int8",
    ".weight_scale_inv": "the method 'fp8'",
    ".weight_global_scale": "NVFP4",
}


def assemble(
    model: str, folder: Path, declared: Sequence[Method], stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Gives the tensors under the original's names. `declared` has the methods of config.json.

    It reads shapes and the order of groups, and decodes no weight.
    """
    _check_variants(model, stored)
    if any(name.endswith(".qweight") for name in stored):
        declared = [*declared, *methods_in_files(model, folder)]
    method = _agreed_method(model, declared)
    float_type = _usual_float_type(stored)

    tensors = dict(stored)
    for name, tensor in stored.items():
        weight = _take_weight(model, method, tensor, tensors, float_type)
        if weight is None:
            continue
        if weight.name in tensors:
            raise CheckpointError(f"the checkpoint has both {weight.name} and {name}")
        tensors[weight.name] = weight
    if method is None:
        return tensors
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(_ACTIVATION_SUFFIXES)}


def is_added_bias(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """Tells whether this may be the bias of zeros that GPTQ's writers give to a layer that has none."""
    weight = tensors.get(name.removesuffix(".bias") + ".weight")
    if not name.endswith(".bias") or weight is None or not weight.source_bits:
        return False
    return not tensors[name].read().any()


def _check_variants(model: str, stored: Mapping[str, StoredTensor]) -> None:
    for name in stored:
        for suffix, variant in _UNSUPPORTED_SUFFIXES.items():
            if name.endswith(suffix):
                raise unsupported(model, variant)


def _agreed_method(model: str, declared: Sequence[Method]) -> Method | None:
    """Joins what several places declare, such as the configs of a tower and of the decoder."""
    if not declared:
        return None
    first = declared[0]
    if any((other.format, other.zero_offset) != (first.format, first.zero_offset) for other in declared):
        raise CheckpointError(f"the configs of {model} disagree on the format of its quantization")
    groupings = tuple(grouping for method in declared for grouping in method.groupings)
    blocks = tuple(block for method in declared for block in method.blocks)
    return Method(first.format, groupings, blocks, first.zero_offset)


def _usual_float_type(stored: Mapping[str, StoredTensor]) -> str:
    """Returns the type to decode to: that of the largest unquantized matrix, usually the embedding table.

    A weight that has an `absmax` is in NF4, whatever type it is stored as.
    """
    matrices = [
        tensor
        for name, tensor in stored.items()
        if name.endswith(".weight") and tensor.type_name in FLOAT_TYPES and f"{name}.absmax" not in stored
    ]
    if not matrices:
        return "BF16"
    return max(matrices, key=lambda tensor: math.prod(tensor.shape)).type_name


def _take_weight(
    model: str, method: Method | None, tensor: StoredTensor, tensors: dict[str, StoredTensor], float_type: str
) -> StoredTensor | None:
    """Removes a quantized layer's stored tensors from `tensors`, and returns them as one weight.

    One tensor marks each such layer: its codes, or NF4's state. For any other `tensor`, this returns None.
    """
    if tensor.name.endswith(f".{nf4.STATE_SUFFIX}"):  # NF4 describes itself, so it needs no config.
        prefix = tensor.name.removesuffix(f".{nf4.STATE_SUFFIX}")
        return nf4.take_nf4(Module(prefix, tensors, float_type))

    takers: dict[Format, Callable[[Module, Method], StoredTensor]]
    prefix, _, suffix = tensor.name.rpartition(".")
    if suffix == "qweight":
        kind = "AWQ or GPTQ"
        takers = {Format.GPTQ: take_gptq, Format.AWQ: take_awq}
    elif suffix == "weight_packed":
        kind = "compressed-tensors' packing"
        takers = {Format.COMPRESSED_TENSORS: take_w4a16}
    elif suffix == "weight" and tensor.type_name == FP8_TYPE:
        kind = "FP8"
        takers = {Format.COMPRESSED_TENSORS: take_fp8}
    elif suffix == "weight" and tensor.type_name.startswith("F8_"):
        raise unsupported(model, f"FP8 of the type {tensor.type_name}")
    else:
        return None
    if method is None:
        raise CheckpointError(
            f"{tensor.name} is quantized ({kind}), but {model} has no quantization_config that says how"
        )
    if method.format not in takers:
        raise CheckpointError(
            f"{tensor.name} is quantized ({kind}), but the config of {model} declares {method.format.value}"
        )
    take = takers[method.format]
    return take(Module(prefix, tensors, float_type), method)
