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

GROUP = 32  # inputs
CODES_PER_WORD = 8  # A word holds this many 4-bit codes.
WORD: DType = np.dtype(np.int32)
_CHUNK_WEIGHTS = 1 << 17  # This many weights are converted at once, so that the temporaries stay in cache.
_MIN_CHUNK_CHANNELS = 16  # A chunk has at least this many output channels, however long they are.


@dataclass(frozen=True)
class Scheme:
    """The bits that a quantization scheme gives to the decoder's layers and to the LM head."""

    decoder_bits: int
    head_bits: int = 8


SCHEMES = {"wint8": Scheme(8), "wint4": Scheme(4)}


def check_scheme(name: object) -> None:
    """Rejects a value of the option `quantization` that names no scheme."""
    if name is None:
        return
    if not isinstance(name, str) or name not in SCHEMES:
        raise InputError(
            f"quantization must be {' or '.join(SCHEMES)}, not {brief(name)}. A checkpoint that is already "
            "quantized with GPTQ, AWQ, auto-round, compressed-tensors or bitsandbytes "
            "loads without this option"
        )


def word_rows(in_features: int, bits: int) -> int:
    """Returns the number of rows of a quantized matrix, in the layout that is described above."""
    groups = math.ceil(in_features / GROUP)
    if bits == 4:
        return (4 + 1) * groups
    return 8 * groups + 1


def quantize(weight: Array, bits: int) -> Array:
    """Quantizes finite weights [out, in] to words [rows, out]."""
    out_features, in_features = weight.shape
    words = np.empty((word_rows(in_features, bits), out_features), WORD)
    step = _channels_per_chunk(in_features)
    for first in range(0, out_features, step):
        chunk = slice(first, first + step)
        words[:, chunk] = _quantize_channels(weight[chunk], bits).T
    return words


def _channels_per_chunk(in_features: int) -> int:
    return max(_CHUNK_WEIGHTS // in_features, _MIN_CHUNK_CHANNELS)


def _quantize_channels(channels: Array, bits: int) -> Array:
    """Quantizes output channels [n, in] to words [n, rows]."""
    values = channels.astype(FLOAT32, order="C")
    padding = -values.shape[1] % GROUP
    if padding:
        values = np.pad(values, ((0, 0), (0, padding)), "edge")
    inputs_per_scale = GROUP if bits == 4 else values.shape[1]
    values = values.reshape(-1, inputs_per_scale)

    # `reduceat` is faster than reducing a short axis.
    starts = np.arange(0, values.size, inputs_per_scale)
    low = np.minimum.reduceat(values.ravel(), starts)[:, None]
    high = np.maximum.reduceat(values.ravel(), starts)[:, None]
    if not np.isfinite(high - low).all():
        raise ValueError("it holds values that are not finite")
    max_code = 2**bits - 1
    offset = -_round_up_to_bfloat16(-low)
    scale = _round_up_to_bfloat16((high - offset) / max_code)

    values -= offset
    values /= np.where(scale > 0, scale, 1)
    codes = np.rint(values, out=values).astype(np.uint8)
    if bits == 4:
        codes = _join_nibbles(codes)
    words = np.concatenate([codes.view(WORD), _pack_scale_and_offset(scale, offset)], axis=1)
    return words.reshape(len(channels), -1)


def _pack_scale_and_offset(scale: Array, offset: Array) -> Array:
    """Returns one word for each pair. Both are float32 arrays whose values are exact in bfloat16."""
    pairs: Array = (scale.view(np.uint32) >> 16) | offset.view(np.uint32)
    return pairs.view(WORD)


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
    padding = groups * words_per_group - codes.shape[1]
    padded = np.pad(codes, ((0, 0), (0, padding)))
    words = np.empty((outputs, groups, words_per_group + 1), WORD)
    words[:, :, :-1] = padded.reshape(outputs, groups, words_per_group)
    words[:, :, -1] = _pack_scale_and_offset(scale, offset)
    return words.reshape(outputs, -1).T


def dequantize(words: Array, in_features: int, bits: int, dtype: DType) -> Array:
    """Turns words [rows, out] back into weights [out, in]."""
    weight = np.empty((words.shape[1], in_features), dtype)
    rows_per_scale = word_rows(GROUP, bits) if bits == 4 else len(words)
    step = _channels_per_chunk(in_features)
    for first in range(0, len(weight), step):
        chunk = slice(first, first + step)
        channels = words[:, chunk].T
        runs = channels.reshape(-1, rows_per_scale)  # Each has its codes, and then its scale and offset.
        code_words = np.ascontiguousarray(runs[:, :-1])
        scale_words = np.ascontiguousarray(runs[:, -1:])
        codes = unpack_nibbles(code_words) if bits == 4 else code_words.view(np.uint8)
        scale, offset = np.hsplit(scale_words.view(BFLOAT16).astype(FLOAT32), 2)
        values = codes * scale + offset
        weight[chunk] = values.reshape(len(channels), -1)[:, :in_features]
    return weight


def unpack_nibbles(words: Array) -> Array:
    """Unpacks words [n, count] to uint8 codes [n, 8 * count], lowest bits first."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    spread: Array = (pairs | pairs << 4) & np.uint16(0x0F0F)
    return spread.view(np.uint8)


def pack_nibbles(codes: Array) -> Array:
    """Packs uint8 codes [n, count] into words [n, count / 8], lowest bits first.

    The last word is padded with zeros.
    """
    padding = -codes.shape[1] % CODES_PER_WORD
    padded = np.ascontiguousarray(np.pad(codes, ((0, 0), (0, padding))))
    return _join_nibbles(padded).view(WORD)


def _join_nibbles(codes: Array) -> Array:
    """Joins each two neighbouring 4-bit codes into a byte, with the first in its low half."""
    neighbours = codes.view(np.uint16)
    joined: Array = (neighbours | neighbours >> 4).astype(np.uint8)
    return joined


def _round_up_to_bfloat16(values: Array) -> Array:
    """Rounds float32 values upwards to bfloat16's precision, so that the codes' range covers every weight."""
    bits = values.view(np.uint32)
    bits = np.where(values > 0, bits + 0xFFFF, bits)  # Dropping its low bits already raises a negative value.
    rounded: Array = (bits & np.uint32(0xFFFF0000)).view(FLOAT32)
    return rounded
