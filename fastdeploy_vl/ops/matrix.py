"""Weight matrices, in Paddle's [in, out] layout or in the CPU kernels' panels."""

import ctypes
import math
from dataclasses import dataclass

import numpy as np
import paddle

from fastdeploy_vl.core import quantization
from fastdeploy_vl.core.dtypes import BFLOAT16, Array, DType
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.low_rank import Factors
from fastdeploy_vl.ops.strides import contiguous

STEP_DEPTH = 4  # FDVL_STEP_DEPTH


@dataclass(frozen=True)
class MatrixLayout:
    """`FdvlMatrix` of fdvl_ops.h, which describes the layouts."""

    in_features: int
    out_features: int
    dtype: DType
    groups: int = 1
    gated: bool = False
    panel_width: int | None = None  # None for [in, out]
    bits: int | None = None  # if quantized; then `dtype` is `quantization.WORD`
    compact: bool = False  # only where `compactable`

    @property
    def tag(self) -> int:
        """Its `FdvlLayout`."""
        return 0 if self.panel_width is None else 2 if self.compact else 1

    @property
    def rows(self) -> int:
        return quantization.word_rows(self.in_features, self.bits) if self.bits else self.in_features

    @property
    def _run(self) -> int:
        return 2 if self.dtype == BFLOAT16 else 1

    @property
    def compactable(self) -> bool:
        return bool(self.panel_width) and self.dtype == BFLOAT16 and self.in_features % STEP_DEPTH == 0

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the storage. Compact panels have room for the case that no weight can be shortened."""
        plain = self._plain_shape
        if not self.compact:
            return plain
        directory = _kernels().fdvl_cpu_directory_bytes(plain[1], self.in_features)
        return self.groups, directory // self.dtype.itemsize + math.prod(plain[1:])

    @property
    def _plain_shape(self) -> tuple[int, ...]:
        halves = 1 + self.gated
        if self.panel_width is None:
            return self.groups, self.rows, halves * self.out_features
        panels = halves * math.ceil(self.out_features / self.panel_width)
        return self.groups, panels, math.ceil(self.rows / self._run), self.panel_width, self._run

    def write(self, storage: Array, values: Array, group: int = 0, column: int = 0) -> None:
        """Puts [rows, n] `values` into zeroed `storage`, from `column` on and within one half."""
        if self.panel_width is None:
            storage[group, :, column : column + values.shape[1]] = values
            return
        if self.compact:
            storage = storage.reshape(-1)[-math.prod(self._plain_shape) :].reshape(self._plain_shape)
        width = self.panel_width
        if column >= self.out_features:
            column += -self.out_features % width
        columns = values.T.astype(self.dtype, copy=False)
        if self.rows % self._run:
            columns = np.pad(columns, ((0, 0), (0, 1)))
        # A run moves as one integer, which NumPy copies fastest.
        unit = f"u{self._run * self.dtype.itemsize}"
        columns = (np.ascontiguousarray(columns) if self._run > 1 else columns).view(unit)
        panels = storage[group].view(unit)[..., 0]  # [panels, depth, width]
        while len(columns):
            panel, lane = divmod(column, width)
            lanes = min(width - lane, len(columns))
            count = len(columns) // width if lanes == width else 1
            strips = columns[: count * lanes].reshape(count, lanes, -1)
            panels[panel : panel + count, :, lane : lane + lanes] = strips.transpose(0, 2, 1)
            columns, column = columns[count * lanes :], column + count * lanes

    def finish(self, storage: Array) -> int:
        """Follows the last `write`. Returns how many bytes, from the start of `storage`, are in use."""
        if not self.compact:
            return storage.nbytes
        address = ctypes.c_void_p(storage.ctypes.data)
        return int(_kernels().fdvl_cpu_compact(address, *self._plain_shape[:2], self.in_features))


def _kernels() -> ctypes.CDLL:
    kernels = native.library()
    assert kernels, "there are no panels without the kernels"
    return kernels.functions


@dataclass(frozen=True)
class Matrix:
    """Panels are for the kernels, and [in, out] is for the references."""

    tensor: paddle.Tensor
    layout: MatrixLayout
    factors: Factors | None = None  # they count only under `low_rank.selecting`

    @property
    def packed(self) -> bool:
        return self.layout.panel_width is not None

    def group(self, index: int, dtype: paddle.dtype) -> paddle.Tensor:
        """One [in, out] matrix, for the references. A quantized one is expanded where it lies."""
        stored, bits = self.tensor[index], self.layout.bits
        if not bits:
            return stored.astype(dtype)
        runs = stored.reshape([-1, 5 if bits == 4 else stored.shape[0], self.tensor.shape[2]])
        words = contiguous(runs[:, :-1])
        pairs = contiguous(runs[:, -1:])

        def constant(value: int) -> paddle.Tensor:
            return paddle.full([1], value, "int32", device=stored.place)

        def field(source: paddle.Tensor, shift: int, mask: int) -> paddle.Tensor:
            return paddle.bitwise_and(paddle.bitwise_right_shift(source, constant(shift)), constant(mask))

        codes = paddle.stack([field(words, shift, 2**bits - 1) for shift in range(0, 32, bits)], axis=2)
        scale, offset = (
            half.unsqueeze(2).view("float32")
            for half in (paddle.bitwise_left_shift(pairs, constant(16)), field(pairs, 0, -(1 << 16)))
        )
        values = codes.astype("float32") * scale + offset
        return values.flatten(0, 2)[: self.layout.in_features].astype(dtype)
