"""Turns a batch of logits into tokens and logprobs. `FdvlSample` in fdvl_ops.h has the rules."""

from typing import NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_array, to_tensor
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.ops import native


class RowSettings(NamedTuple):
    """Mirrors `FdvlSampleRow`. The defaults are greedy, without logprobs."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    key: int = 0
    forced: int = -1
    top: int = -1
    masked: bool = False
    first_adjustment: int = 0
    end_adjustment: int = 0


_ROW_FORMATS = ["f4", "f4", "f4", "i4", "u8", "i4", "i4", "i4", "i4", "i4"]
ROW = np.dtype({"names": RowSettings._fields, "formats": _ROW_FORMATS})
ADJUSTMENT = np.dtype([("token", "i4"), ("penalty", "f4"), ("bias", "f4")])
_MIN_WEIGHT = 2.0**-100  # A token is never drawn if it is less likely than this, relative to the best.


def as_words(records: Array) -> Array:
    """Views n rows of ROW, ADJUSTMENT or bytes as int32 [n, words], which is how the op takes them."""
    return records.view(np.int32).reshape(len(records), -1)


def sample(logits: Tensor, settings: Tensor, adjustments: Tensor, masks: Tensor, top: int) -> list[Tensor]:
    """Samples from float32 logits [rows, vocabulary].

    Returns ids and logprobs, both [rows, 1 + top]: the chosen token, and then the most likely ones.
    """
    arguments = logits, settings, adjustments, masks, top
    return native.try_kernel("sample", *arguments) or sample_reference(*arguments)


def sample_reference(
    logits: Tensor, settings: Tensor, adjustments: Tensor, masks: Tensor, top: int
) -> list[Tensor]:
    """Samples in NumPy, on the host. A row with no finite maximum gets the id -1."""
    rows = [RowSettings(*fields) for fields in to_array(settings).view(ROW)[:, 0].tolist()]
    mask_bytes = to_array(masks).view(np.uint8)
    adjustments_end = max(row.end_adjustment for row in rows)
    all_adjustments = to_array(adjustments[: adjustments_end + 1]).view(ADJUSTMENT)[:, 0]
    ids = np.full((len(rows), 1 + top), -1, np.int32)
    logprobs = np.zeros((len(rows), 1 + top), np.float32)

    for index, (row, values) in enumerate(zip(rows, to_array(logits), strict=True)):
        adjusted = _adjust(values, all_adjustments[row.first_adjustment : row.end_adjustment])
        if row.masked:
            allowed = np.unpackbits(mask_bytes[index], count=len(values), bitorder="little")
            adjusted[allowed == 0] = -np.inf
        peak = values.max()
        if not np.isfinite([peak, adjusted.max()]).all():
            continue
        ids[index, 0] = row.forced if row.forced >= 0 else _draw(adjusted, row)
        if row.top > 0:
            ids[index, 1 : 1 + row.top] = np.argsort(-values, kind="stable")[: row.top]
        if row.top >= 0:
            asked = ids[index, : 1 + row.top]
            logprobs[index, : 1 + row.top] = values[asked] - peak - np.log(np.exp(values - peak).sum())
    return [to_tensor(ids), to_tensor(logprobs)]


def _adjust(logits: Array, adjustments: Array) -> Array:
    """Returns a copy of one row's logits, with its penalties and biases applied."""
    tokens = adjustments["token"]
    penalty = adjustments["penalty"]
    original = logits[tokens]
    penalized = np.where(original > 0, original / penalty, original * penalty)
    adjusted = logits.copy()
    adjusted[tokens] = penalized + adjustments["bias"]
    return adjusted


def _draw(logits: Array, row: RowSettings) -> int:
    """Draws a token by an exponential race: the largest ratio of weight to noise wins."""
    if not row.temperature:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / np.float32(row.temperature))
    min_weight = 0
    if 0 < row.top_k < len(weights):
        min_weight = np.partition(weights, -row.top_k)[-row.top_k]
    if row.top_p < 1:
        kept = np.sort(weights[weights >= min_weight])[::-1]
        totals = kept.cumsum(dtype=np.float64)
        min_weight = kept[np.searchsorted(totals, row.top_p * totals[-1])]
    is_candidate = weights >= max(min_weight, row.min_p, _MIN_WEIGHT)
    scores = weights / _exponential_noise(row.key, len(weights))
    return int(np.where(is_candidate, scores, -1).argmax())


def _exponential_noise(key: int, count: int) -> Array:
    """Returns exponentially distributed values, from the SplitMix64 sequence that `key` seeds."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    state = state ^ (state >> 31)
    uniform = ((state >> 12) + 0.5) * 2.0**-52
    noise: Array = -np.log1p(-uniform)
    return noise
