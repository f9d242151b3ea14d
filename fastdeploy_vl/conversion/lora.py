"""Merging a LoRA adapter into a checkpoint's tensors, one tensor at a time."""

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

_BLOCK_VALUES = 1 << 21  # how many are in float32 at a time


@dataclass(frozen=True, kw_only=True)
class MergedTensor(StoredTensor):
    """`base` with `change` applied in float32, and rounded once to the type of `base`."""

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
        """[outputs, inputs]. An embedding table is stored the other way round."""
        return values.T if self.change.embedding else values.reshape(self.shape[0] if self.shape else 1, -1)

    def _blocks(self) -> Iterator[tuple[slice, Array]]:
        change = self.change
        source = self._as_rows((change.replacement or self.base).read())
        down, up, magnitude = (
            None if tensor is None else tensor.read().astype(FLOAT32, copy=False)
            for tensor in (change.down, change.up, change.magnitude)
        )
        step = max(1, _BLOCK_VALUES // source.shape[1])
        for start in range(0, len(source), step):
            rows = slice(start, start + step)
            values = source[rows].astype(FLOAT32)
            if up is not None:
                update = up.reshape(len(up), -1)[rows]
                values += change.scale * (update if down is None else update @ down.reshape(len(down), -1))
            if magnitude is not None:
                values *= magnitude.reshape(-1, 1)[rows] / np.linalg.norm(values, axis=1, keepdims=True)
            yield rows, values


def merge_adapter(family: Family, adapter: str | os.PathLike[str]) -> Mapping[str, StoredTensor]:
    """`family.checkpoint.tensors` with the adapter in them. Raises unless all of the adapter has a place."""
    stored, names = family.checkpoint.tensors, TensorNames(family)
    merged: dict[str, StoredTensor] = {
        name: _merged(names.tensors[name], change)
        for name, change in names.placed(open_adapter(adapter)).items()
    }
    if names.tied:
        head, table = names.tied
        _check_tied(merged.pop(head, names.tensors[table]), merged.get(table, names.tensors[table]))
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
    """One stored tensor serves as both, so the adapter must leave them equal, up to rounding."""
    if head is table:
        return
    last_place = float(ml_dtypes.finfo(table.dtype).eps)  # type: ignore[no-untyped-call]
    first, second = head.read(), table.read()
    step = max(1, _BLOCK_VALUES // math.prod(table.shape[1:]))
    for start in range(0, len(first), step):
        one, other = (values[start : start + step].astype(FLOAT32) for values in (first, second))
        if not np.allclose(one, other, rtol=last_place, atol=1e-6):
            raise CheckpointError(
                f"the adapter makes lm_head differ from {table.name}, but the checkpoint ties them: "
                "merge it into a checkpoint that stores lm_head.weight, or train with ensure_weight_tying"
            )
