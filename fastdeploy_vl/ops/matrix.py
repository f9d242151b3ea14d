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
_IN_OUT, _PANELS, _COMPACT_PANELS = range(3)  # FdvlLayout


@dataclass(frozen=True)
class MatrixLayout:
    """Mirrors `FdvlMatrix` of fdvl_ops.h, which describes the layouts."""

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
        """Returns the matrix's `FdvlLayout`."""
        if self.panel_width is None:
            return _IN_OUT
        return _COMPACT_PANELS if self.compact else _PANELS

    @property
    def rows(self) -> int:
        return quantization.word_rows(self.in_features, self.bits) if self.bits else self.in_features

    @property
    def _run(self) -> int:
        """Returns how many consecutive rows of a column lie side by side in a panel."""
        return 2 if self.dtype == BFLOAT16 else 1

    @property
    def compactable(self) -> bool:
        return bool(self.panel_width) and self.dtype == BFLOAT16 and self.in_features % STEP_DEPTH == 0

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the storage's shape. Compact panels have room for the case that no weight is shortened."""
        plain = self._plain_shape
        if not self.compact:
            return plain
        directory = _kernels().fdvl_cpu_directory_bytes(plain[1], self.in_features)
        return self.groups, directory // self.dtype.itemsize + math.prod(plain[1:])

    @property
    def _plain_shape(self) -> tuple[int, ...]:
        halves = 2 if self.gated else 1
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
            # The plain panels go to the end of the storage, until `finish` compacts them.
            plain_size = math.prod(self._plain_shape)
            storage = storage.reshape(-1)[-plain_size:].reshape(self._plain_shape)
        width = self.panel_width
        if column >= self.out_features:
            column += -self.out_features % width  # A gated matrix's second half starts a new panel.
        columns = values.T.astype(self.dtype, copy=False)
        if self.rows % self._run:
            columns = np.pad(columns, ((0, 0), (0, 1)))

        # A run moves as one integer, which NumPy copies fastest.
        unit = f"u{self._run * self.dtype.itemsize}"
        if self._run > 1:
            columns = np.ascontiguousarray(columns)
        columns = columns.view(unit)
        panels = storage[group].view(unit)[..., 0]  # [panels, depth, width]

        # Each round fills a part of one panel, or as many whole panels as there are columns for.
        while len(columns):
            panel, lane = divmod(column, width)
            lanes = min(width - lane, len(columns))
            count = len(columns) // width if lanes == width else 1
            strips = columns[: count * lanes].reshape(count, lanes, -1)
            panels[panel : panel + count, :, lane : lane + lanes] = strips.transpose(0, 2, 1)
            columns = columns[count * lanes :]
            column += count * lanes

    def finish(self, storage: Array) -> int:
        """Completes `storage` after the last `write`, and returns how many of its first bytes are in use."""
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
    """A weight tensor with its layout. Panels are for the kernels, and [in, out] is for the references."""

    tensor: paddle.Tensor
    layout: MatrixLayout
    factors: Factors | None = None  # They apply only under `low_rank.selecting`.

    @property
    def packed(self) -> bool:
        return self.layout.panel_width is not None

    def group(self, index: int, dtype: paddle.dtype) -> paddle.Tensor:
        """Returns one [in, out] matrix, for the references. A quantized one is dequantized on its device."""
        stored = self.tensor[index]
        bits = self.layout.bits
        if not bits:
            return stored.astype(dtype)
        # In each run, the words of codes are followed by one with their scale and offset.
        words_per_run = quantization.word_rows(quantization.GROUP, bits) if bits == 4 else stored.shape[0]
        runs = stored.reshape([-1, words_per_run, self.tensor.shape[2]])
        words = contiguous(runs[:, :-1])
        pairs = contiguous(runs[:, -1:])

        def constant(value: int) -> paddle.Tensor:
            return paddle.full([1], value, "int32", device=stored.place)

        def field(source: paddle.Tensor, shift: int, mask: int) -> paddle.Tensor:
            return paddle.bitwise_and(paddle.bitwise_right_shift(source, constant(shift)), constant(mask))

        codes = paddle.stack([field(words, shift, 2**bits - 1) for shift in range(0, 32, bits)], axis=2)
        # A pair holds two bfloat16 values: the scale in its low half, and the offset in its high half.
        scale = paddle.bitwise_left_shift(pairs, constant(16)).unsqueeze(2).view("float32")
        offset = field(pairs, 0, -(1 << 16)).unsqueeze(2).view("float32")
        values = codes.astype("float32") * scale + offset
        return values.flatten(0, 2)[: self.layout.in_features].astype(dtype)
