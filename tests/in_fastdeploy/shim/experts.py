"""Stand-ins for the kernels of FusedMoE, with the limits of those in custom_ops/gpu_ops/moe."""

import numpy as np

from tests.in_fastdeploy.shim import source
from tests.in_fastdeploy.shim.arrays import kernel, softmax, swiglu
from tests.in_fastdeploy.shim.gpu import GPU, SIXTEEN_BITS, require, require_multiple
from tests.in_fastdeploy.shim.layers import multiply_quantized

EXPERTS_PER_RANK = source.dispatched("moe/ep_moe_expert_dispatch.cu", "DISPATCH_NUM_EXPERTS_PER_RANK")
REDUCED_TYPES = source.types_with_own_branch("moe/moe_reduce.cu")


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
def moe_topk_select(logits, bias, top_k, normalize, _fused):
    assert (bias, normalize) == (None, True)
    ids = best(scores := softmax(logits), top_k)
    weights = np.take_along_axis(scores, ids, 1)
    return ids, weights / weights.sum(-1, keepdims=True)


def sort_by_expert(x, ids, experts):
    """The tokens' copies, where each expert's end, and each copy's row. An id of -1 gets no copy."""
    order = np.argsort(np.where(ids < 0, experts, ids).ravel(), kind="stable")
    ends = np.bincount(ids[ids >= 0], minlength=experts).cumsum()
    return (
        x[order[: ends[-1]] // ids.shape[1]],
        ends,
        np.where(ids < 0, -1, np.argsort(order).reshape(ids.shape)),
    )


@kernel
def moe_expert_dispatch(x, gating, bias, _scale, top_k, _grouped, _quantization, topk_only_mode):
    require("moe_expert_dispatch", dtype=(GPU.dtype, SIXTEEN_BITS))
    scores = gating if topk_only_mode else softmax(gating)
    ids = best(scores if bias is None else scores + bias, top_k)
    return *sort_by_expert(x, ids, gating.shape[1]), np.take_along_axis(scores, ids, 1), ids, None, None, None


@kernel
def ep_moe_expert_dispatch(x, ids, weights, _scale, counts, _total, _quantization):
    require("ep_moe_expert_dispatch", experts_per_rank=(len(counts), EXPERTS_PER_RANK))
    copies, ends, rows = sort_by_expert(x, ids, len(counts))
    return copies, rows, ends, weights, ids, None, None, None


@kernel
def moe_expert_ffn(x, ends, gate_up, down, _in_scale, _bias, gate_up_scale, down_scale, *rest):
    """For low latency `x` has room for each expert, and `ends` are counts."""
    require("moe_expert_ffn", dtype=(GPU.dtype, SIXTEEN_BITS))
    inner = down.shape[1 if down_scale is None else 2]
    require_multiple("moe_expert_ffn", hidden=(x.shape[-1], 8), inner=(inner, 8))  # CUTLASS loads 16 bytes

    def multiply(rows, weights, scales, expert):
        return (
            rows @ weights[expert]
            if scales is None
            else multiply_quantized(rows, weights[expert], scales[expert])
        )

    out, low_latency = np.zeros(x.shape, x.dtype), rest[4]
    for expert, end in enumerate(ends):
        rows = (expert, slice(end)) if low_latency else slice(ends[expert - 1] if expert else 0, end)
        if len(x[rows]):
            hidden = swiglu(multiply(x[rows], gate_up, gate_up_scale, expert))
            out[rows] = multiply(hidden, down, down_scale, expert)
    return out


@kernel
def moe_expert_reduce(outputs, weights, rows, _ids, _bias, norm_topk_prob, routed_scaling_factor):
    """Its float16 branch runs the bfloat16 template, whose type check throws."""
    require("moe_expert_reduce", dtype=(GPU.dtype, REDUCED_TYPES))
    if norm_topk_prob:
        weights = weights / weights.sum(-1, keepdims=True)
    return (outputs[rows] * weights[..., None]).sum(1) * np.float32(routed_scaling_factor)


@kernel
def ep_moe_expert_combine(outputs, weights, rows, *_rest):
    return (outputs[rows] * np.where(rows < 0, 0, weights)[..., None]).sum(1)
