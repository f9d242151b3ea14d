"""Attention: over whole images for the vision towers, and causally over the paged KV cache for the decoder.

The code here is the plain-Paddle reference. `native.Op` runs the kernel of the same name instead, if it can.
"""

from itertools import pairwise

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.devices import device_of
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.step import BLOCK_SIZE, Sequence, Step

_MASKED_SCORE = -1e30  # It is finite, so that a mask can multiply it by zero.
# The references take this many queries at a time, so that their memory too is linear in the keys.
_REFERENCE_QUERIES = 256


@native.Op
def varlen_attention(qkv: Tensor, cu_seqlens: Tensor, heads: int, scale: float) -> Tensor:
    """Lets each token attend to its whole sequence.

    [tokens, 3 * heads * head_dim] -> [tokens, heads * head_dim]
    """
    if native.in_graph(qkv):
        return _varlen_attention_graph(qkv, cu_seqlens, heads, scale)
    query, key, value = qkv.reshape([qkv.shape[0], 3, heads, -1]).unbind(1)
    spans = [slice(start, end) for start, end in pairwise(cu_seqlens.tolist()) if end > start]
    return paddle.concat(
        [_attend(query[span], key[span], value[span], scale, causal=False) for span in spans]
    )


@native.Op
def prefix_attention(qkv: Tensor, cu_seqlens: Tensor, heads: int, scale: float, prefix: int) -> Tensor:
    """Works like `varlen_attention`, but is causal after each sequence's first `prefix` tokens."""
    if native.in_graph(qkv):
        return _varlen_attention_graph(qkv, cu_seqlens, heads, scale, _prefix_mask(cu_seqlens, prefix))
    query, key, value = qkv.reshape([qkv.shape[0], 3, heads, -1]).unbind(1)
    outputs = []
    for start, end in pairwise(cu_seqlens.tolist()):
        middle = min(start + prefix, end)
        if middle > start:
            first = slice(start, middle)
            outputs.append(_attend(query[first], key[first], value[first], scale, causal=False))
        if end > middle:
            outputs.append(_attend(query[middle:end], key[start:end], value[start:end], scale, causal=True))
    return paddle.concat(outputs)


def _prefix_mask(cu_seqlens: Tensor, prefix: int) -> Tensor:
    """Returns what `prefix_attention` adds to a sequence's scores in a static graph."""
    keys = paddle.arange(cu_seqlens[1], dtype="int32")
    last_seen = keys.clip(min=prefix - 1).unsqueeze(1)
    return (keys > last_seen).astype("float32") * _MASKED_SCORE


def _varlen_attention_graph(
    qkv: Tensor, cu_seqlens: Tensor, heads: int, scale: float, mask: Tensor | None = None
) -> Tensor:
    """Attends in a static graph, holding one head's scores at a time.

    All sequences must have one length, as tiles, windows or a single image do.
    """
    width = qkv.shape[1] // 3
    sequences = paddle.shape(cu_seqlens)[0] - 1
    parts = qkv.reshape([sequences, -1, 3 * width]).split(3 * heads, axis=2)
    queries, keys, values = parts[:heads], parts[heads:-heads], parts[-heads:]
    outputs = []
    for query, key, value in zip(queries, keys, values, strict=True):
        scores = paddle.matmul(query * scale, key, transpose_y=True)
        if mask is not None:
            scores = scores + mask
        outputs.append(paddle.matmul(F.softmax(scores), value))
    return paddle.concat(outputs, axis=2).reshape([qkv.shape[0], width])


@native.Op
def shared_key_attention(
    query: Tensor,
    keys_values: Tensor,
    shared_keys: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    heads: int,
    value_dim: int,
    scale: float,
    causal: bool,
) -> Tensor:
    """Attends to keys that end in a part which all heads share. Only GPUs have a kernel for it.

    A key is a head's own part, followed by the end of its row of `shared_keys`.

    [tokens, heads * (own + shared)] against [keys, heads * (own + value_dim)] -> [tokens, heads * value_dim]
    """
    query = query.reshape([query.shape[0], heads, -1])
    keys_values = keys_values.reshape([keys_values.shape[0], heads, -1])
    own = keys_values[:, :, :-value_dim]
    value = keys_values[:, :, -value_dim:]
    shared_dim = query.shape[2] - own.shape[2]
    shared = shared_keys[:, -shared_dim:].astype("float32").unsqueeze(1)
    key = paddle.concat([own.astype("float32"), shared.tile([1, heads, 1])], axis=2)
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return paddle.concat(
        [
            _attend(query[start:end], key[first:last], value[first:last], scale, causal=causal)
            for (start, end), (first, last) in spans
            if end > start
        ]
    )


@native.Op
def paged_attention(query: Tensor, keys: Tensor, values: Tensor, step: Step, scale: float) -> Tensor:
    """Attends causally over KV caches that already hold this step's tokens.

    [tokens, heads * head_dim] -> [tokens, heads * head_dim]
    """
    out = paddle.zeros_like(query)
    query = query.reshape([query.shape[0], -1, keys.shape[-1]])
    for sequence in step.sequences():
        key = _cached_rows(keys, sequence)
        value = _cached_rows(values, sequence)
        out[sequence.tokens] = _attend(query[sequence.tokens], key, value, scale, causal=True)
    return out


@native.Op
def mla_attention(query: Tensor, cache: Tensor, step: Step, rank: int, scale: float) -> Tensor:
    """Attends causally over a cache of latents, in which a row is both key and value.

    [tokens, heads * (rank + rope)] -> [tokens, heads * rank]
    """
    out = paged_attention.reference(query, cache, cache, step, scale)
    return out.reshape([query.shape[0], -1, cache.shape[-1]])[:, :, :rank].flatten(1)


def _cached_rows(cache: Tensor, sequence: Sequence) -> Tensor:
    """Returns [positions, kv_heads, width]. It uses `embedding`, as `gather` has no float16 on the CPU."""
    _, kv_heads, _, width = cache.shape
    heads = paddle.arange(kv_heads, device=cache.place) * BLOCK_SIZE
    starts = to_tensor(sequence.blocks * kv_heads * BLOCK_SIZE + sequence.offsets, device_of(cache))
    return F.embedding(starts.unsqueeze(1) + heads, cache.reshape([-1, width]))


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, *, causal: bool) -> Tensor:
    """Computes one sequence's attention in float32. Causal queries are the last n of the m positions.

    [n, heads, d] against [m, kv_heads, d] -> [n, heads * value_dim]
    """
    count, heads, width = query.shape
    length, kv_heads, _ = key.shape
    key = key.astype("float32").transpose([1, 2, 0]).contiguous()
    value = value.astype("float32").transpose([1, 0, 2]).contiguous()
    outputs = []
    for start in range(0, count, _REFERENCE_QUERIES):
        rows = query[start : start + _REFERENCE_QUERIES].astype("float32").transpose([1, 0, 2])
        scaled = rows.reshape([kv_heads, -1, width]).contiguous() * scale
        scores = paddle.matmul(scaled, key).reshape([heads, -1, length])
        if causal:
            masked = paddle.full(scores.shape[1:], -float("inf"), "float32", device=scores.place)
            first_query_position = length - count + start
            scores += masked.triu(first_query_position + 1)
        weights = F.softmax(scores).reshape([kv_heads, -1, length])
        mixed = paddle.matmul(weights, value).reshape([heads, -1, value.shape[2]])
        mixed = mixed.transpose([1, 0, 2]).flatten(1)
        outputs.append(mixed)
    return paddle.concat(outputs).astype(query.dtype)
