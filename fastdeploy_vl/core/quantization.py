"""Weight-only quantization: weight = code * scale + offset, with unsigned codes of 8 or 4 bits.

A quantized matrix is int32 [rows, out], in files and in the kernels alike. A word holds the codes of 4 or 8
consecutive inputs, lowest bits first, or a bfloat16 scale (low half) and offset (high half). The inputs are
padded to whole groups of 32, and the padding's codes mean nothing.

    4 bits: for each group, 4 rows of codes and then its row of scales and offsets
    8 bits: 8 rows of codes for each group, and at the very end one row of scales and offsets
"""

import math
from dataclasses import dataclass

import numpy as np

from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32, Array, DType
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief

GROUP = 32
CODES_PER_WORD = 8  # of 4 bits
WORD: DType = np.dtype(np.int32)
_CHUNK = 1 << 17  # weights quantized at once, so that the temporaries stay in cache


@dataclass(frozen=True)
class Scheme:
    decoder_bits: int
    head_bits: int = 8


SCHEMES = {"wint8": Scheme(8), "wint4": Scheme(4)}


def check_scheme(name: object) -> None:
    if name is not None and not (isinstance(name, str) and name in SCHEMES):
        raise InputError(
            f"quantization must be {' or '.join(SCHEMES)}, not {brief(name)}. A checkpoint that is already "
            "quantized with GPTQ, AWQ, auto-round, compressed-tensors or bitsandbytes "
            "loads without this option"
        )


def word_rows(in_features: int, bits: int) -> int:
    groups = math.ceil(in_features / GROUP)
    return 5 * groups if bits == 4 else 8 * groups + 1


def quantize(weight: Array, bits: int) -> Array:
    """Finite [out, in] weights -> words [rows, out]."""
    out_features, in_features = weight.shape
    words = np.empty((word_rows(in_features, bits), out_features), WORD)
    step = max(_CHUNK // in_features, 16)
    for first in range(0, out_features, step):
        words[:, first : first + step] = _quantize_channels(weight[first : first + step], bits).T
    return words


def _quantize_channels(channels: Array, bits: int) -> Array:
    """[n, in] -> words [n, rows]"""
    values = channels.astype(FLOAT32, order="C")
    if padding := -values.shape[1] % GROUP:
        values = np.pad(values, ((0, 0), (0, padding)), "edge")
    values = values.reshape(-1, GROUP if bits == 4 else values.shape[1])
    starts = np.arange(0, values.size, values.shape[1])  # faster than reducing a short axis
    low, high = (extreme.reduceat(values.ravel(), starts)[:, None] for extreme in (np.minimum, np.maximum))
    if not np.isfinite(high - low).all():
        raise ValueError("it holds values that are not finite")
    offset = -_bfloat16_above(-low)
    scale = _bfloat16_above((high - offset) / (2**bits - 1))
    values -= offset
    values /= np.where(scale > 0, scale, 1)
    codes = np.rint(values, out=values).astype(np.uint8)
    if bits == 4:
        neighbours = codes.view(np.uint16)
        codes = (neighbours | neighbours >> 4).astype(np.uint8)
    pairs = scale.view(np.uint32) >> 16 | offset.view(np.uint32)
    return np.concatenate([codes.view(WORD), pairs.view(WORD)], axis=1).reshape(len(channels), -1)


def repack(codes: Array, scales: Array, zero_points: Array) -> Array:
    """Gives words [rows, out] that keep another tool's 4-bit codes: weight = (code - zero point) * scale.

    `codes` is words [out, in / 8]. The others are [out, groups], for our groups of 32 inputs.
    """
    outputs, groups = scales.shape
    words_per_group = GROUP // CODES_PER_WORD
    with np.errstate(over="ignore", invalid="ignore"):
        scale = scales.astype(BFLOAT16).astype(FLOAT32)
        offset = (-scale * zero_points).astype(BFLOAT16).astype(FLOAT32)
    if not (np.isfinite(scale).all() and np.isfinite(offset).all()):
        raise ValueError("its values are too large")
    padded = np.pad(codes, ((0, 0), (0, groups * words_per_group - codes.shape[1])))
    words = np.empty((outputs, groups, words_per_group + 1), WORD)
    words[:, :, :-1] = padded.reshape(outputs, groups, words_per_group)
    words[:, :, -1] = (scale.view(np.uint32) >> 16 | offset.view(np.uint32)).view(WORD)
    return words.reshape(outputs, -1).T


def dequantize(words: Array, in_features: int, bits: int, dtype: DType) -> Array:
    """Words [rows, out] -> weights [out, in]."""
    weight = np.empty((words.shape[1], in_features), dtype)
    rows_per_scale = word_rows(GROUP, bits) if bits == 4 else len(words)
    step = max(_CHUNK // in_features, 16)
    for first in range(0, len(weight), step):
        channels = words[:, first : first + step].T
        runs = channels.reshape(-1, rows_per_scale)
        code_words = np.ascontiguousarray(runs[:, :-1])
        codes = unpack_nibbles(code_words) if bits == 4 else code_words.view(np.uint8)
        scale, offset = np.hsplit(np.ascontiguousarray(runs[:, -1:]).view(BFLOAT16).astype(FLOAT32), 2)
        values = codes * scale + offset
        weight[first : first + step] = values.reshape(len(channels), -1)[:, :in_features]
    return weight


def unpack_nibbles(words: Array) -> Array:
    """Words [n, count] -> uint8 [n, 8 * count], lowest bits first."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    spread: Array = (pairs | pairs << 4) & np.uint16(0x0F0F)
    return spread.view(np.uint8)


def pack_nibbles(codes: Array) -> Array:
    """Uint8 [n, count] -> words [n, count / 8], lowest bits first. The last word is padded with zeros."""
    padded = np.ascontiguousarray(np.pad(codes, ((0, 0), (0, -codes.shape[1] % CODES_PER_WORD))))
    neighbours = padded.view(np.uint16)
    packed: Array = (neighbours | neighbours >> 4).astype(np.uint8)
    return packed.view(WORD)


def _bfloat16_above(values: Array) -> Array:
    """Float32 rounded upwards to bfloat16, so that the codes' range covers every weight."""
    bits = values.view(np.uint32)
    rounded: Array = (np.where(values > 0, bits + 0xFFFF, bits) & np.uint32(0xFFFF0000)).view(FLOAT32)
    return rounded
