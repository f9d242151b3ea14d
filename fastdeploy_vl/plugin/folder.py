"""The folder that FastDeploy serves from: a flat config of ours beside links to the checkpoint's files."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

from fastdeploy_vl.checkpoint.checksums import CHECKSUMS
from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import CheckpointError, FastDeployVLError
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.flat_config import ARCHITECTURE, DEFAULT_DTYPE, flat_config

NATIVE_ARCHITECTURE = "PaddleOCRVLForConditionalGeneration"
SERVED_ARCHITECTURES = (ARCHITECTURE, NATIVE_ARCHITECTURE)

_LINKED = (".json", ".jinja", ".safetensors", ".bin")
_OWN = ("config.json", CHECKSUMS)  # the checksums cover the source's config, and not ours


def architecture_of(folder: str | Path) -> str | None:
    try:
        listed = read_json(Path(folder) / "config.json").get("architectures")
    except CheckpointError:
        return None
    return str(listed[0]) if isinstance(listed, list) and listed else None


def is_native(checkpoint: Checkpoint) -> bool:
    """Whether FastDeploy runs it with classes of its own, and not with ours."""
    return bool(checkpoint.config["model_type"] == "paddleocr_vl")


def check_servable(checkpoint: Checkpoint) -> None:
    """Refuses the folders that only the predictor runs."""
    if checkpoint.converted and is_native(checkpoint):
        raise CheckpointError(
            f"{checkpoint.folder} was converted, but FastDeploy runs PaddleOCR-VL itself and reads only "
            "Hugging Face's layout: give it the original checkpoint"
        )
    if is_native(checkpoint) and checkpoint.config.get("torch_dtype") != "bfloat16":
        raise CheckpointError(
            "FastDeploy's PaddleOCR-VL needs a checkpoint as its authors publish it, with a torch_dtype of "
            f"bfloat16 in config.json, and {checkpoint.folder} is not one; --engine embedded runs it"
        )
    if checkpoint.quantization:
        raise CheckpointError(
            f"{checkpoint.folder} was quantized to {checkpoint.quantization} for the predictor, in a form "
            "that FastDeploy cannot read: give it the original checkpoint or a 16-bit conversion, "
            f"and it quantizes that itself with --quantization {checkpoint.quantization}"
        )


def prepare_folder(family: Family, dtype: str = DEFAULT_DTYPE) -> Path:
    """Made once in the cache for each checkpoint and dtype, and renamed into place."""
    source = family.checkpoint.folder.resolve()
    config = json.dumps(flat_config(family, dtype), indent=1)
    names = sorted(path.name for path in source.iterdir() if path.suffix in _LINKED and path.name not in _OWN)
    digest = hashlib.sha256(os.fsencode(repr((str(source), config, names)))).hexdigest()[:16]
    folder = host.cache_folder() / "fastdeploy" / digest
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch) / "model"
                draft.mkdir()
                (draft / "config.json").write_text(config)
                for name in names:
                    (draft / name).symlink_to(source / name)
                draft.rename(folder)
    except OSError as error:
        if not folder.exists():  # else another process was first
            raise FastDeployVLError(
                f"cannot prepare {folder} ({error}); set FASTDEPLOY_VL_CACHE to another folder"
            ) from error
    return folder
