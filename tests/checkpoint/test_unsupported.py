import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from fastdeploy_vl import CheckpointError, Predictor
from tests.support import copy_checkpoint, edit_json

FP8 = {"quant_method": "compressed-tensors", "format": "float-quantized"}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model_type": "deepseek_ocr2"}, "unsupported model_type 'deepseek_ocr2'"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"language_config": {"quantization_config": {"quant_method": "gptq"}}}, "GPTQ"),
        ({"quantization_config": FP8}, "FP8, by 'compressed-tensors'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_config_says_what_it_is(change, name, tmp_path):
    folder = copy_checkpoint("deepseek-vl2-mha", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(CheckpointError, match=name):
        Predictor(folder)


@pytest.mark.parametrize(
    ("tensor", "dtype", "name"),
    [
        ("a.qweight", np.int32, "AWQ or GPTQ"),
        ("a.weight", ml_dtypes.float8_e4m3fn, "FP8"),
    ],
)
def test_tensors_say_what_they_are(tensor, dtype, name, tmp_path):
    folder = copy_checkpoint("deepseek-vl2-mha", tmp_path)
    save_file({tensor: np.zeros((2, 2), dtype)}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=name):
        Predictor(folder)
