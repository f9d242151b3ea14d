"""Computes in float64 what each op must write.

Each reference takes the fields of the op's struct, and returns the outputs by name.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from types import SimpleNamespace as Fields

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tools.gpu_check.header import BLOCK_SIZE, CONSTANTS

Outputs = dict[str, Tensor]
INT4_GROUP_ROWS = 5  # A 4-bit group has four rows of codes, and one of scales and offsets.
_QUERIES = 512  # This many attend at a time, which bounds the scores' memory.
_BITS = {CONSTANTS["FDVL_UINT8"]: 8, CONSTANTS["FDVL_UINT4"]: 4}
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    CONSTANTS["FDVL_IDENTITY"]: lambda x: x,
    CONSTANTS["FDVL_SILU"]: F.silu,
    CONSTANTS["FDVL_GELU"]: F.gelu,
    CONSTANTS["FDVL_GELU_TANH"]: lambda x: F.gelu(x, approximate="tanh"),
    CONSTANTS["FDVL_QUICK_GELU"]: lambda x: x * torch.sigmoid(1.702 * x),
}


def linear(op: Fields) -> Outputs:
    weights = torch.stack([dequantized(op.weight, op.dtype, group) for group in range(op.weight.groups)])
    out = torch.einsum("rgi,gio->rgo", op.x.double(), weights.double())
    if op.bias is not None:
        out += op.bias
    activation = _ACTIVATIONS[op.activation]
    result = activation(out[..., : op.weight.out])
    if op.weight.gated:
        result = result * out[..., op.weight.out :]
    if op.residual is not None:
        result = result + op.residual
    return {"out": result}


def embed(op: Fields) -> Outputs:
    return {"out": op.table[op.ids.long()].double()}


def norm(op: Fields) -> Outputs:
    total = op.x if op.residual is None else op.x + op.residual
    total = total.double()  # The sum is normalised after it has been rounded.
    if op.bias is None:
        out = _unit_rms(total, op.epsilon) * op.weight
    else:
        out = _unit_rms(total - total.mean(-1, keepdim=True), op.epsilon) * op.weight + op.bias
    return {"out": out} if op.residual is None else {"out": out, "sum": total}


def varlen_attention(op: Fields) -> Outputs:
    outputs = []
    for start, end in pairwise(op.cu_seqlens.tolist()):
        if end <= start:
            continue
        query, key, value = op.qkv[start:end].unbind(1)
        prefix = op.prefix or len(query)
        outputs.append(_attend(query[:prefix], key[:prefix], value[:prefix], op.scale, causal=False))
        if prefix < len(query):
            outputs.append(_attend(query[prefix:], key, value, op.scale, causal=True))
    return {"out": torch.cat(outputs)}


def shared_key_attention(op: Fields) -> Outputs:
    key, value = joined_keys(op)
    query_spans = pairwise(op.cu_seqlens_q.tolist())
    key_spans = pairwise(op.cu_seqlens_k.tolist())
    outputs = []
    for (start, end), (key_start, key_end) in zip(query_spans, key_spans, strict=True):
        if end > start:
            keys = slice(key_start, key_end)
            outputs.append(_attend(op.query[start:end], key[keys], value[keys], op.scale, causal=op.causal))
    return {"out": torch.cat(outputs)}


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
    normalised = _unit_rms(compressed, op.epsilon) * op.norm_weight
    rows = torch.cat([normalised, _rotate_pairs(key, op.cos_sin)], -1)
    rotary = _rotate_pairs(op.projected[..., op.nope_dim :].double(), op.cos_sin)
    unrotated = op.projected[..., : op.nope_dim] if op.absorbed is None else op.absorbed
    query = torch.cat([unrotated.double(), rotary], -1)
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
        gate_up = dequantized(op.gate_up, op.dtype, expert).double()
        down = dequantized(op.down, op.dtype, expert).double()
        gate, up = (op.x[tokens].double() @ gate_up).chunk(2, -1)
        result = (gate * gate.sigmoid() * up) @ down
        out.index_add_(0, tokens, result * op.weights[tokens, places, None])
    return {"out": out}


def sample(op: Fields) -> Outputs:
    """Samples by sorting. All rows have the same settings, but for their keys."""
    settings = op.settings[0]  # These are the words of an FdvlSampleRow.
    temperature, top_p, min_p = settings[:3].view(torch.float32).tolist()
    top_k = int(settings[3])
    top, masked, _, adjustments = settings[7:].tolist()
    keys = op.settings[:, 4:6]

    logits = op.logits.double()
    values = _adjusted(logits, op.adjustments[:adjustments])
    if masked:
        tokens = torch.arange(op.vocabulary, device=values.device)
        allowed = (op.masks[:, tokens // 32] >> (tokens % 32)) & 1
        values[allowed == 0] = -torch.inf
    if temperature:
        weights = ((values - values.amax(1, keepdim=True)) / temperature).exp()
        threshold = _threshold(weights, top_k, top_p).clamp(min=min_p)
        values = torch.where(weights >= threshold, weights / _clocks(keys, op.vocabulary), -1)

    ids = torch.cat([values.argmax(1, keepdim=True), _best(logits, op.top)], 1)
    outputs = {"ids": ids.double()}
    if top >= 0:
        outputs["logprobs"] = logits.log_softmax(1).gather(1, ids)
    return outputs


def _adjusted(logits: Tensor, adjustments: Tensor) -> Tensor:
    """Returns a copy of the logits after penalties and biases. Each adjustment is an FdvlAdjustment."""
    tokens = adjustments[:, 0].long()
    penalty, bias = adjustments[:, 1:].contiguous().view(torch.float32).double().unbind(1)
    values = logits.clone()
    before = values[:, tokens]
    values[:, tokens] = torch.where(before > 0, before / penalty, before * penalty) + bias
    return values


def _threshold(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Returns the lowest weight of each row that top-k and then top-p keep."""
    best = weights.sort(descending=True).values
    if top_k:
        best = best[:, :top_k]
    wanted_mass = top_p * best.sum(1, keepdim=True)
    last_kept = (best.cumsum(1) < wanted_mass).sum(1, keepdim=True)
    return best.gather(1, last_kept.clamp(max=best.shape[1] - 1))


