"""Fixtures as another tool would have quantized them, without torch.

These packers only make whole models to load. That we read each format as its writer means it is checked
on the writers' own samples, in tests/checkpoint/test_prequantized.py.
"""

import json
import re
import shutil
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from fastdeploy_vl import Predictor, convert
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.checkpoint.tensors import read_header
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32
from fastdeploy_vl.layers.placement import Placement
from tests.support import GOLDEN, IMAGES, TOLERANCE, ask, copy_checkpoint, dequantize, edit_json

SAMPLES = GOLDEN.parent / "checkpoint" / "prequantized"
GROUP_SIZE = 64
MAX_ADDED_ERROR = 0.01  # of a matrix in 8 bits, relative; a second rounding to 4 bits adds 0.08
CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True},
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp8": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}},
    },
}


def pack_gptq(weight):
    """Its scales are bfloat16 values, so that our format holds it without loss."""
    outputs, inputs = weight.shape
    groups = np.arange(inputs, dtype=np.int32) // GROUP_SIZE
    largest = np.maximum.reduceat(np.abs(weight), np.arange(0, inputs, GROUP_SIZE), axis=1)
    scales = (largest / 7).astype(BFLOAT16).astype(np.float16)
    codes = (np.rint(weight / scales[:, groups]) + 8).astype(np.uint8)
    stored = {
        "qweight": np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32).T,
        "scales": scales.T,
        "qzeros": np.full((scales.shape[1], outputs // 8), 0x77777777, np.int32),
        "g_idx": groups,
        "bias": np.zeros(outputs, np.float16),  # AutoGPTQ gives one to every layer
    }
    return stored, (codes.astype(FLOAT32) - 8) * scales[:, groups]


def pack_nf4(weight):
    levels = sample("nf4")[0]["layer.weight.quant_map"]
    blocks = weight.reshape(-1, 64)
    absmax = np.abs(blocks).max(axis=1, keepdims=True)
    codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, blocks / absmax).astype(np.uint8)
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": weight.shape})
    stored = {
        "weight": (codes[:, ::2] << 4 | codes[:, 1::2]).reshape(-1, 1),
        "weight.absmax": absmax[:, 0],
        "weight.quant_map": levels,
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state.encode(), np.uint8),
    }
    return stored, (levels[codes] * absmax).reshape(weight.shape)


def pack_fp8(weight):
    scales = np.abs(weight).max(axis=1, keepdims=True) / 448
    codes = (weight / scales).astype(ml_dtypes.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale": scales, "input_scale": np.ones(1, FLOAT32)}
    return stored, codes.astype(FLOAT32) * scales


PACKERS = {"gptq": pack_gptq, "nf4": pack_nf4, "fp8": pack_fp8}


def is_linear(name, shape):
    return len(shape) == 2 and name.endswith(".weight") and not re.search("embed|pos_|query_", name)


def prequantized(fixture, kind, folder, skip="$^"):
    """Gives a copy with every linear layer quantized, and its twin with the decoded weights in float32.

    The layers whose names match `skip` are left as they are.
    """
    quantized_folder = copy_checkpoint(fixture, folder / kind)
    quantized, decoded = {}, {}
    for name, tensor in list_tensors(quantized_folder).items():
        values = np.array(tensor.read())
        if not is_linear(name, tensor.shape) or re.search(skip, name) or any(np.mod(tensor.shape, 8)):
            quantized[name] = decoded[name] = values
            continue
        stored, decoded[name] = PACKERS[kind](values.astype(FLOAT32))
        for suffix, part in stored.items():
            quantized.setdefault(re.sub("weight$", suffix, name), part)  # a layer's own bias stays
    decoded_folder = copy_checkpoint(fixture, folder / f"{kind}-decoded")
    replace_tensors(quantized_folder, quantized)
    replace_tensors(decoded_folder, decoded)
    edit_json(
        quantized_folder / "config.json", lambda config: config.update(quantization_config=CONFIGS[kind])
    )
    return quantized_folder, decoded_folder


def stored_arrays(folder):
    return {name: np.array(tensor.elements()) for name, tensor in list_tensors(folder).items()}


def replace_tensors(folder, tensors):
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    contiguous = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    save_file(contiguous, folder / "model.safetensors")


def sample(name):
    """Gives the arrays that a writer made, and its quantization_config."""
    path = SAMPLES / f"{name}.safetensors"
    with safe_open(path, "numpy") as file:
        config = json.loads(file.metadata()["quantization_config"])
    return {tensor.name: np.array(tensor.elements()) for tensor in read_header(path)}, config


def opened(folder, settings):
    """Gives the tensors of a folder that holds only weights, under this quantization_config."""
    (folder / "config.json").write_text(json.dumps({"model_type": "any", "quantization_config": settings}))
    return open_checkpoint(folder, ["any"]).tensors


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def logprobs(model, lora=None, **options):
    with Predictor(model, **options) as predictor:
        return predictor.score(ask("What is this?", IMAGES / "tiny.png"), range(40, 72), lora=lora)


def check_default_answers(quantized, decoded, folder):
    """The predictor must compute with the weights that a conversion stores, and those be near `decoded`.

    Answers are not compared with those of `decoded`, since a random router turns on the smallest change.
    """
    converted = convert(quantized, folder / "converted")
    exact, held = list_tensors(decoded), {}
    for name, tensor in list_tensors(converted).items():
        values = tensor.read()
        held[name] = dequantize(values, tensor.shape[1], tensor.bits).T if tensor.bits else np.array(values)
        expected = exact[name].read().astype(FLOAT32)
        error = np.linalg.norm(held[name].astype(FLOAT32) - expected)
        assert error <= MAX_ADDED_ERROR * np.linalg.norm(expected), name
    twin = shutil.copytree(decoded, folder / "twin")
    replace_tensors(twin, held)

    assert logprobs(converted) == logprobs(quantized)
    with codes_kept_in_float32():
        found = logprobs(converted, dtype="float32")
    assert found == pytest.approx(logprobs(twin, dtype="float32"), abs=4 * TOLERANCE)


def codes_kept_in_float32():
    """Gives the default's quantized matrices the exact cache and products of float32."""
    weight_bits = Placement.weight_bits

    def as_by_default(placement, names):
        return weight_bits(replace(placement, keeps_quantized=True), names)

    return mock.patch.object(Placement, "weight_bits", as_by_default)
