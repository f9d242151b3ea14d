"""Adapters' low-rank updates of a matrix. `FdvlLowRank` in fdvl_ops.h has the layouts."""

import contextlib
import itertools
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
    adapters: Tensor  # int32: each row's or -1, or one for all rows
    present: Sequence[int]  # those among them, so that a reference need not read the tensor back

    def of_rows(self, rows: Tensor) -> "Selection":
        return (
            self
            if self.adapters.shape[0] == 1
            else self._replace(adapters=paddle.gather(self.adapters, rows))
        )


SELECTED = ContextVar[Selection | None]("selected", default=None)


@contextlib.contextmanager
def selecting(selection: Selection | None) -> Iterator[None]:
    """Meanwhile the calling thread's layers apply these adapters."""
    token = SELECTED.set(selection)
    try:
        yield
    finally:
        SELECTED.reset(token)


class Update(NamedTuple):
    """One adapter's, for the columns of one part of one group: x @ down.T @ up."""

    adapter: int
    group: int
    column: int
    down: Array  # [rank, in]
    up: Array  # [rank, columns]


@dataclass(frozen=True)
class Factors:
    """Those of all adapters for one matrix."""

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
        """`shape` is that of (adapters, groups, inputs). What has no update stays zero."""
        (adapters, groups, inputs), ranks = shape, np.zeros(shape[0], np.int32)
        for update in updates:
            ranks[update.adapter] = max(ranks[update.adapter], len(update.down))
        strips, pitch = -(-max(int(ranks.max()), 1) // RANK_STEP), edges[-1] + -edges[-1] % RANK_STEP
        down = np.zeros((adapters, groups, len(edges) - 1, strips, inputs, RANK_STEP), dtype)
        up = np.zeros((adapters, groups, strips * RANK_STEP, pitch), dtype)
        for adapter, group, column, own_down, own_up in updates:
            up[adapter, group, : len(own_up), column : column + own_up.shape[1]] = own_up
            for strip, first in enumerate(range(0, len(own_down), RANK_STEP)):
                rows = own_down[first : first + RANK_STEP]
                down[adapter, group, edges.index(column), strip, :, : len(rows)] = rows.T
        return cls(to_tensor(ranks, device), to_tensor(down, device), to_tensor(up, device), tuple(edges))

    @property
    def later_parts(self) -> tuple[int, ...]:
        """`second_part` and `third_part`."""
        return (*self.edges, self.edges[-1])[1:3]

    def tensors(self, selection: Selection) -> list[Tensor]:
        return [selection.adapters, self.ranks, self.down, self.up]

    def reference(self, x: Tensor, group: int, selection: Selection) -> Tensor:
        """[rows, in] -> [rows, columns]: what the rows' adapters add to their products."""
        total = paddle.zeros([1, self.edges[-1]], x.dtype, device=x.place)
        for adapter in selection.present:
            down = self.down[adapter, group].astype(x.dtype).transpose([0, 2, 1, 3]).flatten(2)
            up = self.up[adapter, group].astype(x.dtype)
            parts = [
                paddle.matmul(paddle.matmul(x, down[part]), up[:, start:end])
                for part, (start, end) in enumerate(itertools.pairwise(self.edges))
            ]
            total = paddle.where(
                (selection.adapters == adapter).unsqueeze(1), paddle.concat(parts, axis=1), total
            )
        return total
