"""Opens a folder or a hub id as a `Checkpoint` on this machine."""

import logging
import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.checkpoint.prequantized.assembly import assemble
from fastdeploy_vl.checkpoint.prequantized.settings import methods_in_config
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.checkpoint.unsupported import check_config
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.quantization import SCHEMES
from fastdeploy_vl.core.validation import Model, brief, parse

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")

# Our flat configs, made for FastDeploy, keep the original under this key.
WRAPPED_KEY = "fastdeploy_vl"
# A wrapped config has one of these format versions.
_PREPARED = 1  # The folder has the original's tensors.
_CONVERTED = 2  # The folder has the tensors that `convert` wrote.
# The authors give these models DeepSeek-VL2's model_type. A copy that transformers saved has the one here.
_MODEL_TYPES_BY_ARCHITECTURE = {
    "DeepseekOCRForCausalLM": "DeepseekOCR",
    "DeepseekOCR2ForCausalLM": "DeepseekOCR2",
}
# A config without architectures still names the tower that follows SAM.
_MODEL_TYPES_BY_TOWER = {"clip-l-14-224": "DeepseekOCR", "qwen2-0-5b": "DeepseekOCR2"}
_PROCESSOR_FILES = (
    *("generation_config.json", "preprocessor_config.json", "processor_config.json", "chat_template.jinja"),
    *("chat_template.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, with its original config and its tensors by name."""

    folder: Path
    config: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]
    quantization: str | None = None  # This is the scheme of a folder that we quantized.
    converted: bool = False

    @property
    def model_type(self) -> str:
        """The kind of model, as a key of `models.registry.FAMILIES`."""
        for key in ("architectures", "auto_map"):
            for architecture, model_type in _MODEL_TYPES_BY_ARCHITECTURE.items():
                if architecture in str(self.config.get(key)):
                    return model_type
        vision = self.config.get("vision_config")
        towers = vision.get("width") if isinstance(vision, Mapping) else None
        for tower, model_type in _MODEL_TYPES_BY_TOWER.items():
            if isinstance(towers, Mapping) and tower in towers:
                return model_type
        return str(self.config["model_type"])

    @property
    def source_bits(self) -> int | None:
        """The fewest bits that another tool has quantized any tensor to."""
        bits = (tensor.source_bits for tensor in self.tensors.values() if tensor.source_bits)
        return min(bits, default=None)

    def settings(self, schema: type[Model]) -> Model:
        """Returns config.json, validated against the schema."""
        source = str(self.folder / "config.json")
        settings = parse(schema, self.config, source, CheckpointError)
        for key, value in settings.model_dump().items():
            _check_range(value, f"{source}: {key}")
        return settings

    def processor_files(self) -> list[Path]:
        """Returns the folder's files that shape prompts, images and generation."""
        paths = [self.folder / name for name in _PROCESSOR_FILES]
        return [path for path in paths if path.is_file()]

    def json(self, name: str) -> dict[str, Any]:
        """Reads a file of settings. A missing one counts as empty."""
        return read_json(self.folder / name, optional=True)


def _check_range(value: object, name: str) -> None:
    """Rejects any number within `value` that the kernels cannot hold in 32 bits.

    Python's JSON has Infinity, and integers of any size.
    """
    if isinstance(value, Mapping):
        for key, member in value.items():
            _check_range(member, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            _check_range(member, f"{name}.{index}")
    elif _is_out_of_range(value):
        raise CheckpointError(f"{name}: {brief(value)} is out of range")


def _is_out_of_range(value: object) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return isinstance(value, int) and abs(value) >= 2**31


def wrap_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns what a flat config holds under `WRAPPED_KEY`."""
    if not checkpoint.converted:
        return {"format_version": _PREPARED, "config": checkpoint.config}
    return {
        "format_version": _CONVERTED,
        "quantization": checkpoint.quantization,
        "config": checkpoint.config,
    }


def _read_config(folder: Path) -> Checkpoint:
    """Returns a checkpoint without its tensors. A flat config gives way to the original in it."""
    config = read_json(folder / "config.json")
    wrapped = config.get(WRAPPED_KEY)
    if wrapped is None:
        return Checkpoint(folder, config, {})
    version = wrapped.get("format_version") if isinstance(wrapped, dict) else None
    if version not in (_PREPARED, _CONVERTED):
        raise CheckpointError(
            f"{folder} has format version {brief(version)}, "
            f"and this release reads {_PREPARED} and {_CONVERTED}"
        )
    original = wrapped.get("config")
    if not isinstance(original, dict):
        raise CheckpointError(f"{folder / 'config.json'} lacks the original config, {WRAPPED_KEY}.config")
    scheme = wrapped.get("quantization")
    if scheme not in (None, *SCHEMES):
        raise CheckpointError(
            f"{folder} is quantized to {brief(scheme)}, and this release reads {' and '.join(SCHEMES)}"
        )
    return Checkpoint(folder, original, {}, scheme, converted=version == _CONVERTED)


def is_hub_id(name: object) -> bool:
    """Tells whether this names a repository. A path that exists wins over the repository of that name."""
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not os.path.exists(name)


def open_checkpoint(
    model: str | os.PathLike[str],
    model_types: Collection[str],
    *,
    weights: bool = True,
    revision: str | None = None,
) -> Checkpoint:
    """Opens a folder, or downloads a repository. Without `weights`, the result has no tensors.

    An unsupported model type or quantization is rejected before the weights are downloaded.
    """
    if not isinstance(model, str | os.PathLike) or not str(model):
        raise CheckpointError(f"the model must be a folder or a hub id, not {brief(model)}")
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise CheckpointError(f"the revision must be a branch, a tag or a commit, not {brief(revision)}")

    folder = Path(os.path.expanduser(model))  # Path.expanduser raises for unknown users.
    is_remote = is_hub_id(model)
    if is_remote:
        from fastdeploy_vl.checkpoint import hub  # It is slow to import.

        folder = hub.fetch_config(str(model), revision or "main")
    elif not os.path.isdir(folder):  # Path.is_dir raises for over-long names.
        raise CheckpointError(
            f"{model} is neither a folder nor a hub id such as deepseek-ai/deepseek-vl2-tiny"
        )
    elif revision:
        logger.warning("%s is a folder, so the revision %s does not apply", model, revision)

    checkpoint = _read_config(folder)
    check_config(str(model), checkpoint.config, model_types)
    methods = methods_in_config(str(model), checkpoint.config)
    if is_remote:
        folder = hub.fetch_checkpoint(str(model), revision or "main", weights=weights)
    tensors = {}
    if weights:
        tensors = assemble(str(model), folder, methods, list_tensors(folder))
    return replace(checkpoint, folder=folder, tensors=tensors)
