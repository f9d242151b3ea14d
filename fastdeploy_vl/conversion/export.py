"""Saves an image encoder as a static graph for `paddle.inference`, and makes that graph's inputs."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdeploy_vl.checkpoint import checksums
from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.conversion.destination import Destination
from fastdeploy_vl.conversion.graph import INCOMPLETE_FILES_STATUS
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.validation import listed
from fastdeploy_vl.inputs.images import ImageSource, load_image
from fastdeploy_vl.layers.loading import check_tensors, weight_bytes
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.registry import FAMILIES, family_of, open_family

FORMAT_VERSION = 1
_GRAPH_BYTES = 64 << 20  # This much disk is allowed for the operators and the constant tables.
_MAX_REASON_CHARACTERS = 300  # An error quotes this much from the end of the tracer's stderr.
# The path is set before any import, since `python -c` would search the current folder first.
_TRACER = """
import sys
sys.path[:] = sys.argv[3:]
from fastdeploy_vl.core.runtime import import_paddle
import_paddle()
from fastdeploy_vl.conversion.graph import main
main(*sys.argv[1:3])
"""


def export_encoder(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    revision: str | None = None,
) -> Path:
    """Writes the tower and projector as encoder.json and encoder.pdiparams, and returns their folder."""
    destination = Destination(output, "export", overwrite=overwrite)
    family = open_family(model, revision)
    checkpoint = family.checkpoint
    files = [checkpoint.folder / "config.json", *checkpoint.processor_files()]
    weight_files = {tensor.path for tensor in checkpoint.tensors.values()}
    destination.protect({*files, *weight_files})
    family.processor()  # The processor's files must load too.
    check_tensors(EmbeddedModel(family, Placement(), checkpoint.quantization), family.tensors())
    size = weight_bytes(family.image_encoder(Placement()))
    size += sum(path.stat().st_size for path in files)
    checksums.check_source(checkpoint.folder)

    with destination.draft(size + _GRAPH_BYTES) as folder:
        signature = _trace(checkpoint.folder, folder / "encoder")
        for path in files:
            shutil.copyfile(path, folder / path.name)
        manifest = {"format_version": FORMAT_VERSION, "model_type": checkpoint.model_type}
        (folder / "manifest.json").write_text(json.dumps(manifest | signature, indent=1), encoding="utf-8")
        digests = {path.name: checksums.digest_of(path) for path in folder.iterdir()}
        (folder / checksums.CHECKSUMS).write_bytes(checksums.encode(digests))
        for path in folder.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
    return destination.folder


def _trace(source: Path, prefix: Path) -> dict[str, Any]:
    """Saves the graph at `prefix`, and returns the description of its inputs and output.

    Another process does the work, since static mode would reach the predictors on this one's other threads.
    """
    command = [sys.executable, "-c", _TRACER, str(source), str(prefix), *map(str, sys.path)]
    tracer = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if tracer.returncode == INCOMPLETE_FILES_STATUS:
        raise OSError("the encoder's files were cut short, probably by a full disk")
    if tracer.returncode:
        reason = " ".join(tracer.stderr.split())[-_MAX_REASON_CHARACTERS:]
        raise FastDeployVLError(f"tracing the encoder failed with status {tracer.returncode}: {reason}")
    signature: dict[str, Any] = json.loads(tracer.stdout.splitlines()[-1])
    return signature


def encoder_inputs(
    model: str | os.PathLike[str],
    images: Sequence[ImageSource],
    *,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    revision: str | None = None,
) -> list[dict[str, Array]]:
    """Returns an exported encoder's inputs by name, for each image. `model` may be the export's folder."""
    listed("images", images)
    checkpoint = open_checkpoint(model, FAMILIES, weights=False, revision=revision)
    processor = family_of(checkpoint).processor()
    options = processor.options.overridden(mm_processor_kwargs)
    loaded = (load_image(source, f"image {number}") for number, source in enumerate(images, 1))
    all_inputs = (processor.graph_inputs(image, options) for image in loaded)
    # Paddle's predictor wants contiguous arrays.
    return [{name: array.copy(order="C") for name, array in inputs.items()} for inputs in all_inputs]