def _clocks(keys: Tensor, count: int) -> Tensor:
    """Returns `count` exponential variates for each key of two words, by SplitMix64."""
    seeds = keys.cpu().contiguous().numpy().view(np.uint64)
    z = seeds + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z = z ^ (z >> np.uint64(31))
    uniform = ((z >> np.uint64(12)) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log1p(-uniform)).to(keys.device)


BY_OP: dict[str, Callable[[Fields], Outputs]] = {
    reference.__name__: reference
    for reference in (
        linear,
        norm,
        varlen_attention,
        rotate_qk,
        rope_cache,
        paged_attention,
        mla_rope_cache,
        mla_attention,
        moe_route,
        moe_experts,
        embed,
        shared_key_attention,
        sample,
    )
}


def dequantized(matrix: Fields, dtype: torch.dtype, group: int = 0) -> Tensor:
    """Returns one matrix as [in, columns] of `dtype`, to which the kernels round quantized weights too."""
    data: Tensor = matrix.data[group]
    bits = _BITS.get(matrix.dtype)
    if not bits:
        return data
    # The rows come in runs, and the last row of each run holds its scales and offsets.
    run_rows = INT4_GROUP_ROWS if bits == 4 else len(data)
    runs = data.unflatten(0, (-1, run_rows, 1))
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=data.device)[:, None]
    codes = (runs[:, :-1] >> shifts) & (2**bits - 1)
    scale, offset = runs[:, -1:, ..., None].contiguous().view(torch.bfloat16).float().unbind(-1)
    weights = (codes * scale).add_(offset).flatten(0, 2)
    inputs = vars(matrix)["in"]
    return weights[:inputs].to(dtype)


def joined_keys(op: Fields) -> tuple[Tensor, Tensor]:
    """Returns each head's whole keys, and its values."""
    own, value = op.keys_values.split([op.own_dim, op.value_dim], -1)
    shared = op.shared_keys[:, None, -op.shared_dim :].expand(-1, op.heads, -1)
    return torch.cat([own, shared], -1), value


def routing_scores(op: Fields) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the experts' scores, the groups', and the values by which experts are chosen."""
    scores = op.logits.double().sigmoid() if op.sigmoid else op.logits.double().softmax(-1)
    biased = scores if op.bias is None else scores + op.bias
    grouped = biased.unflatten(1, (op.groups, -1))
    counted_experts = 1 if op.bias is None else 2
    group_scores = grouped.topk(counted_experts).values.sum(-1)
    kept = torch.zeros_like(group_scores).scatter_(1, _best(group_scores, op.top_groups), 1.0)
    return scores, group_scores, (grouped * kept[..., None]).flatten(1)


def sequences(step: Fields) -> Iterator[tuple[slice, int, Tensor, Tensor]]:
    """Yields each busy slot's packed rows, its cached tokens, and every position's block and offset."""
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
    """Returns the cache with the step's rows appended.

    It keeps only as many of the last blocks as the table has entries, since no others are handed out.
    """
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
    """Attends from [n, heads, d] to [m, kv_heads, d]. Causal queries are the last n of m."""
    kv_heads = key.shape[1]
    query = query.double().unflatten(1, (kv_heads, -1))
    key, value = key.double(), value.double()
    positions = torch.arange(len(key), device=key.device)
    outputs = []
    for start in range(0, len(query), _QUERIES):
        scores = torch.einsum("nkrd,mkd->krnm", query[start : start + _QUERIES], key) * scale
        if causal:
            own = positions[-len(query) :][start : start + _QUERIES]
            scores = scores.masked_fill(positions > own[:, None], -torch.inf)
        outputs.append(torch.einsum("krnm,mkd->nkrd", scores.softmax(-1), value).flatten(1, 2))
    return torch.cat(outputs)
