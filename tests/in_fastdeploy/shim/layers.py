"""Stand-ins for the kernels of norms, activations and quantized matrices, with their limits."""

import numpy as np
import paddle

from tests.in_fastdeploy.shim.arrays import kernel, on_arrays, swiglu
from tests.in_fastdeploy.shim.gpu import GPU, SIXTEEN_BITS, require, require_multiple
from tests.in_fastdeploy.shim.graphs import recorded

_MACHETE_BITS = {"uint4b8": 4, "uint8b128": 8}
_matmul = paddle.matmul


@recorded
def matmul(x, y, *transposes, **options):
    if GPU.warming_up and y.ndim == 2 and x.shape[-1] == y.shape[0] and not (transposes or options):
        return paddle.zeros([*x.shape[:-1], y.shape[1]], x.dtype)
    return _matmul(x, y, *transposes, **options)


@on_arrays
def fused_rms_norm(x, norm_weight, epsilon, residual=None, **_options):
    x = x if residual is None else x + residual
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(epsilon)) * norm_weight, x


@on_arrays
def fused_bias_act(x, bias, act_method, **_options):
    assert (bias, act_method) == (None, "swiglu")
    return swiglu(x)


@kernel
def gelu_tanh(x):
    require("gelu_tanh", axes=(x.ndim, [2]))
    require_multiple("gelu_tanh", width=(x.shape[1], 8))
    return x * (1 + np.tanh(np.float32(0.7978845608028654) * (x + np.float32(0.044715) * x * x * x))) / 2


@kernel
def fused_neox_rope_embedding(qkv, cos, sin, heads, size):
    """fused_neox_rope_embedding.cu"""
    require("fused_neox_rope_embedding", dtype=(GPU.dtype, ["bfloat16"]))
    require_multiple("fused_neox_rope_embedding", half_a_head=(size // 2, 4))
    query, key, value = qkv.reshape(-1, 3, heads, size).swapaxes(0, 1)
    turned = (
        x * cos + np.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin for x in (query, key)
    )
    return *turned, value


@on_arrays
def weight_quantize(weight, algo, **_options):
    """[in, out] -> int8 [out, in], or [out / 2, in] with two outputs in a byte, and each output's scale."""
    require("weight_quantize", dtype=(GPU.dtype, SIXTEEN_BITS), values=(weight.dtype, [np.float32]))
    require_multiple("weight_quantize", inputs=(weight.shape[0], 64), outputs=(weight.shape[1], 16))
    scale = np.abs(weight).max(0) / np.float32({"weight_only_int8": 127, "weight_only_int4": 7}[algo])
    codes = np.rint(weight / scale).astype(np.int8).T
    return (codes if algo == "weight_only_int8" else codes[::2] & 15 | codes[1::2] << 4), scale


def multiply_quantized(x, codes, scale):
    """With what `weight_quantize` gave."""
    if GPU.warming_up:
        return np.zeros((len(x), len(scale)), x.dtype)
    if len(codes) < len(scale):
        codes = np.stack([codes << 4 >> 4, codes >> 4], 1).reshape(len(scale), -1)
    return x @ codes.astype(np.float32).T * scale


@on_arrays
def weight_only_linear(x, weight, bias, weight_scale, weight_dtype, **_options):
    require("weight_only_linear", dtype=(GPU.dtype, SIXTEEN_BITS))
    assert len(weight_scale) == len(weight) * {"int8": 1, "int4": 2}[weight_dtype]
    out = multiply_quantized(x, weight, weight_scale)
    return out if bias is None else out + bias


@kernel
def machete_prepack_B(words, _activations, kind, _scales):
    """[out, in / codes in a word] -> its transpose. machete/machete_prepack_B.cu"""
    require("machete", sm=(GPU.architecture, [90]), dtype=(GPU.dtype, SIXTEEN_BITS))
    inputs = words.shape[1] * 32 // _MACHETE_BITS[kind]
    require_multiple("machete", inputs=(inputs, 64), outputs=(words.shape[0], 128))
    return words.T


@kernel
def machete_mm(x, words, scales, _zeros, _channel_scales, _token_scales, kind, _out, group, _schedule):
    """machete/machete_mm_kernel.cuh checks the scales against the group size."""
    require("machete", group_size=(group, [64, 128]), groups=(len(scales), [-(-x.shape[1] // group)]))
    if GPU.warming_up:
        return np.zeros((len(x), words.shape[1]), x.dtype)
    bits = _MACHETE_BITS[kind]
    codes = words.view(np.uint8).reshape(len(words), -1, 4)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(words), -1, 8)
    weights = codes.swapaxes(1, 2).astype(np.float32, order="C").reshape(len(scales), group, -1)
    weights -= 2 ** (bits - 1)
    weights *= scales[:, None]
    return x @ weights.reshape(x.shape[1], -1)
