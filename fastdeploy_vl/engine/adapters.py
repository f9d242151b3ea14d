"""Loads the adapters that requests may choose among."""

import os
from collections.abc import Mapping

from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32, DType
from fastdeploy_vl.inputs.prompt import Adapter
from fastdeploy_vl.layers.adapters import attach, matrix_names
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.adapters import digest_of, low_rank_changes
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.family import Family


def load_adapters(
    network: EmbeddedModel, family: Family, paths: Mapping[str, str | os.PathLike[str]], model: str
) -> dict[str, Adapter]:
    """Attaches the LoRA adapters to the network, and returns them by name. Errors name `model`."""
    if not paths:
        return {}
    matrices = matrix_names(network)
    tower_matrices = matrix_names(network.image_encoder)
    all_changes = [low_rank_changes(family, path, matrices, model) for path in paths.values()]

    dtype = _factor_dtype(network.placement)
    for stage in network.stages:
        for part in network.parts_of(stage):
            attach(part, all_changes, dtype, stage.placement.device)

    adapters = {}
    for index, (name, changes) in enumerate(zip(paths, all_changes, strict=True)):
        tower_changes = {matrix: changes[matrix] for matrix in tower_matrices & changes.keys()}
        adapters[name] = Adapter(index, digest_of(changes), digest_of(tower_changes))
    return adapters


def _factor_dtype(placement: Placement) -> DType:
    """Returns the type in which the adapters' low-rank factors are held."""
    if placement.on_gpu:
        return placement.activations
    return FLOAT32 if placement.cache == FLOAT32 else BFLOAT16
