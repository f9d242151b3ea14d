"""From a batch of logits to its tokens and logprobs. `FdvlSample` in fdvl_ops.h has the rules."""

from typing import NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_array, to_tensor
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.ops import native


class RowSettings(NamedTuple):
    """`FdvlSampleRow`. The defaults are greedy, without logprobs."""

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


ROW = np.dtype({"names": RowSettings._fields, "formats": [*["f4"] * 3, "i4", "u8", *["i4"] * 5]})
ADJUSTMENT = np.dtype([("token", "i4"), ("penalty", "f4"), ("bias", "f4")])


def as_words(records: Array) -> Array:
    """A view of n rows of ROW, ADJUSTMENT or bytes as int32 [n, words], which is how the op takes them."""
    return records.view(np.int32).reshape(len(records), -1)


def sample(logits: Tensor, settings: Tensor, adjustments: Tensor, masks: Tensor, top: int) -> list[Tensor]:
    """Float32 [rows, vocabulary] -> ids and logprobs, [rows, 1 + top]: the chosen token, then the best."""
    arguments = logits, settings, adjustments, masks, top
    return native.attempt("sample", *arguments) or sample_reference(*arguments)


def sample_reference(
    logits: Tensor, settings: Tensor, adjustments: Tensor, masks: Tensor, top: int
) -> list[Tensor]:
    """In NumPy, on the host."""
    rows, bits = to_array(settings).view(ROW)[:, 0].tolist(), to_array(masks).view(np.uint8)
    changes = to_array(adjustments[: max(row[-1] for row in rows) + 1]).view(ADJUSTMENT)[:, 0]
    ids, logprobs = np.full((len(rows), 1 + top), -1, np.int32), np.zeros((len(rows), 1 + top), np.float32)
    for index, (row, values) in enumerate(zip(map(RowSettings._make, rows), to_array(logits), strict=True)):
        adjusted, own = values.copy(), changes[row.first_adjustment : row.end_adjustment]
        seen, penalty = values[own["token"]], own["penalty"]
        adjusted[own["token"]] = np.where(seen > 0, seen / penalty, seen * penalty) + own["bias"]
        if row.masked:
            adjusted[np.unpackbits(bits[index], count=len(values), bitorder="little") == 0] = -np.inf
        if not np.isfinite([peak := values.max(), adjusted.max()]).all():
            continue
        ids[index, 0] = row.forced if row.forced >= 0 else _draw(adjusted, row)
        if row.top > 0:
            ids[index, 1 : 1 + row.top] = np.argsort(-values, kind="stable")[: row.top]
        if row.top >= 0:
            asked = ids[index, : 1 + row.top]
            logprobs[index, : 1 + row.top] = values[asked] - peak - np.log(np.exp(values - peak).sum())
    return [to_tensor(ids), to_tensor(logprobs)]


def _draw(logits: Array, row: RowSettings) -> int:
    if not row.temperature:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / np.float32(row.temperature))
    floor = np.partition(weights, -row.top_k)[-row.top_k] if 0 < row.top_k < len(weights) else 0
    if row.top_p < 1:
        kept = np.sort(weights[weights >= floor])[::-1]
        totals = kept.cumsum(dtype=np.float64)
        floor = kept[np.searchsorted(totals, row.top_p * totals[-1])]
    z = np.arange(1, len(weights) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(row.key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ z >> shift) * np.uint64(factor)
    clocks = -np.log1p(-((z >> 12) + 0.5) * 2.0**-52)
    return int(np.where(weights >= max(floor, row.min_p, 2.0**-100), weights / clocks, -1).argmax())
