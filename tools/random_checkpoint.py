"""Writes a checkpoint of a published model's size with random weights, to measure speed and memory."""

import argparse
import itertools
import json
import math
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.checkpoint.tensors import INDEX, StoredTensor
from fastdeploy_vl.core import host
from fastdeploy_vl.core.dtypes import BFLOAT16, Array
from fastdeploy_vl.core.runtime import import_paddle
from tools.shapes import SHAPES, Shape

_SHARD_BYTES = 1 << 30
_MAX_THREADS = 16  # Each holds a shard, twice.
# All weights are cut from one array of this many normal values, and a larger tensor repeats them.
# The length is a prime, so that such a tensor's rows still differ.
_NOISE_VALUES = 4_000_037
_VECTOR_STD = 0.02  # of biases and of norms' gains
_BYTES_PER_WEIGHT = BFLOAT16.itemsize

Shapes = dict[str, tuple[int, ...]]


def write_checkpoint(shape: Shape, folder: Path, seed: int = 0) -> int:
    """Writes the checkpoint into an empty folder, and returns its number of parameters."""
    tensors = tensor_shapes(shape)
    parameters = sum(map(math.prod, tensors.values()))
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise SystemExit(f"{folder} is not empty")
    needed_bytes = _BYTES_PER_WEIGHT * parameters
    if shutil.disk_usage(folder).free < needed_bytes:
        raise SystemExit(f"{folder} needs {needed_bytes / 1e9:.1f} GB of free disk")

    noise = np.random.default_rng(seed).standard_normal(_NOISE_VALUES, np.float32)

    def write_shard(number: int, shard: Shapes) -> dict[str, str]:
        file = f"model-{number:05}.safetensors"
        random = np.random.default_rng([seed, number])
        save_file({name: _values(name, size, noise, random) for name, size in shard.items()}, folder / file)
        return dict.fromkeys(shard, file)

    with ThreadPoolExecutor(min(host.usable_cores(), _MAX_THREADS)) as pool:
        shards = pool.map(write_shard, itertools.count(1), _shards(tensors))
        weight_map = {name: file for shard in shards for name, file in shard.items()}
    _byte_tokenizer(shape.special_tokens).save(str(folder / "tokenizer.json"))
    files = {
        INDEX: {"weight_map": weight_map},
        "tokenizer_config.json": dict(zip(("bos_token", "eos_token"), shape.special_tokens, strict=False)),
        **shape.files,
        "config.json": shape.config,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    return parameters


def tensor_shapes(shape: Shape) -> Shapes:
    """Returns the shapes of all tensors that the model runs."""
    import_paddle()
    from fastdeploy_vl.layers.loading import expected_shapes
    from fastdeploy_vl.layers.placement import Placement
    from fastdeploy_vl.models.embedded import EmbeddedModel
    from fastdeploy_vl.models.registry import family_of

    telling = {
        name: StoredTensor(name, size, "BF16", Path(), 0) for name, size in shape.telling_tensors.items()
    }
    family = family_of(Checkpoint(Path(), shape.config, telling))
    return expected_shapes(EmbeddedModel(family, Placement()))


def _shards(tensors: Shapes) -> Iterator[Shapes]:
    shard: Shapes = {}
    for name, size in tensors.items():
        shard[name] = size
        if _BYTES_PER_WEIGHT * sum(map(math.prod, shard.values())) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def _values(name: str, size: tuple[int, ...], noise: Array, random: np.random.Generator) -> Array:
    """Returns a tensor of noise, scaled so that activations keep their size from layer to layer."""
    count = math.prod(size)
    start = random.integers(len(noise))
    # The values begin at `start` and wrap around the end of the noise. No value is taken twice here:
    # if the tensor needs more, `np.resize` repeats them below.
    overhang = max(start + count - len(noise), 0)
    drawn = np.concatenate([noise[start : start + count], noise[: min(start, overhang)]])
    if len(size) == 1:
        mean = 1 if name.endswith(".weight") else 0  # A norm's gain is near 1.
        drawn = _VECTOR_STD * drawn + mean
    elif "embed_tokens" not in name:
        fan_in = count / size[0]
        drawn /= math.sqrt(fan_in)
    return np.resize(drawn.astype(BFLOAT16), size)


def _byte_tokenizer(special_tokens: list[str]) -> Tokenizer:
    """Returns a tokenizer with one token for each byte, followed by the special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    parameters = write_checkpoint(SHAPES[arguments.shape], arguments.folder, arguments.seed)
    print(f"wrote {parameters:,} parameters to {arguments.folder}")


if __name__ == "__main__":
    main()
