"""Reads a LoRA adapter that PEFT saved, as the change that it makes to each tensor of its model."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, field_validator

from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.checkpoint.pickled import read_pickled
from fastdeploy_vl.checkpoint.source import is_hub_id
from fastdeploy_vl.checkpoint.tensors import StoredTensor, read_header
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.validation import brief, parse

_Value = TypeVar("_Value")
_Rank = Annotated[int, Field(gt=0, lt=2**31)]

# These options only matter in training, or their effect shows in which tensors are saved.
# PEFT itself ignores fan_in_fan_out for the kinds of layer that our models have.
_IGNORED_OPTIONS = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
        *("bias", "ensure_weight_tying", "lora_bias", "modules_to_save", "task_type"),
        *("exclude_modules", "layers_pattern", "layers_to_transform", "target_modules"),
        *("eva_config", "fan_in_fan_out", "lora_dropout", "megatron_core", "qalora_group_size"),
        *("loraplus_lr_ratio", "lorap_lr_ratio", "lorap_emb_lr", "lora_dtype", "runtime_config"),
    }
)
# These values of init_lora_weights leave the base weights as they are.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")

# This splits the name of a LoRA tensor into its module and its role there, such as "lora_A.weight".
_FACTOR = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?"
)
# PEFT's wrappers add these parts to the model's own names.
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.")


@dataclass(frozen=True)
class Change:
    """The tensor becomes `replacement + scale * up @ down`, and DoRA scales its rows to `magnitude`.

    `down` and `up` are LoRA's factors A and B. Each part is optional: without a `replacement`, the model's
    own tensor takes its place. A bias has `up` without `down`.
    """

    replacement: StoredTensor | None = None
    down: StoredTensor | None = None  # [rank, inputs, *kernel]
    up: StoredTensor | None = None  # [outputs, rank, 1...]
    magnitude: StoredTensor | None = None
    scale: float = 1.0
    rank: int = 0
    embedding: bool = False  # An embedding table is [inputs, outputs].


class _Settings(BaseModel):
    peft_type: Literal["LORA"]
    r: _Rank = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    init_lora_weights: bool | str = True

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _check_patterns(cls, patterns: dict[str, object] | None) -> dict[str, object] | None:
        for pattern in patterns or ():
            try:
                _matches(pattern, "")
            except re.error:
                raise ValueError(f"{brief(pattern)} is not a regular expression") from None
        return patterns

    @field_validator("init_lora_weights")
    @classmethod
    def _check_initialization(cls, method: bool | str) -> bool | str:
        if method not in _SUPPORTED_INITIALIZATIONS:
            raise ValueError("this method also alters the base weights; have PEFT save a plain LoRA adapter")
        return method

    def rank(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _for_module(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        if self.use_rslora:
            return alpha / math.sqrt(rank)
        return alpha / rank


def _matches(pattern: str, module: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", module))


def _for_module(patterns: Mapping[str, _Value] | None, module: str, default: _Value) -> _Value:
    """Returns the value of the first pattern that matches the module, or else `default`."""
    for pattern, value in (patterns or {}).items():
        if _matches(pattern, module):
            return value
    return default


def open_adapter(adapter: str | os.PathLike[str]) -> dict[str, Change]:
    """Returns the adapter's changes by tensor name, as the model that was trained spelt it."""
    folder = _find_folder(adapter)
    settings = _read_settings(folder / "adapter_config.json")
    replacements: dict[str, StoredTensor] = {}
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for key, tensor in _read_tensors(folder).items():
        name = _PEFT_WRAPPERS.sub("", key)
        if ".original_module." in name or name.endswith((".position_ids", ".inv_freq")):
            # These are the unused originals of the modules_to_save, and buffers that are never trained.
            continue
        if not np.isfinite(tensor.read()).all():
            raise CheckpointError(f"the adapter's {key} has values that are not finite")
        factor = _FACTOR.fullmatch(name)
        if factor:
            module, role = factor.groups()
            first = modules[module].setdefault(role, tensor)
        else:
            first = replacements.setdefault(name, tensor)
        # Two keys may have the same name once PEFT's wrappers are removed. Their values must then agree.
        if first is not tensor and not np.array_equal(first.read(), tensor.read()):
            raise CheckpointError(f"the adapter has both {first.name} and {key}, and they differ")

    changes = {name: Change(tensor) for name, tensor in replacements.items()}
    for module, factors in modules.items():
        changes |= _low_rank_changes(module, factors, replacements, settings)
    if not changes:
        raise CheckpointError(f"the adapter in {folder} has no tensors")
    return changes


def _low_rank_changes(
    module: str,
    factors: Mapping[str, StoredTensor],
    replacements: Mapping[str, StoredTensor],
    settings: _Settings,
) -> dict[str, Change]:
    """Returns the changes that one module's LoRA factors make to its weight, and perhaps to its bias."""
    embedding = any(name.startswith("lora_embedding") for name in factors)
    if embedding:
        down, up = "lora_embedding_A", "lora_embedding_B"
    else:
        down, up = "lora_A.weight", "lora_B.weight"
    needed = {down, up}
    if settings.use_dora:
        needed.add("lora_magnitude_vector")
    if set(factors) - {"lora_B.bias"} != needed:
        raise CheckpointError(
            f"the adapter has {', '.join(sorted(factors))} for {module}, "
            f"but adapter_config.json implies {', '.join(sorted(needed))}"
        )

    scale = settings.scale(module)
    weight = f"{module}.weight"
    changes = {
        weight: Change(
            replacement=replacements.get(weight),
            down=factors[down],
            up=factors[up],
            magnitude=factors.get("lora_magnitude_vector"),
            scale=scale,
            rank=settings.rank(module),
            embedding=embedding,
        )
    }
    if "lora_B.bias" in factors:
        bias = f"{module}.bias"
        changes[bias] = Change(replacements.get(bias), up=factors["lora_B.bias"], scale=scale)
    return changes


def _find_folder(adapter: str | os.PathLike[str]) -> Path:
    if is_hub_id(adapter):
        from fastdeploy_vl.checkpoint import hub  # It is slow to import.

        return hub.fetch_adapter(str(adapter))
    if isinstance(adapter, str | os.PathLike):
        folder = os.path.expanduser(adapter)
        if os.path.isdir(folder):
            return Path(folder)
    raise CheckpointError(f"the adapter must be a folder or a hub id, not {brief(adapter)}")


def _read_settings(path: Path) -> _Settings:
    """Reads adapter_config.json. An option that we do not know may change the arithmetic, so must be off."""
    values = read_json(path)
    settings = parse(_Settings, values, str(path), CheckpointError)
    for option, value in values.items():
        if value and option not in _IGNORED_OPTIONS and option not in _Settings.model_fields:
            raise CheckpointError(
                f"{path}: {option} is unsupported: merge with PEFT's merge_and_unload and convert the result"
            )
    return settings


def _read_tensors(folder: Path) -> dict[str, StoredTensor]:
    path = folder / "adapter_model.safetensors"
    if path.exists():
        return {tensor.name: tensor for tensor in read_header(path)}
    path = folder / "adapter_model.bin"
    if path.exists():
        return read_pickled(path)
    raise CheckpointError(f"{folder} has neither adapter_model.safetensors nor adapter_model.bin")
