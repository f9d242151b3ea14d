"""Parameters that know which checkpoint tensors fill them."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn.initializer.lazy_init import lazy_init_helper

from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core import quantization
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array, DType
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.ops.low_rank import Factors
from fastdeploy_vl.ops.matrix import Matrix, MatrixLayout

_MAKER = nn.Layer()  # It keeps none of the parameters that it creates.


@dataclass(frozen=True)
class Part:
    """A checkpoint tensor, and where in a parameter it goes."""

    name: str
    shape: tuple[int, ...]  # as Hugging Face stores it: [out, in] for a linear layer
    group: int = 0
    column: int = 0
    # This turns a matrix into [in, columns], or into a stack of them that fills several groups.
    view: Callable[[Array], Array] = np.transpose
    # Where `view` cuts the outputs, this turns an adapter's A and B into each group's `Update.down` and `up`.
    factors: Callable[[Array, Array], Sequence[tuple[Array, Array]]] | None = None


class WeightLoader:
    """Fills a parameter's storage from its parts. Each parameter has one, as `weight_loader`."""

    def __init__(self, parts: Sequence[Part], shape: Sequence[int], dtype: DType, device: str) -> None:
        self.parts = parts
        self.shape = tuple(shape)
        self.dtype = dtype
        self.device = device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __call__(self, parameter: Tensor, tensors: Mapping[str, StoredTensor], storage: Array) -> int:
        """Reads the parts one at a time into `storage`, which is `nbytes` zeroed bytes, and binds it.

        Returns how many of the first bytes are in use. No kernel reads the others.
        """
        storage = storage.view(self.dtype).reshape(self.shape)
        for part in self.parts:
            self._write(storage, part, tensors[part.name])
        used = self._finish(storage)
        to_tensor(storage, self.device)._share_buffer_to(parameter)
        return used

    def _write(self, storage: Array, part: Part, tensor: StoredTensor) -> None:
        values = tensor.floats(self.dtype)
        storage.reshape(-1)[part.column : part.column + values.size] = values.reshape(-1)

    def _finish(self, storage: Array) -> int:
        return storage.nbytes


class MatrixLoader(WeightLoader):
    """Fills a matrix, which it transposes to [in, out] and, for the CPU kernels, repacks in the same pass."""

    def __init__(self, parts: Sequence[Part], layout: MatrixLayout, device: str) -> None:
        super().__init__(parts, layout.shape, layout.dtype, device)
        self.layout = layout

    def _write(self, storage: Array, part: Part, tensor: StoredTensor) -> None:
        bits = self.layout.bits
        matrices = tensor.words(bits) if bits else part.view(tensor.floats(self.dtype))
        if matrices.ndim == 2:
            matrices = matrices[np.newaxis]
        for group, matrix in enumerate(matrices, part.group):
            self.layout.write(storage, matrix, group, part.column)

    def _finish(self, storage: Array) -> int:
        return self.layout.finish(storage)


def _parameter(loader: WeightLoader) -> Tensor:
    # Guards do not nest: leaving ours would end the one that FastDeploy builds a model under.
    guard = contextlib.nullcontext() if lazy_init_helper().state else paddle.LazyGuard()
    with guard:
        parameter = _MAKER.create_parameter(
            list(loader.shape), dtype=loader.dtype.name, default_initializer=nn.initializer.Constant()
        )
    parameter.stop_gradient = True
    parameter.weight_loader = loader
    return parameter


def table_parameter(placement: Placement, name: str, shape: Sequence[int], dtype: DType = FLOAT32) -> Tensor:
    """Makes a parameter that is kept as stored, such as a norm's weight or an embedding table."""
    return _parameter(WeightLoader([Part(name, tuple(shape))], shape, dtype, placement.device))


def bias_parameter(placement: Placement, widths: dict[str, int]) -> Tensor:
    """Makes one parameter of the biases of fused linear layers, end to end."""
    parts = side_by_side({f"{prefix}.bias": (width,) for prefix, width in widths.items()})
    return _parameter(WeightLoader(parts, [sum(widths.values())], FLOAT32, placement.device))


def side_by_side(shapes: Mapping[str, tuple[int, ...]], group: int = 0) -> list[Part]:
    """Returns parts whose first axes follow one another along a parameter's columns."""
    parts = []
    column = 0
    for name, shape in shapes.items():
        parts.append(Part(name, shape, group, column))
        column += shape[0]
    return parts


class MatrixWeight(nn.Layer):
    """A matrix parameter with its layout. With `bits` it is quantized, and its parts can have no `view`."""

    def __init__(
        self,
        placement: Placement,
        parts: Sequence[Part],
        in_features: int,
        out_features: int,
        *,
        groups: int = 1,
        gated: bool = False,
        bits: int | None = None,
    ) -> None:
        super().__init__()
        dtype = quantization.WORD if bits else placement.weight_dtype(part.name for part in parts)
        layout = MatrixLayout(in_features, out_features, dtype, groups, gated, placement.panel_width, bits)
        self.layout = replace(layout, compact=placement.compact and layout.compactable)
        self.parts = parts
        self.factors: Factors | None = None
        self.values = _parameter(MatrixLoader(parts, self.layout, placement.device))

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.values, self.layout, self.factors)
