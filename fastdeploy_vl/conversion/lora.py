"""Merging a LoRA adapter into a checkpoint's tensors, one tensor at a time."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.conversion.adapter import Change, open_adapter
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.models.family import Family

_BLOCK_VALUES = 1 << 21  # how many are in float32 at a time

# Levels of nesting that transformers adds, drops or moves between releases and when it loads a model.
_WRAPPERS = frozenset({"model", "language", "language_model", "text_model", "vision_model"})
_RENAMED = {"mlp_AR": "projector"}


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
    stored, names = family.checkpoint.tensors, _Names(family)
    merged: dict[str, StoredTensor] = {}
    for name, change in open_adapter(adapter).items():
        target = names.find(name)
        if target in merged:
            raise CheckpointError(f"the adapter changes {target} under two names, one of them {name}")
        merged[target] = _merged(names.tensors[target], change)
    if names.tied:
        head, table = names.tied
        _check_tied(merged.pop(head, names.tensors[table]), merged.get(table, names.tensors[table]))
    return {name: merged.get(name, tensor) for name, tensor in stored.items()}


class _Names:
    """Finds the stored tensor that an adapter's name stands for."""

    def __init__(self, family: Family) -> None:
        self.family, self.tensors = family, dict(family.checkpoint.tensors)
        self.tied: tuple[str, str] | None = None  # the head, which is not stored, and the embedding table
        table = f"{family.decoder.prefix}.embed_tokens"
        if family.decoder.head == table and f"{table}.weight" in self.tensors:
            self.tied = ("lm_head.weight", f"{table}.weight")
            self.tensors["lm_head.weight"] = replace(self.tensors[f"{table}.weight"], name="lm_head.weight")
        self._by_bare_name: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in self.tensors:
            self._by_bare_name[self._bare_name(name)].append(name)

    def _bare_name(self, name: str) -> tuple[str, ...]:
        levels = self.family.canonical_name(name).split(".")
        return tuple(_RENAMED.get(level, level) for level in levels if level not in _WRAPPERS)

    def find(self, name: str) -> str:
        found = [name] if name in self.tensors else self._by_bare_name[self._bare_name(name)]
        if not found:
            raise CheckpointError(
                f"the adapter changes {name}, which the checkpoint lacks: was it trained on this model?"
            )
        if len(found) > 1:
            raise CheckpointError(f"the adapter's {name} could be any of {', '.join(found)}")
        return found[0]


def _merged(base: StoredTensor, change: Change) -> MergedTensor:
    if base.bits:
        raise CheckpointError(
            f"{base.name} is quantized, so no adapter can be merged into it: convert the original checkpoint"
        )
    for tensor, shape in _expected_shapes(base, change):
        if tensor.shape != shape:
            raise CheckpointError(
                f"the adapter's {tensor.name} has shape {list(tensor.shape)}, but {base.name} and "
                f"adapter_config.json imply {list(shape)}"
            )
    return MergedTensor(
        base.name, base.shape, base.type_name, base.path, base.offset, base=base, change=change
    )


def _expected_shapes(base: StoredTensor, change: Change) -> Iterator[tuple[StoredTensor, tuple[int, ...]]]:
    if change.replacement:
        yield change.replacement, base.shape
    if change.up and not change.down:
        yield change.up, base.shape
    if change.up and change.down:
        if len(base.shape) < 2:
            raise CheckpointError(f"the adapter has low-rank factors for {base.name}, which is no matrix")
        outputs, inputs, *kernel = base.shape[::-1] if change.embedding else base.shape
        ones = [1] * len(kernel)
        yield change.down, (change.rank, inputs, *kernel)
        yield change.up, (outputs, change.rank, *ones)
        if change.magnitude:
            yield change.magnitude, (1, outputs, *ones) if kernel else (outputs,)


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
