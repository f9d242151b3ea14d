"""Gives a model's matrices the factors of adapters, which `ops.low_rank.selecting` then turns on."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from paddle import Tensor, nn

from fastdeploy_vl.checkpoint.adapter import Change
from fastdeploy_vl.core.dtypes import FLOAT32, DType
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.layers.moe import RoutedExperts
from fastdeploy_vl.layers.weights import MatrixWeight, Part
from fastdeploy_vl.ops.low_rank import Factors, Update


def matrix_names(model: nn.Layer) -> set[str]:
    """Returns the names of the checkpoint tensors that can take factors."""
    return {part.name for matrix in _matrices(model) for part in matrix.parts}


def attach(model: nn.Layer, adapters: Sequence[Mapping[str, Change]], dtype: DType, device: str) -> None:
    """Gives the matrices their factors. Each adapter has its changes by the names of `matrix_names`."""

    def is_adapted(matrix: MatrixWeight) -> bool:
        return any(part.name in changes for part in matrix.parts for changes in adapters)

    adapted = [matrix for matrix in _matrices(model) if is_adapted(matrix)]
    for layer in model.sublayers():
        # One op takes both of the experts' matrices, so if one has factors the other needs them too.
        if isinstance(layer, RoutedExperts) and is_adapted(layer.gate_up) != is_adapted(layer.down):
            adapted.append(layer.down if is_adapted(layer.gate_up) else layer.gate_up)
    for matrix in adapted:
        matrix.factors = _factors(matrix, adapters, dtype, device)


def factor_tensors(model: nn.Layer) -> list[Tensor]:
    tensors = []
    for matrix in _matrices(model):
        if matrix.factors:
            tensors += [matrix.factors.ranks, matrix.factors.down, matrix.factors.up]
    return tensors


def _factors(
    matrix: MatrixWeight, adapters: Sequence[Mapping[str, Change]], dtype: DType, device: str
) -> Factors:
    updates: list[Update] = []
    for index, changes in enumerate(adapters):
        for part in matrix.parts:
            if part.name in changes:
                updates += _updates(index, part, changes[part.name], dtype)
    layout = matrix.layout
    starts = sorted({part.column for part in matrix.parts})
    end = 2 * layout.out_features if layout.gated else layout.out_features
    shape = len(adapters), layout.groups, layout.in_features
    return Factors.of(updates, shape, [*starts, end], dtype, device)


def _matrices(model: nn.Layer) -> list[MatrixWeight]:
    return [layer for layer in model.sublayers() if isinstance(layer, MatrixWeight)]


def _updates(adapter: int, part: Part, change: Change, dtype: DType) -> Iterator[Update]:
    assert change.down
    assert change.up
    with np.errstate(over="ignore"):
        down = change.down.read().astype(dtype)
        up = (change.scale * change.up.read().astype(FLOAT32)).astype(dtype).reshape(-1, change.rank)
    if not (np.isfinite(down).all() and np.isfinite(up).all()):
        raise CheckpointError(f"the adapter's factors for {part.name} overflow {dtype.name}")
    pairs = part.factors(down, up) if part.factors else [(part.view(down).T, up.T)]
    for group, pair in enumerate(pairs, part.group):
        yield Update(adapter, group, part.column, *pair)
