"""Merges a LoRA adapter into a checkpoint's tensors, one tensor at a time."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fastdeploy_vl.checkpoint.adapter import Change, open_adapter
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.models.adapters import TensorNames
from fastdeploy_vl.models.family import Family

_BLOCK_VALUES = 1 << 21  # This many values are held in float32 at a time.


@dataclass(frozen=True, kw_only=True)
class MergedTensor(StoredTensor):
    """A tensor that reads as `base` with `change` applied in float32, rounded once to the type of `base`."""

    base: StoredTensor
    change: Change

    def read(self) -> Array:
        merged = np.empty(self.shape, self.dtype)
        target = self._as_rows(merged)
        with np.errstate(all="ignore"):
            for rows, values in self._blocks():
                target[rows] = values
                if not np.isfinite(target[rows]).all():
                    raise CheckpointError(f"with the adapter, {self.name} is not finite in {self.dtype.name}")
        return merged

    def _as_rows(self, values: Array) -> Array:
        """Views the values as [outputs, inputs]. An embedding table is stored the other way round."""
        if self.change.embedding:
            return values.T
        outputs = self.shape[0] if self.shape else 1
        return values.reshape(outputs, -1)

    def _blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yields each block of rows with its merged values in float32."""
        change = self.change
        source = self._as_rows((change.replacement or self.base).read())
        down = _read_float32(change.down)
        up = _read_float32(change.up)
        magnitude = _read_float32(change.magnitude)
        step = max(1, _BLOCK_VALUES // source.shape[1])
        for start in range(0, len(source), step):
            rows = slice(start, start + step)
            values = source[rows].astype(FLOAT32)
            if up is not None:
                up_rows = up.reshape(len(up), -1)[rows]
                if down is None:
                    values += change.scale * up_rows
                else:
                    values += change.scale * (up_rows @ down.reshape(len(down), -1))
            if magnitude is not None:
                values *= magnitude.reshape(-1, 1)[rows] / np.linalg.norm(values, axis=1, keepdims=True)
            yield rows, values


def _read_float32(tensor: StoredTensor | None) -> Array | None:
    if tensor is None:
        return None
    return tensor.read().astype(FLOAT32, copy=False)


def merge_adapter(family: Family, adapter: str | os.PathLike[str]) -> Mapping[str, StoredTensor]:
    """Returns `family.checkpoint.tensors` with the adapter merged into them as they are read.

    Rejects an adapter of which any part has no place in the model.
    """
    stored = family.checkpoint.tensors
    names = TensorNames(family)
    changes = names.placed(open_adapter(adapter))
    merged: dict[str, StoredTensor] = {
        name: _merged(names.tensors[name], change) for name, change in changes.items()
    }
    if names.tied:
        head_name, table_name = names.tied
        original_table = names.tensors[table_name]
        head = merged.pop(head_name, original_table)
        table = merged.get(table_name, original_table)
        _check_tied(head, table)
    return {name: merged.get(name, tensor) for name, tensor in stored.items()}


def _merged(base: StoredTensor, change: Change) -> MergedTensor:
    if base.bits:
        raise CheckpointError(
            f"{base.name} is quantized, so no adapter can be merged into it: convert the original checkpoint"
        )
    return MergedTensor(
        base.name,
        base.shape,
        base.type_name,
        base.path,
        base.offset,
        source_bits=base.source_bits,
        base=base,
        change=change,
    )


def _check_tied(head: StoredTensor, table: StoredTensor) -> None:
    """Rejects an adapter that makes the LM head and the embedding table differ by more than rounding.

    One stored tensor serves as both.
    """
    if head is table:
        return
    epsilon = float(ml_dtypes.finfo(table.dtype).eps)  # type: ignore[no-untyped-call]
    head_values = head.read()
    table_values = table.read()
    step = max(1, _BLOCK_VALUES // math.prod(table.shape[1:]))
    for start in range(0, len(head_values), step):
        rows = slice(start, start + step)
        head_rows = head_values[rows].astype(FLOAT32)
        table_rows = table_values[rows].astype(FLOAT32)
        if not np.allclose(head_rows, table_rows, rtol=epsilon, atol=1e-6):
            raise CheckpointError(
                f"the adapter makes lm_head differ from {table.name}, but the checkpoint ties them: "
                "merge it into a checkpoint that stores lm_head.weight, or train with ensure_weight_tying"
            )
