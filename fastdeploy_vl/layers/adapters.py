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
    """The checkpoint tensors that can take factors."""
    return {part.name for matrix in _matrices(model) for part in matrix.parts}


def attach(model: nn.Layer, adapters: Sequence[Mapping[str, Change]], dtype: DType, device: str) -> None:
    """Each adapter has its changes by the names of `matrix_names`."""

    def is_adapted(matrix: MatrixWeight) -> bool:
        return any(part.name in changes for part in matrix.parts for changes in adapters)

    adapted = list(filter(is_adapted, _matrices(model)))
    for layer in model.sublayers():
        if isinstance(layer, RoutedExperts) and is_adapted(layer.gate_up) != is_adapted(layer.down):
            adapted.append(layer.down if is_adapted(layer.gate_up) else layer.gate_up)  # one op takes both
    for matrix in adapted:
        updates = [
            update
            for index, changes in enumerate(adapters)
            for part in matrix.parts
            if part.name in changes
            for update in _updates(index, part, changes[part.name], dtype)
        ]
        layout = matrix.layout
        edges = [*sorted({part.column for part in matrix.parts}), layout.out_features * (1 + layout.gated)]
        shape = len(adapters), layout.groups, layout.in_features
        matrix.factors = Factors.of(updates, shape, edges, dtype, device)


def factor_tensors(model: nn.Layer) -> list[Tensor]:
    attached = (matrix.factors for matrix in _matrices(model))
    return [tensor for own in attached if own for tensor in (own.ranks, own.down, own.up)]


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
