import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from fastdeploy_vl import CheckpointError, Predictor
from tests.prequantizing import CONFIGS
from tests.support import copy_checkpoint, edit_json

GPTQ, NF4 = CONFIGS["gptq"], CONFIGS["nf4"]
AWQ = GPTQ | {"quant_method": "awq"}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}


def compressed(stored_format, **weights):
    group = {"weights": {"num_bits": 4, "type": "int", "strategy": "channel"} | weights}
    return {"quant_method": "compressed-tensors", "format": stored_format, "config_groups": {"0": group}}


def refusal(change, folder):
    """The folder has no weights, as before they are downloaded."""
    (folder / "config.json").write_text('{"model_type": "deepseek_vl_v2"}')
    edit_json(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(CheckpointError) as error:
        Predictor(folder)
    return str(error.value).replace(str(folder), "")


def test_another_kind_of_model_is_named(tmp_path):
    assert "unsupported model_type 'llava'" in refusal({"model_type": "llava"}, tmp_path)


@pytest.mark.parametrize("model_type", ["deepseek_ocr2", "deepseek_ocr", "deepseekocr"])
def test_a_port_of_deepseek_ocr_points_to_the_original(model_type, tmp_path):
    assert "deepseek-ai/DeepSeek-OCR" in refusal({"model_type": model_type}, tmp_path)


@pytest.mark.parametrize(
    ("settings", "variant"),
    [
        (GPTQ | {"bits": 8}, "GPTQ in 8 bits"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "GPTQ in 3 bits"),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, "GPTQ in the format 'gptq_v2'"),
        (GPTQ | {"format": "bitblas"}, "GPTQ in the format 'bitblas'"),
        (GPTQ | {"is_marlin_format": True}, "GPTQ in the format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "GPTQ packed into 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotations ('rotation')"),
        (AWQ | {"version": "gemv"}, "AWQ in the format 'gemv'"),
        (AWQ | {"version": "marlin"}, "AWQ in the format 'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "AWQ in the format 'llm-awq'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "auto-round with the data type 'mx_fp'"),
        (AUTO_ROUND | {"act_bits": 8}, "auto-round with 8-bit activations"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 8}}}, "auto-round in 8 bits"),
        (
            AUTO_ROUND | {"packing_format": "auto_round:mlx"},
            "auto-round in the packing format 'auto_round:mlx'",
        ),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, "bitsandbytes' type 'fp4'"),
        ({"load_in_8bit": True}, "bitsandbytes' LLM.int8"),
        (compressed("pack-quantized", num_bits=8), "'INT8' weights in the format 'pack-quantized'"),
        (compressed("int-quantized"), "'INT4' weights in the format 'int-quantized'"),
        (compressed("marlin-24"), "'INT4' weights in the format 'marlin-24'"),
        (compressed("dense"), "'INT4' weights in the format 'dense'"),
        (compressed("nvfp4-pack-quantized", type="float"), "in the format 'nvfp4-pack-quantized'"),
        (compressed("pack-quantized", strategy="tensor"), "INT4 with the strategy 'tensor'"),
        (
            compressed("pack-quantized") | {"sparsity_config": {"format": "sparse-bitmask"}},
            "'sparse-bitmask'",
        ),
        (
            compressed("pack-quantized") | {"transform_config": {"groups": 1}},
            "rotations ('transform_config')",
        ),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "the method 'fp8'"),
        ({"quant_method": "hqq"}, "the method 'hqq'"),
        ({"group_size": 64, "bits": 4}, "an unnamed method"),
    ],
)
def test_a_config_says_what_it_is(settings, variant, tmp_path):
    for change in ({"quantization_config": settings}, {"language_config": {"quantization_config": settings}}):
        assert f"{variant}, which is unsupported" in refusal(change, tmp_path)


@pytest.mark.parametrize(
    ("tensor", "dtype", "message"),
    [
        ("a.qweight", np.int32, "AWQ or GPTQ.* no quantization_config"),
        ("a.weight", ml_dtypes.float8_e4m3fn, "FP8.* no quantization_config"),
        ("a.SCB", np.float32, "LLM.int8, which is unsupported"),
        ("a.weight.quant_state.bitsandbytes__fp4", np.uint8, "'fp4', which is unsupported"),
    ],
)
def test_tensors_say_what_they_are(tensor, dtype, message, tmp_path):
    folder = copy_checkpoint("deepseek-vl2-mha", tmp_path)
    save_file({tensor: np.zeros((2, 2), dtype)}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        Predictor(folder)
