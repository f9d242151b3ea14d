"""Stand-ins for the kernels of norms, activations, quantized matrices and experts."""

import numpy as np

from tests.in_fastdeploy.shim.arrays import kernel, on_arrays, softmax


def swiglu(x):
    gate, up = np.split(x, 2, -1)
    return gate * (1 + np.tanh(gate / 2)) / 2 * up


@on_arrays
def fused_rms_norm(x, norm_weight, epsilon, residual=None, **_options):
    x = x if residual is None else x + residual
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(epsilon)) * norm_weight, x


@on_arrays
def fused_bias_act(x, bias, act_method, **_options):
    assert (bias, act_method) == (None, "swiglu")
    return swiglu(x)


@on_arrays
def weight_quantize(weight, algo, **_options):
    """[in, out] -> int8 [out, in], and a scale for each output."""
    assert algo == "weight_only_int8"
    assert weight.shape[0] % 64 == weight.shape[1] % 16 == 0
    scale = np.abs(weight).max(0) / np.float32(127)
    return np.round(weight / scale).astype(np.int8).T, scale


@on_arrays
def weight_only_linear(x, weight, bias, weight_scale, **_options):
    out = x @ (weight.T * weight_scale)
    return out if bias is None else out + bias


def best(scores, count):
    return np.argsort(-scores, -1, kind="stable")[..., :count]


@kernel
def noaux_tc(scores, biased, groups, top_groups, top_k, renormalize, scale):
    """Also returns the scores with all but the chosen ones zeroed."""
    grouped = biased.reshape(len(biased), groups, -1)
    allowed = np.zeros(grouped.shape[:2], bool)
    np.put_along_axis(allowed, best(np.sort(grouped)[..., -2:].sum(-1), top_groups), True, 1)
    ids = best(np.where(allowed[..., None], grouped, -np.inf).reshape(biased.shape), top_k)
    weights = np.take_along_axis(scores, ids, 1)
    weights = weights / (weights.sum(-1, keepdims=True) if renormalize else 1) * np.float32(scale)
    sparse = np.zeros_like(scores)
    np.put_along_axis(sparse, ids, weights, 1)
    return sparse, weights, ids


@kernel
def moe_expert_dispatch(x, gating, bias, _scale, top_k, _grouped, _quantization, topk_only_mode):
    """Sorts the copies of the tokens by expert."""
    scores = gating if topk_only_mode else softmax(gating)
    ids = best(scores if bias is None else scores + bias, top_k)
    order = np.argsort(ids.ravel(), kind="stable")
    ends = np.bincount(ids.ravel(), minlength=gating.shape[1]).cumsum()
    weights, rows = np.take_along_axis(scores, ids, 1), np.argsort(order).reshape(ids.shape)
    return x[order // top_k], ends, rows, weights, ids, ids.ravel()[order], None, None


@kernel
def moe_expert_ffn(x, ends, gate_up, down, *_rest):
    parts = np.split(x, ends[:-1])
    return np.concatenate([swiglu(part @ gate_up[index]) @ down[index] for index, part in enumerate(parts)])


@kernel
def moe_expert_reduce(outputs, weights, rows, _ids, _bias, norm_topk_prob, routed_scaling_factor):
    if norm_topk_prob:
        weights = weights / weights.sum(-1, keepdims=True)
    return (outputs[rows] * weights[..., None]).sum(1) * np.float32(routed_scaling_factor)
