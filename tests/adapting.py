"""Random adapters for the fixtures, and the checkpoints that they amount to."""

import json
import re

import numpy as np
from safetensors.numpy import save_file

from fastdeploy_vl.checkpoint.listing import list_tensors
from tests.support import checkpoint_of, copy_checkpoint

TOWER = r"vision|visual|projector|connector|aligner|mlp_AR"
DECODER = f"^(?!.*({TOWER}))"


def random_adapter(fixture, folder, targets="", rank=4, seed=0, strength=0.25):
    """Factors for the layers whose names match `targets`, saved as PEFT would. The scale is 2."""
    random, factors = np.random.default_rng(seed), {}
    source = checkpoint_of(fixture) if isinstance(fixture, str) else fixture
    for name, tensor in list_tensors(source).items():
        table = re.search("embed_tokens|position_embedding|query_[0-9]", name)
        if name.endswith(".weight") and len(tensor.shape) > 1 and not table and re.search(targets, name):
            (outputs, *inputs), module = tensor.shape, f"base_model.model.{name.removesuffix('.weight')}"
            size = strength * float(tensor.read()[:64].astype(np.float32).std()) / (2 * rank**0.5)
            factors[f"{module}.lora_A.weight"] = size * random.standard_normal((rank, *inputs), np.float32)
            shape = outputs, rank, *[1] * (len(inputs) - 1)
            factors[f"{module}.lora_B.weight"] = random.standard_normal(shape, np.float32)
    folder.mkdir(parents=True)
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank})
    )
    return folder


def merged_checkpoint(fixture, adapter, folder, weights=None):
    """In float32, and without the package's own merging. `weights` replace the fixture's."""
    merged = copy_checkpoint(fixture, folder)
    tensors = {name: tensor.read().astype(np.float32) for name, tensor in list_tensors(merged).items()} | (
        weights or {}
    )
    factors = {
        name.removeprefix("base_model.model."): tensor.read()
        for name, tensor in list_tensors(adapter).items()
    }
    for name, down in factors.items():
        if name.endswith(".lora_A.weight"):
            up, target = factors[name.replace("lora_A", "lora_B")], name.replace(".lora_A", "")
            update = up.reshape(len(up), -1) @ down.reshape(len(down), -1)
            tensors[target] = tensors[target] + 2 * update.reshape(tensors[target].shape)
    for path in merged.glob("model*.safetensors*"):
        path.unlink()
    save_file(
        {name: np.ascontiguousarray(values) for name, values in tensors.items()}, merged / "model.safetensors"
    )
    return merged
