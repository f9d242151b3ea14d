"""Applies LoRA adapters' low-rank updates to a matrix. `FdvlLowRank` in fdvl_ops.h has the layouts."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import Array, DType

RANK_STEP = 16  # FDVL_RANK_STEP


class Selection(NamedTuple):
    """Says which adapter each row of a batch uses."""

    adapters: Tensor  # int32 [rows], or [1] for all rows; -1 is no adapter
    present: Sequence[int]  # These adapters occur, so a reference need not read the tensor back.

    def of_rows(self, rows: Tensor) -> "Selection":
        if self.adapters.shape[0] == 1:
            return self
        return self._replace(adapters=paddle.gather(self.adapters, rows))


SELECTED = ContextVar[Selection | None]("selected", default=None)


@contextlib.contextmanager
def selecting(selection: Selection | None) -> Iterator[None]:
    """Makes the calling thread's layers apply these adapters within the block."""
    token = SELECTED.set(selection)
    try:
        yield
    finally:
        SELECTED.reset(token)


class Update(NamedTuple):
    """One adapter's update, x @ down.T @ up, to the columns of one part of one group."""

    adapter: int
    group: int
    column: int
    down: Array  # [rank, in]
    up: Array  # [rank, columns]


@dataclass(frozen=True)
class Factors:
    """The low-rank factors of all adapters for one matrix, in the kernels' layout."""

    ranks: Tensor
    down: Tensor
    up: Tensor
    edges: tuple[int, ...]  # where each part's columns start, and where the last one's end

    @classmethod
    def of(
        cls,
        updates: Sequence[Update],
        shape: tuple[int, int, int],
        edges: Sequence[int],
        dtype: DType,
        device: str,
    ) -> "Factors":
        """Packs the updates, for a `shape` of (adapters, groups, inputs). What has no update stays zero."""
        adapters, groups, inputs = shape
        ranks = np.zeros(adapters, np.int32)
        for update in updates:
            ranks[update.adapter] = max(ranks[update.adapter], len(update.down))
        max_rank = max(int(ranks.max()), 1)
        strips = math.ceil(max_rank / RANK_STEP)
        padded_columns = math.ceil(edges[-1] / RANK_STEP) * RANK_STEP

        down = np.zeros((adapters, groups, len(edges) - 1, strips, inputs, RANK_STEP), dtype)
        up = np.zeros((adapters, groups, strips * RANK_STEP, padded_columns), dtype)
        for adapter, group, column, own_down, own_up in updates:
            rank, columns = own_up.shape
            up[adapter, group, :rank, column : column + columns] = own_up
            for strip, first in enumerate(range(0, len(own_down), RANK_STEP)):
                rows = own_down[first : first + RANK_STEP]
                down[adapter, group, edges.index(column), strip, :, : len(rows)] = rows.T
        return cls(to_tensor(ranks, device), to_tensor(down, device), to_tensor(up, device), tuple(edges))

    @property
    def later_parts(self) -> tuple[int, ...]:
        """Returns the kernel's `second_part` and `third_part`. A part that is missing starts at the end."""
        return (*self.edges, self.edges[-1])[1:3]

    def tensors(self, selection: Selection) -> list[Tensor]:
        return [selection.adapters, self.ranks, self.down, self.up]

    def reference(self, x: Tensor, group: int, selection: Selection) -> Tensor:
        """Returns what the rows' adapters add to their products: [rows, in] -> [rows, columns]."""
        total = paddle.zeros([1, self.edges[-1]], x.dtype, device=x.place)
        for adapter in selection.present:
            down = self.down[adapter, group].astype(x.dtype).transpose([0, 2, 1, 3]).flatten(2)
            up = self.up[adapter, group].astype(x.dtype)
            parts = [
                paddle.matmul(paddle.matmul(x, down[part]), up[:, start:end])
                for part, (start, end) in enumerate(itertools.pairwise(self.edges))
            ]
            uses_adapter = (selection.adapters == adapter).unsqueeze(1)
            total = paddle.where(uses_adapter, paddle.concat(parts, axis=1), total)
        return total
