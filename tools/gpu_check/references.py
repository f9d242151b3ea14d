"""What each op must write, in float64, by the name of its output. Each takes the fields of its struct."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from types import SimpleNamespace as Fields

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tools.gpu_check.header import BLOCK_SIZE, CONSTANTS

Outputs = dict[str, Tensor]
_QUERIES = 512  # at a time, which bounds the scores' memory
_BITS = {CONSTANTS["FDVL_UINT8"]: 8, CONSTANTS["FDVL_UINT4"]: 4}
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    CONSTANTS["FDVL_IDENTITY"]: lambda x: x,
    CONSTANTS["FDVL_SILU"]: F.silu,
    CONSTANTS["FDVL_GELU"]: F.gelu,
    CONSTANTS["FDVL_GELU_TANH"]: lambda x: F.gelu(x, approximate="tanh"),
    CONSTANTS["FDVL_QUICK_GELU"]: lambda x: x * torch.sigmoid(1.702 * x),
}


def linear(op: Fields) -> Outputs:
    weights = torch.stack([expanded(op.weight, op.dtype, group) for group in range(op.weight.groups)])
    out = torch.einsum("rgi,gio->rgo", op.x.double(), weights.double())
    if op.bias is not None:
        out += op.bias
    activation = _ACTIVATIONS[op.activation]
    out = activation(out[..., : op.weight.out]) * (out[..., op.weight.out :] if op.weight.gated else 1)
    return {"out": out if op.residual is None else out + op.residual}


def embed(op: Fields) -> Outputs:
    return {"out": op.table[op.ids.long()].double()}


def norm(op: Fields) -> Outputs:
    total = (op.x if op.residual is None else op.x + op.residual).double()  # the rounded sum is normalised
    if op.bias is None:
        out = _unit_rms(total, op.epsilon) * op.weight
    else:
        out = _unit_rms(total - total.mean(-1, keepdim=True), op.epsilon) * op.weight + op.bias
    return {"out": out} if op.residual is None else {"out": out, "sum": total}


def varlen_attention(op: Fields) -> Outputs:
    spans = [op.qkv[start:end].unbind(1) for start, end in pairwise(op.cu_seqlens.tolist()) if end > start]
    outputs = []
    for query, key, value in spans:
        prefix = op.prefix or len(query)
        outputs.append(_attend(query[:prefix], key[:prefix], value[:prefix], op.scale, causal=False))
        if prefix < len(query):
            outputs.append(_attend(query[prefix:], key, value, op.scale, causal=True))
    return {"out": torch.cat(outputs)}


def shared_key_attention(op: Fields) -> Outputs:
    key, value = joined_keys(op)
    spans = zip(pairwise(op.cu_seqlens_q.tolist()), pairwise(op.cu_seqlens_k.tolist()), strict=True)
    parts = [
        (op.query[start:end], key[first:last], value[first:last]) for (start, end), (first, last) in spans
    ]
    return {"out": torch.cat([_attend(q, k, v, op.scale, causal=op.causal) for q, k, v in parts if len(q)])}


def rotate_qk(op: Fields) -> Outputs:
    query, key, value = op.qkv.double().unbind(1)
    rotated = [_rotate_halves(part, op.cos_sin) for part in (query, key)]
    return {"qkv": torch.stack([*rotated, value], 1)}


def rope_cache(op: Fields) -> Outputs:
    query, key, value = op.qkv.double().split([op.heads, op.kv_heads, op.kv_heads], 1)
    return {
        "query": _without_padding(_rotate_halves(query, op.cos_sin), op.step),
        "key_cache": _appended(op.key_cache, _rotate_halves(key, op.cos_sin), op.step),
        "value_cache": _appended(op.value_cache, value, op.step),
    }


def paged_attention(op: Fields) -> Outputs:
    return {"out": _attend_to_cache(op, op.key_cache, op.value_cache)}


def mla_rope_cache(op: Fields) -> Outputs:
    compressed, key = op.latent.double()[:, None].split([op.rank, op.rope_dim], -1)
    rows = torch.cat([_unit_rms(compressed, op.epsilon) * op.norm_weight, _rotate_pairs(key, op.cos_sin)], -1)
    rotary = _rotate_pairs(op.projected[..., op.nope_dim :].double(), op.cos_sin)
    query = torch.cat(
        [(op.projected[..., : op.nope_dim] if op.absorbed is None else op.absorbed).double(), rotary], -1
    )
    return {"query": _without_padding(query, op.step), "cache": _appended(op.cache, rows, op.step)}


def mla_attention(op: Fields) -> Outputs:
    return {"out": _attend_to_cache(op, op.cache, op.cache[..., : op.rank])}


def moe_route(op: Fields) -> Outputs:
    scores, _, choice = routing_scores(op)
    ids = _best(choice, op.top_k)
    weights = scores.gather(1, ids)
    if op.normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return {"ids": ids.double(), "weights": weights * op.scale}


def moe_experts(op: Fields) -> Outputs:
    out = torch.zeros_like(op.x, dtype=torch.float64) if op.shared is None else op.shared.double()
    for expert in op.ids.unique().tolist():
        tokens, places = torch.where(op.ids == expert)
        gate, up = (op.x[tokens].double() @ expanded(op.gate_up, op.dtype, expert).double()).chunk(2, -1)
        result = (gate * gate.sigmoid() * up) @ expanded(op.down, op.dtype, expert).double()
        out.index_add_(0, tokens, result * op.weights[tokens, places, None])
    return {"out": out}


def sample(op: Fields) -> Outputs:
    """By sorting. All rows have the same settings, but for their keys."""
    logits, rows = op.logits.double(), op.settings
    (temperature, top_p, min_p), top_k = rows[0, :3].view(torch.float32).tolist(), int(rows[0, 3])
    top, masked, _, adjusted = rows[0, 7:].tolist()
    values, tokens = logits.clone(), op.adjustments[:adjusted, 0].long()
    penalty, bias = op.adjustments[:adjusted, 1:].contiguous().view(torch.float32).double().unbind(1)
    values[:, tokens] = torch.where((seen := values[:, tokens]) > 0, seen / penalty, seen * penalty) + bias
    if masked:
        places = torch.arange(op.vocabulary, device=values.device)
        values[op.masks[:, places // 32] >> places % 32 & 1 == 0] = -torch.inf
    if temperature:
        weights = ((values - values.amax(1, keepdim=True)) / temperature).exp()
        best = weights.sort(descending=True).values[:, : top_k or None]
        needed = (best.cumsum(1) < top_p * best.sum(1, keepdim=True)).sum(1, keepdim=True)
        floor = best.gather(1, needed.clamp(max=best.shape[1] - 1)).clamp(min=min_p)
        values = torch.where(weights >= floor, weights / _clocks(rows[:, 4:6], op.vocabulary), -1)
    ids = torch.cat([values.argmax(1, keepdim=True), _best(logits, op.top)], 1)
    return {"ids": ids.double()} | ({} if top < 0 else {"logprobs": logits.log_softmax(1).gather(1, ids)})


def _clocks(keys: Tensor, count: int) -> Tensor:
    """Exponential variates from SplitMix64, for keys of two words."""
    z = keys.cpu().contiguous().numpy().view(np.uint64) + np.arange(
        1, count + 1, dtype=np.uint64
    ) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ z >> np.uint64(shift)) * np.uint64(factor)
    return torch.from_numpy(-np.log1p(-((z >> np.uint64(12)) + 0.5) * 2.0**-52)).to(keys.device)


BY_OP: dict[str, Callable[[Fields], Outputs]] = {
    reference.__name__: reference
    for reference in (
        *(linear, norm, varlen_attention, rotate_qk, rope_cache, paged_attention),
        *(mla_rope_cache, mla_attention, moe_route, moe_experts, embed, shared_key_attention, sample),
    )
}


def expanded(matrix: Fields, dtype: torch.dtype, group: int = 0) -> Tensor:
    """One matrix as [in, columns] of `dtype`, to which the kernels round quantized weights too."""
    data: Tensor = matrix.data[group]
    if not (bits := _BITS.get(matrix.dtype)):
        return data
    runs = data.unflatten(0, (-1, 5 if bits == 4 else len(data), 1))
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=data.device)[:, None]
    codes = (runs[:, :-1] >> shifts) & (2**bits - 1)
    scale, offset = runs[:, -1:, ..., None].contiguous().view(torch.bfloat16).float().unbind(-1)
    return (codes * scale).add_(offset).flatten(0, 2)[: vars(matrix)["in"]].to(dtype)


def joined_keys(op: Fields) -> tuple[Tensor, Tensor]:
    """Each head's whole keys, and its values."""
    own, value = op.keys_values.split([op.own_dim, op.value_dim], -1)
    return torch.cat([own, op.shared_keys[:, None, -op.shared_dim :].expand(-1, op.heads, -1)], -1), value


