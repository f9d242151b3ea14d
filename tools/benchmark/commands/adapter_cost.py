"""Measures what a rank-16 adapter of all the decoder's layers costs decoding."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.core.runtime import import_paddle

RANK = 16
TOKENS = 48
TURNS = 9


def write_adapter(model: str, folder: Path) -> None:
    """Writes a random LoRA adapter for every projection in the decoder's layers."""
    import_paddle()
    from fastdeploy_vl.models.registry import open_family

    family = open_family(model)
    random = np.random.default_rng(0)
    factors = {}
    for name, tensor in family.checkpoint.tensors.items():
        if name.startswith(f"{family.decoder.prefix}.layers.") and "proj" in name and len(tensor.shape) == 2:
            outputs, inputs = tensor.shape
            for factor, shape in {"A": (RANK, inputs), "B": (outputs, RANK)}.items():
                values = random.standard_normal(shape, np.float32) / 100
                factors[name.replace(".weight", f".lora_{factor}.weight")] = values
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK}))


def token_seconds(predictor: Predictor, requests: int, lora: str | None) -> float:
    """Returns the seconds of one decode step. The penalty keeps speculative decoding off."""
    params = SamplingParams(max_tokens=TOKENS, ignore_eos=True, presence_penalty=0.01)
    questions = [[{"role": "user", "content": f"Count from {number}."}] for number in range(requests)]
    timings = predictor.chat_batch(questions, params, lora=lora)[-1].timings
    return (timings.total - timings.first_token) / (TOKENS - 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(args.model, Path(folder))
        predictor = Predictor(args.model, lora_modules={"adapter": folder})
    with predictor:
        for requests in (1, 8):
            turns = [
                [token_seconds(predictor, requests, lora) for lora in (None, "adapter")] for _ in range(TURNS)
            ]
            rate = requests / statistics.median(base for base, _ in turns)
            ratio = statistics.median(adapted / base for base, adapted in turns)
            print(
                f"{requests} at once: {rate:.1f} tokens/s without it, and {ratio - 1:.0%} more time with it"
            )
