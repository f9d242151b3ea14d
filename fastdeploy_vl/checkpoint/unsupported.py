"""Says what a checkpoint is, when it is none that we run."""

from collections.abc import Collection, Mapping
from typing import Any

from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.validation import brief


def check_config(model: str, config: Mapping[str, Any], model_types: Collection[str]) -> None:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in model_types:
        raise CheckpointError(
            f"{model} has the unsupported model_type {brief(model_type)}; "
            f"supported are {', '.join(model_types)}"
        )
