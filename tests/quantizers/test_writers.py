"""Whole checkpoints whose every matrix a writer packed, against the weights that it decodes from them."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.core.dtypes import FLOAT32
from fastdeploy_vl.models.registry import open_family
from tests.prequantizing import (
    MAX_ADDED_ERROR,
    check_default_answers,
    logprobs,
    opened,
    relative_error,
)
from tests.quantizers.checkpoints import write_both
from tests.quantizers.record import SAMPLES, record
from tests.quantizers.writers import WRITERS
from tests.support import SMALL, TOLERANCE, checkpoint_of, dequantize

# Every writer meets MLA and experts, and every fixture meets one writer of each kind.
CASES = sorted(
    {("deepseek-vl2-noaux", writer) for writer in WRITERS}
    | {(fixture, writer) for fixture in SMALL for writer in ("gptq-64-zeros", "fp8-channel", "nf4-nested")}
)


@pytest.mark.parametrize("name", WRITERS)
def test_the_samples_are_what_the_writers_write(name, tmp_path):
    assert record(name, tmp_path).read_bytes() == (SAMPLES / f"{name}.safetensors").read_bytes()


@pytest.mark.parametrize(("fixture", "name"), CASES)
def test_a_model_computes_with_the_writer_s_weights(fixture, name, tmp_path):
    quantized, decoded = write_both(checkpoint_of(fixture), WRITERS[name], tmp_path)
    theirs = list_tensors(decoded)
    ours = {key: one for key, one in open_family(quantized).checkpoint.tensors.items() if one.source_bits}
    assert len(ours) > 8
    for key, tensor in ours.items():
        np.testing.assert_allclose(tensor.floats(FLOAT32), theirs[key].read(), rtol=1e-6, err_msg=key)

    exact = logprobs(decoded, dtype="float32")
    assert logprobs(quantized, dtype="float32") == pytest.approx(exact, abs=TOLERANCE)
    check_default_answers(quantized, decoded, tmp_path)


@pytest.mark.parametrize(
    "name", ["gptq-128", "gptq-64-zeros", "awq-32", "w4a16-32", "fp8-channel", "nf4-nested"]
)
def test_a_matrix_of_many_blocks_with_a_ragged_width(name, tmp_path):
    """6,848 is DeepSeek-OCR's, and no multiple of 128."""
    weight = torch.randn(224, 6848, generator=torch.Generator().manual_seed(0))
    stored, decoded = WRITERS[name].pack(weight)
    save_file(
        {f"layer.{key}": part.contiguous() for key, part in stored.items()}, tmp_path / "model.safetensors"
    )
    tensor = opened(tmp_path, WRITERS[name].config)["layer.weight"]
    np.testing.assert_allclose(tensor.floats(FLOAT32), decoded.numpy(), rtol=1e-6)
    bits = 4 if tensor.has_4_bit_codes else 8
    assert relative_error(dequantize(tensor.words(bits), 6848, bits).T, decoded.numpy()) < MAX_ADDED_ERROR
