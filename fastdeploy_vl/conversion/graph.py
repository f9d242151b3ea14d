"""Traces an image encoder into a static graph.

Paddle's static mode and the program under construction belong to the whole process, so only a process
that does nothing else may call `save_graph`.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, nn
from PIL import Image

from fastdeploy_vl.layers.loading import expected_shapes, load_weights
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import MatrixWeight
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.registry import open_family

OUTPUT = "features"
INCOMPLETE_FILES_STATUS = 3  # `main` exits with this if the files could not be written whole.

# In a .pdiparams file, each tensor has two versions and an empty list of offsets, the size of its
# description, that description, and its values.
_TENSOR_PREAMBLE_BYTES = 16
_DESCRIPTION_SIZE_BYTES = 4

_ANY_LENGTH = -1  # This marks a dynamic axis in Paddle's shapes.


class IncompleteFilesError(Exception):
    """Paddle wrote only a part of a file. It does not report failed writes, as on a full disk."""


def main(model: str, prefix: str) -> None:
    """Saves the graph and prints its signature as JSON. The child process of `export.py` runs this."""
    try:
        signature = save_graph(open_family(Path(model)), Path(prefix))
    except IncompleteFilesError:
        sys.exit(INCOMPLETE_FILES_STATUS)
    print(json.dumps(signature))


def save_graph(family: Family, prefix: Path) -> dict[str, Any]:
    """Writes `prefix`.json and `prefix`.pdiparams, and describes the graph's inputs and output."""
    processor = family.processor()
    encoder = family.image_encoder(Placement())
    needed = expected_shapes(encoder)
    load_weights(encoder, {name: tensor for name, tensor in family.tensors().items() if name in needed})
    sample = processor.graph_inputs(Image.new("RGB", (64, 64)), processor.options)
    inputs: dict[str, dict[str, Any]] = {}
    for name, array in sample.items():
        length = len(array) if name in encoder.fixed_inputs else _ANY_LENGTH
        inputs[name] = {"dtype": array.dtype.name, "shape": [length, *array.shape[1:]]}

    weights = _weights_by_path(encoder)
    program = paddle.static.Program()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program, paddle.static.Program()):
            feeds = {name: paddle.static.data(name, **spec) for name, spec in inputs.items()}
            _declare_parameters(encoder, weights)
            features = encoder(**feeds)
            paddle._C_ops.fetch(features, OUTPUT, 0)
    finally:
        paddle.disable_static()

    # The flags are overwrite, readable and trainable.
    paddle.core.serialize_pir_program(program, f"{prefix}.json", True, False, True)
    names = sorted(weights)  # The file has no names, and is read in this order.
    tensors = [weights[name].get_tensor() for name in names]
    # The flags are overwrite, save_as_fp16 and save_to_memory.
    paddle.core.save_combine_func(tensors, names, f"{prefix}.pdiparams", True, False, False)
    _check_graph_file(Path(f"{prefix}.json"))
    _check_weights_file(Path(f"{prefix}.pdiparams"), [weights[name] for name in names])
    return {"inputs": inputs, "outputs": {OUTPUT: {"dtype": "float32", "shape": list(features.shape)}}}


def _check_graph_file(path: Path) -> None:
    """Raises unless the file is whole, which a JSON object is if it parses."""
    try:
        json.loads(path.read_bytes())
    except ValueError:
        raise IncompleteFilesError(path) from None


def _check_weights_file(path: Path, tensors: list[Tensor]) -> None:
    """Raises unless the file ends exactly where the last of these tensors does."""
    with path.open("rb") as file:
        end = 0
        for tensor in tensors:
            file.seek(end + _TENSOR_PREAMBLE_BYTES)
            description_bytes = int.from_bytes(file.read(_DESCRIPTION_SIZE_BYTES), sys.byteorder)
            value_bytes = math.prod(tensor.shape) * tensor.element_size()
            end += _TENSOR_PREAMBLE_BYTES + _DESCRIPTION_SIZE_BYTES + description_bytes + value_bytes
    if path.stat().st_size != end:
        raise IncompleteFilesError(path)


def _weights_by_path(encoder: nn.Layer) -> dict[str, Tensor]:
    """Returns the parameters and constant tables, by their dotted paths within the encoder.

    A `MatrixWeight` is a stack of matrices, called groups. A tower's has only one, so it becomes [in, out].
    """
    weights = {}
    for path, layer in encoder.named_sublayers("encoder", include_self=True):
        for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            weights[f"{path}.{key}"] = tensor[0] if isinstance(layer, MatrixWeight) else tensor
    return weights


def _declare_parameters(encoder: nn.Layer, weights: dict[str, Tensor]) -> None:
    """Swaps the layers' tensors for parameters of the graph."""
    initializer = nn.initializer.Constant()  # This goes into the startup program, which never runs.
    for path, layer in encoder.named_sublayers("encoder", include_self=True):
        for holder in (layer._parameters, layer._buffers):
            for key in list(holder):
                name = f"{path}.{key}"
                tensor = weights[name]
                value = paddle.pir.core.create_parameter(
                    tensor.dtype, tensor.shape, name, initializer=initializer
                )
                # The layer takes group 0 of its matrix. Indexing a list adds no slice operator to the graph.
                holder[key] = [value] if isinstance(layer, MatrixWeight) else value
