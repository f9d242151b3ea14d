"""Makes the folder that FastDeploy serves: a flat config of ours beside links to a checkpoint's files."""

import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from fastdeploy_vl.checkpoint.checksums import CHECKSUMS
from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.checkpoint.prequantized.settings import CONFIG_KEYS
from fastdeploy_vl.checkpoint.source import WRAPPED_KEY, Checkpoint, wrap_config
from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import CheckpointError, FastDeployVLError, InputError
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.flat_config import ARCHITECTURE, DEFAULT_DTYPE, flat_config

NATIVE_ARCHITECTURE = "PaddleOCRVLForConditionalGeneration"
SERVED_ARCHITECTURES = (ARCHITECTURE, NATIVE_ARCHITECTURE)

_LINKED_SUFFIXES = (".json", ".jinja", ".safetensors", ".bin")
_NEVER_LINKED = ("config.json", CHECKSUMS)  # The checksums cover the source's config, and not ours.
# This matches within the names of FastDeploy's schemes whose weights have fewer than 8 bits.
_LOW_BIT_SCHEME = re.compile("wint[24]|w4a|fp4")


def architecture_of(folder: str | Path) -> str | None:
    """Returns the first architecture that the folder's config.json names, if there is one."""
    try:
        architectures = read_json(Path(folder) / "config.json").get("architectures")
    except CheckpointError:
        return None
    if isinstance(architectures, list) and architectures:
        return str(architectures[0])
    return None


def is_native(checkpoint: Checkpoint) -> bool:
    """Tells whether FastDeploy runs the checkpoint with classes of its own, and not with ours."""
    return bool(checkpoint.config["model_type"] == "paddleocr_vl")


def is_prequantized(checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint's tensors or its config are those of another tool's quantization."""
    return bool(checkpoint.source_bits) or any(checkpoint.config.get(key) for key in CONFIG_KEYS)


def check_servable(checkpoint: Checkpoint) -> None:
    """Refuses the folders that only the predictor runs."""
    if checkpoint.converted and is_native(checkpoint):
        raise CheckpointError(
            f"{checkpoint.folder} was converted, but FastDeploy runs PaddleOCR-VL itself and reads only "
            "Hugging Face's layout: give it the original checkpoint"
        )
    if is_native(checkpoint) and not _has_authors_config(checkpoint):
        raise CheckpointError(
            "FastDeploy's PaddleOCR-VL needs a checkpoint as its authors publish it, with a torch_dtype of "
            f"bfloat16 in config.json, and {checkpoint.folder} is not one; --engine embedded runs it"
        )
    if checkpoint.quantization:
        scheme = "wint8" if checkpoint.source_bits == 4 else checkpoint.quantization
        raise CheckpointError(
            f"{checkpoint.folder} was quantized to {checkpoint.quantization} for the predictor, in a form "
            "that FastDeploy cannot read: give it the original checkpoint or a 16-bit conversion, "
            f"and it quantizes that itself with --quantization {scheme}"
        )


def _has_authors_config(checkpoint: Checkpoint) -> bool:
    if is_prequantized(checkpoint):
        # The worker decodes it to bfloat16, whichever type it names. Only transformers 5 nests the keys.
        return "text_config" not in checkpoint.config
    return checkpoint.config.get("torch_dtype") == "bfloat16"


def check_requantization(family: Family, scheme: str) -> None:
    """Refuses to let FastDeploy round 4-bit weights to 4 bits again. `scheme` may be a whole JSON config."""
    low_bits = _LOW_BIT_SCHEME.search(scheme.lower())
    if not low_bits:
        return
    prefix = f"{family.decoder.prefix}.layers."
    layer_tensors = [tensor for name, tensor in family.tensors().items() if name.startswith(prefix)]
    if any(tensor.source_bits == 4 for tensor in layer_tensors):
        raise InputError(
            f"this checkpoint has 4 bits already, and FastDeploy would round it to {low_bits[0]} a second "
            "time, which nearly doubles its error. It works with --quantization wint8, or --engine embedded"
        )


def prepare_folder(family: Family, dtype: str = DEFAULT_DTYPE) -> Path:
    """Returns the served folder, which is made once in the cache for each checkpoint and dtype."""
    source = family.checkpoint.folder.resolve()
    config = json.dumps(_served_config(family, dtype), indent=1)
    names = sorted(path.name for path in source.iterdir() if _is_linked(path))
    key = repr((str(source), config, names))
    digest = hashlib.sha256(os.fsencode(key)).hexdigest()[:16]
    folder = host.cache_folder() / "fastdeploy" / digest
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        if not folder.exists():
            _write_folder(folder, config, source, names)
    except OSError as error:
        if not folder.exists():  # If it exists, another process was first.
            raise FastDeployVLError(
                f"cannot prepare {folder} ({error}); set FASTDEPLOY_VL_CACHE to another folder"
            ) from error
    return folder


def _is_linked(path: Path) -> bool:
    return path.suffix in _LINKED_SUFFIXES and path.name not in _NEVER_LINKED


def _write_folder(folder: Path, config: str, source: Path, names: list[str]) -> None:
    """Writes the config and links to the files `names` of `source`, and renames the whole into place."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / "model"
        draft.mkdir()
        (draft / "config.json").write_text(config)
        for name in names:
            (draft / name).symlink_to(source / name)
        draft.rename(folder)


def _served_config(family: Family, dtype: str) -> dict[str, Any]:
    checkpoint = family.checkpoint
    if not (is_native(checkpoint) and is_prequantized(checkpoint)):
        return flat_config(family, dtype)
    # FastDeploy's own model needs the authors' keys. It gets decoded weights, so it is told of no others.
    dropped = (*CONFIG_KEYS, "dtype")
    config = {key: value for key, value in checkpoint.config.items() if key not in dropped}
    return config | {"torch_dtype": "bfloat16", WRAPPED_KEY: wrap_config(checkpoint)}
