"""One matrix at a time through each format's own writer, which packs it and decodes it again.

A writer takes float32 [out, in]. It gives the stored tensors by suffix and the decoded weight, or None for
a shape that it cannot pack.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import huggingface_hub.constants
import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

# Importing bitsandbytes would otherwise ask the hub for compiled code.
with mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True):
    from bitsandbytes import functional as bnb


class Writer(NamedTuple):
    config: dict
    pack: Callable


def _extremes(weight, block):
    """Gives the least and the largest weight of each block of [outputs, inputs]."""
    columns = [part.reshape(len(weight) // block[0], -1) for part in weight.split(block[1], dim=1)]
    low = torch.stack([part.amin(1) for part in columns], 1)
    high = torch.stack([part.amax(1) for part in columns], 1)
    return low, high


def _scales_and_zeros(weight, group_size, symmetric):
    """auto-round's packers are given these. Its symmetric scales take the sign of the extreme weight."""
    low, high = _extremes(weight, (1, weight.shape[1] if group_size == -1 else group_size))
    if symmetric:
        extreme = torch.where(-low > high, low, high)
        return (extreme / -8).half().float(), 8
    scales = ((high.clamp(min=0) - low.clamp(max=0)) / 15).half().float()
    return scales, (-low.clamp(max=0) / scales).round()


def _linear(weight):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight
    return linear


def _permutation(inputs):
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))


def _pack_gptq(weight, group_size, symmetric, permuted=False, module=qlinear_torch_zp):
    outputs, inputs = weight.shape
    if inputs % 32 or outputs % 32:
        return None
    order = _permutation(inputs) if permuted else torch.arange(inputs)
    layer = module.QuantLinear(4, group_size, inputs, outputs, bias=False, g_idx=True)
    layer.device = "cpu"
    scales, zeros = _scales_and_zeros(weight[:, order], group_size, symmetric)
    layer.pack(_linear(weight[:, order]), scales, zeros, None, device="cpu")
    if permuted:
        # auto-round never permutes, but it decodes any g_idx. The inputs move back with their groups.
        shifts = torch.arange(0, 32, 4)[None, :, None]
        codes = (layer.qweight[:, None] >> shifts & 15).reshape(inputs, outputs)[order.argsort()]
        layer.qweight = (codes.reshape(-1, 8, outputs) << shifts).sum(1).to(torch.int32)
        layer.g_idx = layer.g_idx[order.argsort()]
    stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    layer.scales = layer.scales.float()  # so that it decodes without rounding
    if outputs <= inputs:
        return stored, layer(torch.eye(inputs)).T
    # With a g_idx, the layer decodes no more outputs than it has inputs. So each input becomes a group.
    layer.scales = layer.scales[layer.g_idx]
    layer.qzeros = layer.qzeros[layer.g_idx]
    layer.group_size = 1
    del layer.g_idx
    return stored, layer(torch.eye(inputs)).T


def _pack_awq(weight, group_size):
    outputs, inputs = weight.shape
    if inputs % group_size or outputs % 8:
        return None
    scales, zeros = _scales_and_zeros(weight, group_size, symmetric=False)
    layer = WQLinear_GEMM.from_linear(
        _linear(weight), 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous(), device="cpu"
    )
    decoded = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size)
    return layer.state_dict(), decoded.T


def _pack_compressed(weight, scheme):
    arguments = scheme.weights
    outputs, inputs = weight.shape
    if inputs % (arguments.group_size or 1):
        return None
    block = {
        "tensor": (outputs, inputs),
        "channel": (1, inputs),
        "group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    if arguments.strategy == "block" and (outputs % block[0] or inputs % block[1] or outputs == block[0]):
        return None  # It packs these, but then guesses another block from the shapes when it decodes.
    state = {"weight": weight}
    order = torch.arange(inputs)
    if arguments.actorder == "group":
        order = _permutation(inputs)
        state["weight_g_idx"] = (order.argsort() // arguments.group_size).to(torch.int32)
    scales, zeros = calculate_qparams(*_extremes(weight[:, order], block), arguments)
    if arguments.strategy == "tensor":
        scales, zeros = scales.reshape(1), zeros.reshape(1)
    state |= {"weight_scale": scales.bfloat16(), "weight_zero_point": zeros}
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state, scheme)
    decoded = compressor.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, scheme)
    return stored, decoded["weight"]


def _pack_nf4(weight, **options):
    codes, state = bnb.quantize_4bit(weight, quant_type="nf4", **options)
    stored = {f"weight.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    return stored | {"weight": codes}, bnb.dequantize_4bit(codes, state)


def gptq(group_size, symmetric, permuted=False):
    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": symmetric}
    pack = functools.partial(_pack_gptq, group_size=group_size, symmetric=symmetric, permuted=permuted)
    return Writer(config | {"desc_act": permuted}, pack)


def auto_round(group_size):
    """Its own packing is GPTQ's, but keeps zero points as they are."""
    config = {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4, "sym": False}
    pack = functools.partial(_pack_gptq, group_size=group_size, symmetric=False, module=qlinear_torch)
    return Writer(config | {"group_size": group_size}, pack)


def awq(group_size):
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    return Writer(config | {"zero_point": True}, functools.partial(_pack_awq, group_size=group_size))


def compressed(stored_format, **arguments):
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(**arguments), format=stored_format
    )
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=stored_format)
    return Writer(config.model_dump(mode="json"), functools.partial(_pack_compressed, scheme=scheme))


def nf4(**options):
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return Writer(config, functools.partial(_pack_nf4, **options))


w4a16 = functools.partial(compressed, "pack-quantized", num_bits=4)
fp8 = functools.partial(compressed, "float-quantized", num_bits=8, type="float")

WRITERS = {
    "gptq-128": gptq(128, symmetric=True),
    "gptq-64-zeros": gptq(64, symmetric=False),
    "gptq-channel": gptq(-1, symmetric=True),
    "gptq-16": gptq(16, symmetric=False),
    "gptq-permuted": gptq(32, symmetric=False, permuted=True),
    "auto-round": auto_round(32),
    "awq-32": awq(32),
    "w4a16-32": w4a16(strategy="group", group_size=32),
    "w4a16-zeros": w4a16(strategy="group", group_size=32, symmetric=False),
    "w4a16-channel": w4a16(strategy="channel", symmetric=False),
    "w4a16-permuted": w4a16(strategy="group", group_size=32, actorder="group"),
    "fp8-channel": fp8(strategy="channel"),
    "fp8-tensor": fp8(strategy="tensor"),
    "fp8-block": fp8(strategy="block", block_structure=[8, 16]),
    "nf4": nf4(),
    "nf4-nested": nf4(compress_statistics=True, quant_storage=torch.bfloat16),
}
