"""The ways in besides the predictor, on a DeepSeek-OCR whose towers are quantized too."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fastdeploy_vl import convert, export_encoder, load_layers
from tests.prequantizing import logprobs, relative_error
from tests.quantizers.checkpoints import write_both
from tests.quantizers.writers import WRITERS
from tests.support import IMAGES, ask, checkpoint_of


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Symmetric codes with bfloat16 scales, which a conversion keeps without loss."""
    return write_both(checkpoint_of("deepseek-ocr"), WRITERS["w4a16-32"], tmp_path_factory.mktemp("ocr"))


def test_an_export_has_the_decoded_weights(folders, tmp_path):
    quantized, decoded = folders
    converted = convert(quantized, tmp_path / "converted")
    weights = {
        (export_encoder(source, tmp_path / f"{source.name}-export") / "encoder.pdiparams").read_bytes()
        for source in (quantized, converted, decoded)
    }
    assert len(weights) == 1


def test_load_layers(folders):
    def features(folder, dtype):
        layers = load_layers(folder, device="cpu", dtype=dtype)
        (image,) = layers.prepare(ask("Read it.", IMAGES / "tiny.png")).images
        return layers.projector(layers.tower(image), image).numpy()

    quantized, decoded = folders
    expected = features(decoded, "float32")
    np.testing.assert_array_equal(features(quantized, "float32"), expected)
    assert relative_error(features(quantized, "auto"), expected) < 1e-3  # inputs are rounded to 16 bits


@pytest.mark.parametrize("name", ["gptq-64-zeros", "w4a16-zeros", "nf4-nested"])
def test_weights_that_torch_pickled(name, tmp_path):
    quantized, _ = write_both(checkpoint_of("smolvlm"), WRITERS[name], tmp_path)
    expected = logprobs(quantized)
    torch.save(load_file(quantized / "model.safetensors"), quantized / "pytorch_model.bin")
    (quantized / "model.safetensors").unlink()
    assert logprobs(quantized) == expected
