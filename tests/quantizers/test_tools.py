"""Folders as the tools save them, with their own configs and side files."""

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from auto_round import AutoRound
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from fastdeploy_vl.core.dtypes import FLOAT32
from fastdeploy_vl.models.registry import open_family
from tests.prequantizing import logprobs, relative_error
from tests.quantizers.writers import bnb
from tests.support import checkpoint_of, copy_checkpoint

SOURCE = checkpoint_of("smolvlm")
MAX_ROUNDING_ERROR = 0.1  # of 4 bits in groups of 32, relative; a zero point that is off by one gives 0.3


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def quantized_tensors(folder):
    tensors = {name: tensor for name, tensor in open_family(folder).tensors().items() if tensor.source_bits}
    assert len(tensors) >= 14
    assert np.isfinite(logprobs(folder)).all()
    return tensors


@pytest.mark.parametrize(
    ("saved_as", "symmetric"),
    [
        ("auto_round", True),
        ("auto_round", False),
        ("auto_gptq", True),
        ("auto_awq", False),
        ("auto_awq", True),
        ("llm_compressor", True),
    ],
)
def test_auto_round(saved_as, symmetric, tmp_path):
    rounding = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "enable_torch_compile": False}
    tool = AutoRound(str(SOURCE), scheme="W4A16", group_size=32, sym=symmetric, **rounding)
    _, folder = tool.quantize_and_save(str(tmp_path), format=saved_as)
    original = open_family(SOURCE).tensors()
    for name, tensor in quantized_tensors(folder).items():
        assert tensor.has_4_bit_codes
        error = relative_error(tensor.floats(FLOAT32), original[name].read().astype(FLOAT32))
        assert error < MAX_ROUNDING_ERROR, name


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_bitsandbytes_in_transformers(storage, tmp_path):
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=storage,
    )
    model = AutoModelForImageTextToText.from_pretrained(
        SOURCE, quantization_config=settings, device_map="cpu"
    )
    folder = copy_checkpoint("smolvlm", tmp_path)
    model.save_pretrained(folder)
    tensors = quantized_tensors(folder)
    assert any("vision_model" in name for name in tensors)
    for name, tensor in tensors.items():
        weight = model.get_parameter(name)
        theirs = bnb.dequantize_4bit(weight.data, weight.quant_state).float().numpy()  # by way of bfloat16
        np.testing.assert_allclose(tensor.floats(FLOAT32), theirs, rtol=2**-8, err_msg=name)
