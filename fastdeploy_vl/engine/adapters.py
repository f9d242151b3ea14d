"""Loads the adapters that requests may choose among."""

import os
from collections.abc import Mapping

from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32
from fastdeploy_vl.inputs.prompt import Adapter
from fastdeploy_vl.layers.adapters import attach, matrix_names
from fastdeploy_vl.models.adapters import digest_of, low_rank_changes
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.family import Family


def load_adapters(
    network: EmbeddedModel, family: Family, paths: Mapping[str, str | os.PathLike[str]], model: str
) -> dict[str, Adapter]:
    """Errors name `model`."""
    if not paths:
        return {}
    placement, matrices, tower = network.placement, matrix_names(network), matrix_names(network.image_encoder)
    changes = [low_rank_changes(family, path, matrices, model) for path in paths.values()]
    exact = FLOAT32 if placement.cache == FLOAT32 else BFLOAT16
    dtype = placement.activations if placement.on_gpu else exact
    for stage in network.stages:
        for part in network.parts_of(stage):
            attach(part, changes, dtype, stage.placement.device)
    return {
        name: Adapter(index, digest_of(own), digest_of({key: own[key] for key in tower & own.keys()}))
        for index, (name, own) in enumerate(zip(paths, changes, strict=True))
    }