def routing_scores(op: Fields) -> tuple[Tensor, Tensor, Tensor]:
    """The experts' scores, the groups', and the values by which experts are chosen."""
    scores = op.logits.double().sigmoid() if op.sigmoid else op.logits.double().softmax(-1)
    grouped = (scores if op.bias is None else scores + op.bias).unflatten(1, (op.groups, -1))
    group_scores = grouped.topk(1 if op.bias is None else 2).values.sum(-1)
    kept = torch.zeros_like(group_scores).scatter_(1, _best(group_scores, op.top_groups), 1.0)
    return scores, group_scores, (grouped * kept[..., None]).flatten(1)


def sequences(step: Fields) -> Iterator[tuple[slice, int, Tensor, Tensor]]:
    """For each busy slot: its packed rows, its cached tokens, and every position's block and offset."""
    arrays = step.cu_seqlens_q[:-1], step.seq_lens_this_time, step.seq_lens_decoder
    for slot, (start, new, cached) in enumerate(torch.stack(arrays, 1).tolist()):
        if new:
            positions = torch.arange(cached + new, device=step.block_tables.device)
            blocks = step.block_tables[slot].long()[positions // BLOCK_SIZE]
            yield slice(start, start + new), cached, blocks, positions % BLOCK_SIZE


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def _unit_rms(x: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def _rotate(first: Tensor, second: Tensor, cos_sin: Tensor) -> list[Tensor]:
    cos, sin = cos_sin.double().chunk(2, 1)
    return [first * cos - second * sin, second * cos + first * sin]


def _rotate_halves(x: Tensor, cos_sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat(_rotate(low, high, cos_sin), -1)


def _rotate_pairs(x: Tensor, cos_sin: Tensor) -> Tensor:
    return torch.stack(_rotate(x[..., 0::2], x[..., 1::2], cos_sin), -1).flatten(2)


def _without_padding(rows: Tensor, step: Fields) -> Tensor:
    out = torch.zeros_like(rows)
    for tokens, _, _, _ in sequences(step):
        out[tokens] = rows[tokens]
    return out


def _appended(cache: Tensor, rows: Tensor, step: Fields) -> Tensor:
    """Only as many of the cache's last blocks as the table has entries: no others are handed out."""
    first = len(cache) - step.block_tables.numel()
    out = cache[first:].double()
    for tokens, cached, blocks, offsets in sequences(step):
        out[blocks[cached:] - first, :, offsets[cached:]] = rows[tokens]
    return out


def _attend_to_cache(op: Fields, keys: Tensor, values: Tensor) -> Tensor:
    out = op.query.new_zeros((*op.query.shape[:2], values.shape[-1]), dtype=torch.float64)
    for tokens, _, blocks, offsets in sequences(op.step):
        key, value = keys[blocks, :, offsets], values[blocks, :, offsets]
        out[tokens] = _attend(op.query[tokens], key, value, op.scale, causal=True)
    return out


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, *, causal: bool) -> Tensor:
    """[n, heads, d] against [m, kv_heads, d]. Causal queries are the last n of m."""
    query, key, value = query.double().unflatten(1, (key.shape[1], -1)), key.double(), value.double()
    positions = torch.arange(len(key), device=key.device)
    outputs = []
    for start in range(0, len(query), _QUERIES):
        scores = torch.einsum("nkrd,mkd->krnm", query[start : start + _QUERIES], key) * scale
        if causal:
            own = positions[-len(query) :][start : start + _QUERIES]
            scores = scores.masked_fill(positions > own[:, None], -torch.inf)
        outputs.append(torch.einsum("krnm,mkd->nkrd", scores.softmax(-1), value).flatten(1, 2))
    return torch.cat(outputs)
