"""Stand-ins for the attention kernels, with the limits of those in custom_ops/gpu_ops/append_attn."""

import itertools

import numpy as np

from tests.in_fastdeploy.shim import source
from tests.in_fastdeploy.shim.arrays import kernel, on_arrays, softmax
from tests.in_fastdeploy.shim.gpu import GPU, SIXTEEN_BITS, require, require_multiple

QUERY_RATIOS = source.attention_templates("GROUP_SIZE")
HEAD_SIZES = source.attention_templates("HEAD_DIM")
BLOCK_SIZES = source.attention_templates("BLOCK_SIZE")
LATENT_HEADS = source.dispatched("append_attn/utils.cuh", "DISPATCH_MLA_GROUP_SIZE")
LATENT_RANKS = source.dispatched("append_attn/utils.cuh", "DISPATCH_MLA_HEAD_DIM")
_QUERIES = 512  # at a time


def attend(query, keys, values, scale, causal=True):
    """[tokens, heads, size] each. The queries are those of the last tokens."""
    if GPU.warming_up:
        return np.zeros((*query.shape[:2], values.shape[2]), query.dtype)
    if len(query) > _QUERIES:
        seen = len(keys) - (len(query) - _QUERIES) * causal
        first = attend(query[:_QUERIES], keys[:seen], values[:seen], scale, causal)
        return np.concatenate([first, attend(query[_QUERIES:], keys, values, scale, causal)])
    keys, values = (x.repeat(query.shape[1] // x.shape[1], 1).transpose(1, 0, 2) for x in (keys, values))
    scores = query.transpose(1, 0, 2) @ keys.transpose(0, 2, 1) * np.float32(scale)
    if causal:
        scores[:, ~np.tri(*scores.shape[1:], scores.shape[2] - len(query), dtype=bool)] = -np.inf
    return (softmax(scores) @ values).transpose(1, 0, 2)


def places(cache, table, positions):
    """Indexes a [blocks, heads, block size, size] cache as [tokens, heads, size]."""
    blocks = table[positions // cache.shape[2]]
    assert (blocks >= 0).all()
    assert table.max() < len(cache)
    require("attention", dtype=(GPU.dtype, SIXTEEN_BITS), block_size=(cache.shape[2], BLOCK_SIZES))
    return blocks, slice(None), positions % cache.shape[2]


def slots(starts, cached, lengths):
    """Each busy slot, with its rows and their positions. The starts of idle ones may be stale."""
    for slot in np.flatnonzero(lengths):
        steps = np.arange(lengths.flat[slot])
        yield slot, starts.flat[slot] + steps, cached.flat[slot] + steps


@kernel
def get_block_shape_and_split_kv_block(encoder, cached, lengths, *buffers):
    """Only the maxima: the tiling means nothing to a stand-in."""
    encoder, cached, lengths = (x.ravel()[: lengths.size] for x in (encoder, cached, lengths))
    totals, busy = cached + lengths, lengths > 0
    groups = (
        lengths,
        encoder,
        cached,
        totals[busy],
        cached[busy & (encoder == 0)],
        totals[busy & (cached > 0)],
    )
    buffers[5][:6] = [group.max(initial=0) for group in groups]


@kernel
def append_attention(qkv, keys, values, _encoder, cached, lengths, _slots, starts, tables, *rest):
    rope, bias, rotates_halves, rope_per_slot = rest[10], rest[12], rest[30], rest[31]
    kv_heads, size = keys.shape[1], keys.shape[3]
    qkv = qkv.reshape(len(qkv), -1, size)
    heads = qkv.shape[1] - 2 * kv_heads
    assert (bias, rotates_halves) == (None, True)
    require("append_attention", head_size=(size, HEAD_SIZES), query_ratio=(heads / kv_heads, QUERY_RATIOS))
    out = np.zeros((len(qkv), heads, size), qkv.dtype)
    assert tables.max() < len(keys)
    for slot, rows, positions in itertools.islice(
        slots(starts, cached, lengths), 1 if GPU.warming_up else None
    ):
        cos, sin = (rope[slot] if rope_per_slot else rope)[:, 0, positions, :, : size // 2]
        left, right = np.split(qkv[rows, :-kv_heads], 2, -1)
        turned = np.concatenate([left * cos - right * sin, right * cos + left * sin], -1)
        new, known = (places(keys, tables[slot], p) for p in (positions, np.arange(positions[-1] + 1)))
        keys[new], values[new] = turned[:, heads:], qkv[rows, -kv_heads:]
        out[rows] = attend(turned[:, :heads], keys[known], values[known], size**-0.5)
    return out.reshape(len(out), -1)


def flash_attention(query, key, value, starts, key_starts, scale, causal):
    """Sees only what it is given, which is why FastDeploy's MLA prefill ignores the cache."""
    require("flash_attn", dtype=(GPU.dtype, SIXTEEN_BITS), head_size=(query.shape[2], range(8, 257, 8)))
    out = np.zeros_like(query)
    for rows, seen in zip(*(itertools.pairwise(x.ravel()) for x in (starts, key_starts)), strict=True):
        rows, seen = slice(*rows), slice(*seen)
        if rows.stop > rows.start:
            out[rows] = attend(query[rows], key[seen], value[seen], scale, causal)
    return out, None


@on_arrays
def flash_attn_unpadded(query, key, value, starts, key_starts, _longest, _longest_key, scale, **options):
    return flash_attention(query, key, value, starts, key_starts, scale, options.get("causal", False))


@on_arrays
def flash_attention_v3_varlen(query, key, value, starts, key_starts, *_longest, softmax_scale, causal):
    require("flash_attention_v3", sm=(GPU.architecture, [90]))
    return flash_attention(query, key, value, starts, key_starts, softmax_scale, causal)


@kernel
def fused_rotary_position_encoding(query, key, positions, table, _size, rotates_halves):
    assert not rotates_halves
    cos, sin = np.split(table[positions][:, None], 2, -1)
    for x in (query, key):
        even, odd = x[..., ::2].copy(), x[..., 1::2].copy()
        x[..., ::2], x[..., 1::2] = even * cos - odd * sin, odd * cos + even * sin


def write_latents(latent, rotary, cache, cached, starts, tables, lengths):
    require_multiple("mla_write_cache", rank=(latent.shape[1], 8), rotary_size=(rotary.shape[2], 8))
    for slot, rows, positions in slots(starts, cached, lengths):
        cache[places(cache, tables[slot], positions)] = np.concatenate([latent[rows, None], rotary[rows]], -1)


@kernel
def prefill_mla_write_cache(latent, rotary, cache, encoder, cached, _slots, starts, tables, *_rest):
    write_latents(latent, rotary, cache, cached, starts, tables, encoder)


@kernel
def decode_mla_write_cache(latent, rotary, cache, cached, encoder, _slots, starts, tables, *_rest):
    write_latents(latent, rotary, cache, cached, starts, tables, (encoder == 0) & (cached > 0))


@kernel
def multi_head_latent_attention(query, cache, _values, cached, lengths, starts, _slots, tables, *rest):
    rank, scale = rest[22], rest[24]
    query = query.reshape(len(query), -1, cache.shape[3])
    require("multi_head_latent_attention", heads=(query.shape[1], LATENT_HEADS), rank=(rank, LATENT_RANKS))
    out = np.zeros((*query.shape[:2], rank), query.dtype)
    for slot, rows, positions in slots(starts, cached, lengths):
        if cached.flat[slot]:
            known = cache[places(cache, tables[slot], np.arange(positions[-1] + 1))]
            out[rows] = attend(query[rows], known, known[..., :rank], scale)
    return out.reshape(len(out), -1)


@kernel
def merge_prefill_decode_output(prefilled, decoded, encoder, cached, lengths, starts, *_sizes):
    for slot, rows, _ in slots(starts, cached, lengths):
        if not encoder.flat[slot]:
            prefilled[rows] = decoded[rows]
