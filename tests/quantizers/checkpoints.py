"""Puts every linear layer of a checkpoint through a writer."""

import re
import shutil

import torch
from safetensors.torch import save_file

from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.core.dtypes import FLOAT32
from tests.prequantizing import is_linear
from tests.support import edit_json


def write_both(source, writer, folder):
    """Gives the quantized checkpoint, and its twin with the decoded weights in float32."""
    quantized, decoded = {}, {}
    for name, tensor in list_tensors(source).items():
        values = torch.from_numpy(tensor.read().astype(FLOAT32))
        packed = writer.pack(values) if is_linear(name, tensor.shape) else None
        if packed is None:
            quantized[name], decoded[name] = values.bfloat16(), values
            continue
        stored, decoded[name] = packed
        quantized |= {re.sub("weight$", suffix, name): part for suffix, part in stored.items()}
    for kind, tensors in {"quantized": quantized, "decoded": decoded}.items():
        shutil.copytree(source, folder / kind, ignore=shutil.ignore_patterns("model*.safetensors*"))
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(contiguous, folder / kind / "model.safetensors")
    edit_json(
        folder / "quantized/config.json", lambda config: config.update(quantization_config=writer.config)
    )
    return folder / "quantized", folder / "decoded"
