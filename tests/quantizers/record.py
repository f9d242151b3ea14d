"""Records the samples in tests/checkpoint/prequantized, which `make test` reads without torch.

    .venv-quantized/bin/python -m tests.quantizers.record

Each has a matrix as its writer stores it under `layer.`, that writer's own decoding as `decoded`, and the
`quantization_config` in its metadata.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.quantizers.writers import WRITERS

SAMPLES = Path(__file__).parents[1] / "checkpoint" / "prequantized"
# The first that a writer can pack. They end in a part of a byte, a word, a block or a group.
SHAPES = [(13, 75), (13, 96), (16, 96), (32, 160)]


def record(name, folder):
    writer = WRITERS[name]
    generator = torch.Generator().manual_seed(0)
    attempts = (writer.pack(0.05 * torch.randn(shape, generator=generator)) for shape in SHAPES)
    stored, decoded = next(filter(None, attempts))
    tensors = {f"layer.{suffix}": tensor for suffix, tensor in stored.items()} | {"decoded": decoded}
    path = folder / f"{name}.safetensors"
    metadata = {"quantization_config": json.dumps(writer.config)}
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, metadata)
    return path


if __name__ == "__main__":
    for name in WRITERS:
        print(record(name, SAMPLES))
