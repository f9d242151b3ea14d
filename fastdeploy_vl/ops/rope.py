"""Rotary positions; the decoder's are fused with the write to the paged cache.

`cos_sin` is float32 [tokens, width]: each token's cosines, then its sines.
"""

import paddle
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.devices import device_of
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.dense import add_norm_reference
from fastdeploy_vl.ops.step import Step
from fastdeploy_vl.ops.strides import contiguous

_FLOAT16_LIMIT = 65519.996  # This is the last float32 that rounds to a finite float16.


@native.Op
def rotate_qk(qkv: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotates the queries and keys of [tokens, 3 * heads * head_dim]. It may overwrite `qkv`."""
    head_dim = cos_sin.shape[1]
    query, key, value = paddle.chunk(qkv.reshape([-1, qkv.shape[1] // head_dim, head_dim]), 3, axis=1)
    return paddle.concat(
        [_rotate_halves(query, cos_sin), _rotate_halves(key, cos_sin), value], axis=1
    ).flatten(1)


@native.Op
def rope_cache(qkv: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
    """Rotates queries and keys, appends keys and values to their caches, and returns the queries.

    qkv: [tokens, (heads + 2 * kv_heads) * head_dim]. Caches: [blocks, kv_heads, 64, head_dim].
    """
    _, kv_heads, _, head_dim = keys.shape
    query, key, value = paddle.split(
        qkv.reshape([qkv.shape[0], -1, head_dim]), [-1, kv_heads, kv_heads], axis=1
    )
    _append(keys, _rotate_halves(key, cos_sin), step)
    _append(values, value, step)
    return _without_padding(_rotate_halves(query, cos_sin).flatten(1), step)


@native.Op
def mla_rope_cache(
    projected: Tensor,
    absorbed: Tensor | None,
    latent: Tensor,
    norm_weight: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    step: Step,
    heads: int,
    epsilon: float,
) -> Tensor:
    """Appends the normalised latent and its rotated key, and returns queries that match such rows.

    projected: [tokens, heads * (nope + rope)]. absorbed: [tokens, heads * rank]; without it, the
    queries match expanded keys. latent: [tokens, rank + rope]. cache: [blocks, 1, 64, rank + rope].
    """
    tokens, rope = cos_sin.shape
    (rank,) = norm_weight.shape
    compressed, _ = add_norm_reference(latent[:, :rank], None, norm_weight, None, epsilon)
    key = _rotate_pairs(latent[:, None, rank:], cos_sin)
    _append(cache, paddle.concat([compressed[:, None], key], axis=-1), step)
    projected = projected.reshape([tokens, heads, -1])
    unrotated = projected[:, :, :-rope] if absorbed is None else absorbed.reshape([tokens, heads, rank])
    rotary = _rotate_pairs(projected[:, :, -rope:], cos_sin)
    return _without_padding(paddle.concat([unrotated, rotary], axis=-1).flatten(1), step)


def _rotate(first: Tensor, second: Tensor, cos_sin: Tensor) -> list[Tensor]:
    cos, sin = map(contiguous, paddle.chunk(cos_sin.unsqueeze(1), 2, axis=-1))
    first = contiguous(first).astype("float32")
    second = contiguous(second).astype("float32")
    return [first * cos - second * sin, second * cos + first * sin]


def _rotate_halves(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotates each value of a head's first half with its counterpart in the second, as GPT-NeoX does."""
    low, high = paddle.chunk(x, 2, axis=-1)
    return paddle.concat(_rotate(low, high, cos_sin), axis=-1).astype(x.dtype)


def _rotate_pairs(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotates neighbouring values with each other, which is interleaved RoPE."""
    return paddle.stack(_rotate(x[..., 0::2], x[..., 1::2], cos_sin), axis=-1).flatten(2).astype(x.dtype)


def _append(cache: Tensor, rows: Tensor, step: Step) -> None:
    """Writes [tokens, kv_heads, width] rows to their places."""
    if cache.dtype == paddle.float16:
        # What float16 cannot hold becomes NaN, which fails its request. An infinite key could go unnoticed.
        rows = contiguous(rows).astype("float32")
        not_a_number = paddle.full(rows.shape, float("nan"), "float32", device=rows.place)
        rows = paddle.where(rows.clip(-_FLOAT16_LIMIT, _FLOAT16_LIMIT) == rows, rows, not_a_number)
    heads = paddle.arange(cache.shape[1], device=cache.place).unsqueeze(0)
    for tokens, cached, blocks, offsets in step.sequences():
        block = to_tensor(blocks[cached:, None], device_of(cache))
        offset = to_tensor(offsets[cached:, None], device_of(cache))
        paddle.index_put_(cache, (block, heads, offset), rows[tokens].astype(cache.dtype).contiguous())


def _without_padding(rows: Tensor, step: Step) -> Tensor:
    """Returns a copy in which the rows that belong to no sequence are zero."""
    out = paddle.zeros_like(rows)
    for sequence in step.sequences():
        out[sequence.tokens] = rows[sequence.tokens]
    return out
