"""Implements the ops in torch, as peers for speed.

Each function lays its inputs out as torch likes, and returns torch's ways to run the op by name.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace as Fields

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tools.gpu_check.references import dequantized, joined_keys, sequences

Peer = dict[str, Callable[[], Tensor]]  # Each returns the op's output, in any shape that keeps its order.


def bfloat16_linear(op: Fields) -> Peer:
    """Multiplies by weights dequantized beforehand, with SwiGLU if gated, and with no bias or residual."""
    weight = dequantized(op.weight, op.dtype)

    def run() -> Tensor:
        out: Tensor = op.x[:, 0] @ weight
        return swiglu(out) if op.weight.gated else out

    return {"matmul": run}


def tower(op: Fields) -> Peer:
    """Attends within sequences of one length."""
    query, key, value = op.qkv.unflatten(0, (op.sequences, -1)).unbind(2)
    return _attention(query, key, value, op.scale, causal=False)


def prefill(op: Fields) -> Peer:
    """Attends causally within sequences of one length that have nothing cached. It is spared the paging."""
    query = op.query.unflatten(0, (op.step.slots, -1))
    key = _unpaged(op.key_cache, op.step)
    value = _unpaged(op.value_cache, op.step)
    return _attention(query, key, value, op.scale, causal=True)


def shared_keys(op: Fields) -> Peer:
    """Attends within sequences of one length that have nothing cached."""
    query, key, value = (part.unflatten(0, (op.sequences, -1)) for part in (op.query, *joined_keys(op)))
    # FlashAttention wants values as wide as the keys.
    widened = F.pad(value, (0, key.shape[-1] - op.value_dim))
    flash = _attention(query, key, widened, op.scale, causal=bool(op.causal))["flash"]
    backends = _attention(query, key, value, op.scale, causal=bool(op.causal))
    backends["flash"] = lambda: flash()[..., : op.value_dim]
    return backends


def greedy_sample(op: Fields) -> Peer:
    return {"argmax": lambda: op.logits.argmax(-1)}


def greedy_route(op: Fields) -> Peer:
    return {"topk": lambda: op.logits.softmax(-1).topk(op.top_k).values}


def grouped_experts(op: Fields) -> Peer:
    """Runs the experts as grouped products. Quantized weights are dequantized beforehand."""
    gate_up = _stored_transposed(op.gate_up, op.dtype)
    down = _stored_transposed(op.down, op.dtype)
    return {"grouped matmul": lambda: grouped_swiglu(op.x, op.ids, op.weights, gate_up, down, op.shared)}


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def grouped_swiglu(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, shared: Tensor | None
) -> Tensor:
    """Adds up each token's weighted experts. The matrices are [experts, in, out], stored transposed."""
    top_k = ids.shape[1]
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(len(down), dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    inner = swiglu(torch._grouped_mm(x.index_select(0, order // top_k), gate_up, offs=ends))
    results = torch._grouped_mm(inner, down, offs=ends)
    by_token = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, ids.shape)
    shares = weights.to(x.dtype)[:, None]  # [tokens, 1, top_k]
    if shared is None:
        return (shares @ by_token)[:, 0]
    return torch.baddbmm(shared[:, None], shares, by_token)[:, 0]


def _stored_transposed(matrix: Fields, dtype: torch.dtype) -> Tensor:
    """Returns all experts' weights as [experts, in, out], with each column contiguous."""
    transposed = [dequantized(matrix, dtype, group).T for group in range(matrix.groups)]
    return torch.stack(transposed).contiguous().mT


def _unpaged(cache: Tensor, step: Fields) -> Tensor:
    """Returns the cache's contents as [sequences, positions, kv_heads, width]."""
    return torch.stack([cache[blocks, :, offsets] for _, _, blocks, offsets in sequences(step)])


def _attention(query: Tensor, key: Tensor, value: Tensor, scale: float, *, causal: bool) -> Peer:
    """Returns torch's backends for [sequences, positions, heads, head_dim]. The CPU has no cuDNN."""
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
