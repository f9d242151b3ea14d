"""Makes our own code take its GPU path. Our CPU kernels stand in for the CUDA ones, within those's limits."""

import numpy as np

from fastdeploy_vl.core.dtypes import FLOAT32
from fastdeploy_vl.ops import attention, limits, native, trust
from fastdeploy_vl.ops.selfcheck import SelfCheck
from tests.in_fastdeploy.shim.arrays import on_arrays, swiglu
from tests.in_fastdeploy.shim.gpu import GPU, SIXTEEN_BITS

DEVICE = "gpu:0"

# Each gets its op's arguments.
_TAKES = {
    "embed": lambda table, _ids: limits.supports_widths(table.shape[1]),
    "add_norm": lambda x, *_: limits.supports_norm(x.shape[1]),
    "varlen_attention": lambda qkv, _starts, heads, _scale: limits.supports_head(qkv.shape[1] // 3 // heads),
    "prefix_attention": lambda qkv, _starts, heads, *_: limits.supports_head(qkv.shape[1] // 3 // heads),
    "shared_key_attention": lambda query, both, _shared, _q, _k, heads, value, *_: (
        limits.supports_shared_keys(
            own := both.shape[1] // heads - value, query.shape[1] // heads - own, value
        )
    ),
    "rotate_qk": lambda _qkv, cos_sin: limits.supports_rotation(cos_sin.shape[1]),
    "rope_cache": lambda _qkv, cos_sin, *_: limits.supports_rotation(cos_sin.shape[1]),
    "paged_attention": lambda _query, keys, *_: limits.supports_head(keys.shape[3]),
    "mla_rope_cache": lambda _projected, _absorbed, latent, *_: latent.shape[1] % 2 == 0,
    "mla_attention": lambda _query, cache, _step, rank, _scale: limits.supports_latent(
        rank, cache.shape[3] - rank
    ),
    "moe_route": lambda logits, *_: limits.supports_experts(logits.shape[1]),
    "moe_experts": lambda _x, _ids, _weights, _gate_up, down, *_: (
        limits.supports_experts(down.shape[0]) and limits.supports_widths(*down.shape[1:])
    ),
}
_on_cpu = native.call


@on_arrays
def moe_experts(x, ids, weights, gate_up, down, shared, *_attributes):
    """The CPU's kernel takes only panels."""
    out = np.zeros_like(x) if shared is None else shared.copy()
    for expert in np.unique(ids):
        tokens, choices = np.nonzero(ids == expert)
        out[tokens] += weights[tokens, choices, None] * (swiglu(x[tokens] @ gate_up[expert]) @ down[expert])
    return out


def _call(name, *arguments):
    if (GPU.dtype not in SIXTEEN_BITS and name != "moe_route") or not _TAKES[name](*arguments):
        raise OSError("the kernel does not take these types or shapes")
    if name == "moe_experts":
        return [moe_experts(*arguments)]
    if name == "shared_key_attention":  # it has no kernel on the CPU
        return [attention.shared_key_attention.reference(*arguments)]
    if name == "varlen_attention" and GPU.warming_up:
        return [arguments[0][:, : arguments[0].shape[1] // 3].contiguous()]
    return _on_cpu(name, *arguments)


def _vet(gpu, **_options):
    if not (kernels := native.library()):
        return {}
    kernels.trusted[DEVICE] = set(trust.cases(SelfCheck()))
    return dict.fromkeys(kernels.trusted[DEVICE], True)


def install():
    native.gpu_of, native.call, native.gpus, trust.vet = lambda _tensor: DEVICE, _call, list, _vet


def widen_declared_types(module):
    """For the plugin's modules that turn the declared dtype into one of NumPy's."""
    module.BY_NAME = dict.fromkeys(module.BY_NAME, FLOAT32)
