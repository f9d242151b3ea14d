"""`fastdeploy_vl.convert` decides what goes into a converted folder."""

import os
from dataclasses import replace
from pathlib import Path

from fastdeploy_vl.checkpoint import checksums, identity
from fastdeploy_vl.checkpoint.files import read_bytes
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.conversion.destination import Destination
from fastdeploy_vl.conversion.language_model import language_model
from fastdeploy_vl.conversion.lora import merge_adapter
from fastdeploy_vl.conversion.shards import Entry, layout_metadata
from fastdeploy_vl.conversion.writer import Contents, write_folder
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.quantization import check_scheme
from fastdeploy_vl.core.validation import boolean
from fastdeploy_vl.layers.loading import check_tensors, expected_shapes, matrix_bits
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.flat_config import flat_config
from fastdeploy_vl.models.registry import open_family

_COPIED = ("[!.]*.json", "[!.]*.jinja", "tokenizer.model", "merges.txt")
_NOT_COPIED = ("config.json", checksums.CHECKSUMS, "*.index.json", "adapter_config.json")


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    quantization: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    language_model_only: bool = False,
    overwrite: bool = False,
    revision: str | None = None,
) -> Path:
    """Writes a hub id or folder to `output` in Paddle's layout, and returns that folder.

    docs/convert.md describes the options and the format.
    """
    check_scheme(quantization)
    if boolean("language_model_only", language_model_only) and quantization:
        raise InputError("the language model alone cannot be quantized: PaddleNLP does not read our packing")
    # The output is checked first, since the download can take hours.
    destination = Destination(output, "conversion", overwrite=overwrite)

    family = open_family(source, revision)
    checkpoint = family.checkpoint
    weight_files = {tensor.path for tensor in checkpoint.tensors.values()}
    destination.protect({checkpoint.folder / "config.json", *weight_files})
    stored_scheme = checkpoint.quantization
    is_copy = quantization in (None, stored_scheme) and lora is None and not language_model_only
    if stored_scheme and not is_copy:
        raise InputError(
            f"{source} is already quantized to {stored_scheme}, and can only be copied: use the original"
        )

    scheme = stored_scheme or quantization
    network = EmbeddedModel(family, Placement(), scheme)
    check_tensors(network, family.tensors())
    family.processor()  # The processor's files must load too.
    if lora is not None:
        family.checkpoint = replace(checkpoint, tensors=merge_adapter(family, lora))
        check_tensors(network, family.tensors())  # The adapter may have trained a bias that has no place.
    family.checkpoint = _without_added_biases(family, network)

    if language_model_only:
        contents = language_model(family)
    else:
        family.checkpoint = replace(family.checkpoint, quantization=scheme, converted=True)
        contents = _whole_model(family, scheme)
    checksums.check_source(checkpoint.folder)
    write_folder(contents, destination)
    identity.note_written(destination.folder)
    return destination.folder


def _without_added_biases(family: Family, network: EmbeddedModel) -> Checkpoint:
    """Returns the checkpoint without the biases of zeros that GPTQ's writers add.

    After `check_tensors`, these are the only tensors that the network has no place for.
    """
    needed = expected_shapes(network)
    added = {tensor.name for name, tensor in family.tensors().items() if name not in needed}
    kept = {name: tensor for name, tensor in family.checkpoint.tensors.items() if name not in added}
    return replace(family.checkpoint, tensors=kept)


def _whole_model(family: Family, scheme: str | None) -> Contents:
    """Lists the folder's contents. Each matrix gets the bits that the predictor would hold it in."""
    placement = Placement(stored=family.tensors(), keeps_quantized=True)
    bits = matrix_bits(EmbeddedModel(family, placement, scheme))
    entries = [
        Entry(tensor.name, tensor, transposed=name in bits, bits=bits.get(name))
        for name, tensor in family.tensors().items()
    ]
    return Contents(flat_config(family), entries, small_files(family.checkpoint.folder), layout_metadata)


def small_files(folder: Path) -> dict[str, bytes]:
    """Reads the files that a copy of the model needs, besides its config and weights."""
    files = {}
    for pattern in _COPIED:
        for path in folder.glob(pattern):
            is_excluded = any(path.match(excluded) for excluded in _NOT_COPIED)
            if not path.is_dir() and not is_excluded:
                files[path.name] = read_bytes(path)
    return files
