"""The ops as torch does them. Each lays its inputs out as torch likes, then returns its ways by name."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace as Fields

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tools.gpu_check.references import expanded, joined_keys, sequences

Peer = dict[str, Callable[[], Tensor]]  # each gives the op's output, in any shape that has its order


def bfloat16_linear(op: Fields) -> Peer:
    """On weights that were expanded beforehand: SwiGLU if gated, and without bias or residual."""
    weight = expanded(op.weight, op.dtype)

    def run() -> Tensor:
        out: Tensor = op.x[:, 0] @ weight
        return swiglu(out) if op.weight.gated else out

    return {"matmul": run}


def tower(op: Fields) -> Peer:
    """For sequences of one length."""
    query, key, value = op.qkv.unflatten(0, (op.sequences, -1)).unbind(2)
    return _attention(query, key, value, op.scale, causal=False)


def prefill(op: Fields) -> Peer:
    """For sequences of one length with nothing cached. It is spared the paging."""
    key, value = (_unpaged(cache, op.step) for cache in (op.key_cache, op.value_cache))
    return _attention(op.query.unflatten(0, (op.step.slots, -1)), key, value, op.scale, causal=True)


def shared_keys(op: Fields) -> Peer:
    """For sequences of one length with nothing cached. FlashAttention wants values as wide as the keys."""
    query, key, value = (part.unflatten(0, (op.sequences, -1)) for part in (op.query, *joined_keys(op)))
    widened = F.pad(value, (0, key.shape[-1] - op.value_dim))
    flash = _attention(query, key, widened, op.scale, causal=bool(op.causal))["flash"]
    return _attention(query, key, value, op.scale, causal=bool(op.causal)) | {
        "flash": lambda: flash()[..., : op.value_dim]
    }


def greedy_sample(op: Fields) -> Peer:
    return {"argmax": lambda: op.logits.argmax(-1)}


def greedy_route(op: Fields) -> Peer:
    return {"topk": lambda: op.logits.softmax(-1).topk(op.top_k).values}


def grouped_experts(op: Fields) -> Peer:
    """Quantized weights are expanded beforehand."""
    gate_up, down = (
        torch.stack([expanded(matrix, op.dtype, group).T for group in range(matrix.groups)]).contiguous().mT
        for matrix in (op.gate_up, op.down)
    )
    return {"grouped matmul": lambda: grouped_swiglu(op.x, op.ids, op.weights, gate_up, down, op.shared)}


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def grouped_swiglu(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, shared: Tensor | None
) -> Tensor:
    """The matrices are [experts, in, out], stored transposed."""
    picked, order = ids.flatten().sort()
    ends = torch.searchsorted(
        picked, torch.arange(len(down), dtype=ids.dtype, device=x.device), right=True, out_int32=True
    )
    inner = swiglu(torch._grouped_mm(x.index_select(0, order // ids.shape[1]), gate_up, offs=ends))
    results = torch._grouped_mm(inner, down, offs=ends)
    picks, shares = (
        torch.empty_like(results).index_copy_(0, order, results).unflatten(0, ids.shape),
        weights.to(x.dtype)[:, None],
    )
    return (shares @ picks if shared is None else torch.baddbmm(shared[:, None], shares, picks))[:, 0]


def _unpaged(cache: Tensor, step: Fields) -> Tensor:
    """[sequences, positions, kv_heads, width]"""
    return torch.stack([cache[blocks, :, offsets] for _, _, blocks, offsets in sequences(step)])


def _attention(query: Tensor, key: Tensor, value: Tensor, scale: float, *, causal: bool) -> Peer:
    """Of [sequences, positions, heads, head_dim] each. The CPU has no cuDNN."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    grouped = query.shape[1] != key.shape[1]

    def run(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(
                query, key, value, is_causal=causal, scale=scale, enable_gqa=grouped
            )
        return out.transpose(1, 2)

    return {
        "flash": partial(run, SDPBackend.FLASH_ATTENTION),
        "cuDNN": partial(run, SDPBackend.CUDNN_ATTENTION),
    }
