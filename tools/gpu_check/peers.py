"""The ops as torch does them. Each lays its inputs out as torch likes, then returns the work to time."""

from collections.abc import Callable
from types import SimpleNamespace as Fields

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tools.gpu_check.references import expanded, sequences

Peer = Callable[[], Tensor]  # gives the op's output, in any shape that has its order


def bfloat16_linear(op: Fields) -> Peer:
    """On weights that were expanded beforehand: SwiGLU if gated, and without bias or residual."""
    weight = expanded(op.weight, op.dtype)

    def run() -> Tensor:
        out: Tensor = op.x @ weight
        return F.silu(out[:, : op.weight.out]) * out[:, op.weight.out :] if op.weight.gated else out

    return run


def flash_tower(op: Fields) -> Peer:
    """For sequences of one length."""
    query, key, value = op.qkv.unflatten(0, (op.sequences, -1)).unbind(2)
    return _flash(query, key, value, op.scale, causal=False)


def flash_prefill(op: Fields) -> Peer:
    """For sequences of one length with nothing cached. It is spared the paging."""
    key, value = (_unpaged(cache, op.step) for cache in (op.key_cache, op.value_cache))
    return _flash(op.query.unflatten(0, (op.step.slots, -1)), key, value, op.scale, causal=True)


def latent_prefill(op: Fields) -> Peer:
    """For one sequence, by plain products: FlashAttention takes no heads this wide."""
    rows = _unpaged(op.cache, op.step)[0, :, 0]
    tokens, length = len(op.query), len(rows)
    mask = rows.new_full((tokens, length), -torch.inf).triu(length - tokens + 1)[:, None]
    return lambda: torch.add(mask, op.query @ rows.T, alpha=op.scale).softmax(-1) @ rows[:, : op.rank]


def greedy_route(op: Fields) -> Peer:
    return lambda: op.logits.softmax(-1).topk(op.top_k).values


def grouped_experts(op: Fields) -> Peer:
    """Quantized weights are expanded beforehand."""
    gate_up, down = (
        torch.stack([expanded(matrix, op.dtype, group).T for group in range(matrix.groups)]).contiguous().mT
        for matrix in (op.gate_up, op.down)
    )
    experts = torch.arange(len(down), dtype=torch.int32, device=down.device)
    rows = torch.arange(op.ids.numel(), device=down.device)
    weights = op.weights.to(op.dtype)[:, None]

    def run() -> Tensor:
        ids, order = op.ids.flatten().sort()
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        gate, up = torch._grouped_mm(op.x.index_select(0, order // op.top_k), gate_up, offs=ends).chunk(2, -1)
        results = torch._grouped_mm(F.silu(gate) * up, down, offs=ends)
        places = torch.empty_like(order).scatter_(0, order, rows)
        picks = results.index_select(0, places).unflatten(0, (-1, op.top_k))
        return weights @ picks if op.shared is None else torch.baddbmm(op.shared[:, None], weights, picks)

    return run


def _unpaged(cache: Tensor, step: Fields) -> Tensor:
    """[sequences, positions, kv_heads, width]"""
    return torch.stack([cache[blocks, :, offsets] for _, _, blocks, offsets in sequences(step)])


def _flash(query: Tensor, key: Tensor, value: Tensor, scale: float, *, causal: bool) -> Peer:
    """Of [sequences, positions, heads, head_dim] each."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    grouped = query.shape[1] != key.shape[1]

    def run() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = F.scaled_dot_product_attention(
                query, key, value, is_causal=causal, scale=scale, enable_gqa=grouped
            )
        return out.transpose(1, 2)

    return run
