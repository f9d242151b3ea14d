"""Each format against a matrix that its own writer packed and decoded, and that matrix damaged."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from fastdeploy_vl import CheckpointError
from fastdeploy_vl.checkpoint.prequantized import base
from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core import quantization
from fastdeploy_vl.core.dtypes import FLOAT16, FLOAT32
from tests.prequantizing import (
    CONFIGS,
    MAX_ADDED_ERROR,
    PACKERS,
    SAMPLES,
    opened,
    relative_error,
    replace_tensors,
    sample,
)
from tests.support import dequantize

NAMES = sorted(path.stem for path in SAMPLES.glob("*.safetensors"))
# The relative error that our bfloat16 scales and offsets add, for the samples whose codes we keep.
KEPT_CODES = {
    "w4a16-32": 0,
    "gptq-128": 0.003,
    "gptq-channel": 0.003,
    **dict.fromkeys(["gptq-64-zeros", "auto-round", "awq-32", "w4a16-zeros", "w4a16-channel"], 0.006),
}
STATE = "weight.quant_state.bitsandbytes__nf4"


def weight_of(name, folder, settings=None, **changes):
    """Each change maps a stored tensor, or None if there is none, to another or to None."""
    arrays, config = sample(name)
    for suffix, change in changes.items():
        arrays[f"layer.{suffix}"] = change(arrays.get(f"layer.{suffix}"))
    replace_tensors(folder, {key: values for key, values in arrays.items() if values is not None})
    tensors = opened(folder, config | (settings or {}))
    assert set(tensors) == {"layer.weight", "decoded"}
    return tensors["layer.weight"], arrays["decoded"]


@pytest.mark.parametrize("block_weights", [1, 1 << 19], ids=["eight rows at once", "all at once"])
@pytest.mark.parametrize("name", NAMES)
def test_weights_are_the_writer_s(name, block_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK_WEIGHTS", block_weights)
    weight, decoded = weight_of(name, tmp_path)
    assert weight.shape == decoded.shape
    assert weight.source_bits == (8 if name.startswith("fp8") else 4)
    np.testing.assert_allclose(weight.floats(FLOAT32), decoded, rtol=1e-6)

    assert weight.has_4_bit_codes == (name in KEPT_CODES)
    for bits, most in {8: MAX_ADDED_ERROR, 4: KEPT_CODES.get(name)}.items():
        if most is not None:
            assert relative_error(dequantize(weight.words(bits), decoded.shape[1], bits).T, decoded) <= most


@pytest.mark.parametrize(("kind", "bits"), [("gptq", 4), ("gptq", 8), ("nf4", 8), ("fp8", 8)])
def test_words_are_made_without_the_whole_matrix_in_floats(kind, bits, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK_WEIGHTS", 1 << 13)
    stored, decoded = PACKERS[kind](np.random.default_rng(0).standard_normal((1024, 1024), FLOAT32))
    replace_tensors(tmp_path, {f"layer.{suffix}": part for suffix, part in stored.items()})
    weight = opened(tmp_path, CONFIGS[kind])["layer.weight"]
    tracemalloc.start()
    try:
        words = weight.words(bits)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert words.nbytes < peak < words.nbytes + decoded.nbytes / 8


@pytest.mark.parametrize("bits", [4, 8])
def test_our_words_decode_to_floats(bits):
    words = quantization.quantize(np.random.default_rng(0).standard_normal((2000, 75)), bits)
    expected = dequantize(words, 75, bits).T
    np.testing.assert_array_equal(quantization.dequantize(words, 75, bits, FLOAT32), expected)


def test_codes_and_scales_may_lie_in_different_files(tmp_path):
    arrays, config = sample("gptq-64-zeros")
    for number, (name, values) in enumerate(arrays.items()):
        save_file({name: values}, tmp_path / f"model-{number}.safetensors")
    weight = opened(tmp_path, config)["layer.weight"]
    np.testing.assert_allclose(weight.floats(FLOAT32), arrays["decoded"], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq-128", "quantize_config.json", {"bits": 4, "group_size": 128, "is_marlin_format": False}),
        ("awq-32", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        (
            "auto-round",
            "quantization_config.json",
            {"bits": 4, "group_size": 32, "packing_format": "auto_round"},
        ),
    ],
)
def test_settings_may_have_a_file_of_their_own(name, file, settings, tmp_path):
    arrays, _ = sample(name)
    replace_tensors(tmp_path, arrays)
    (tmp_path / file).write_text(json.dumps(settings))
    weight = opened(tmp_path, None)["layer.weight"]
    np.testing.assert_allclose(weight.floats(FLOAT32), arrays["decoded"], rtol=1e-6)


@pytest.mark.parametrize(
    "place",
    [lambda one: {"language_config": {"quantization_config": one}}, lambda one: {"compression_config": one}],
)
def test_settings_may_lie_elsewhere_in_the_config(place, tmp_path):
    arrays, config = sample("w4a16-32")
    replace_tensors(tmp_path, arrays)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "any"} | place(config)))
    weight = open_checkpoint(tmp_path, ["any"]).tensors["layer.weight"]
    np.testing.assert_array_equal(weight.floats(FLOAT32), arrays["decoded"])


def test_a_file_of_that_name_means_nothing_beside_floats(tmp_path):
    """Exports to ONNX leave one."""
    replace_tensors(tmp_path, {"layer.weight": np.ones((2, 2), FLOAT32)})
    (tmp_path / "quantize_config.json").write_text('{"per_channel": true}')
    assert opened(tmp_path, None)["layer.weight"].source_bits is None


def test_files_that_disagree_are_refused(tmp_path):
    (tmp_path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 128}')
    with pytest.raises(CheckpointError, match="disagree on the format"):
        weight_of("gptq-128", tmp_path)


def removed(_values):
    return None


def first_is(value):
    def change(values):
        values.flat[0] = value
        return values

    return change


def state_with(**changes):
    return lambda text: np.frombuffer(json.dumps(json.loads(text.tobytes()) | changes).encode(), np.uint8)


@pytest.mark.parametrize(
    ("name", "settings", "changes"),
    [
        ("gptq-128", {}, {"g_idx": removed}),
        ("gptq-128", {"desc_act": True, "checkpoint_format": "gptq", "dynamic": None, "rotation": None}, {}),
        ("gptq-128", {"group_size": 32, "dynamic": {"+:layer": {"group_size": 128}, "-:head": {}}}, {}),
        ("gptq-64-zeros", {"sym": True, "dynamic": {"+:layer": {"sym": False}}}, {}),
        ("auto-round", {"extra_config": {"head": {"bits": 16, "data_type": "float"}}}, {}),
        ("gptq-128", {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, {}),
        ("awq-32", {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}, {}),
        ("w4a16-32", {"sparsity_config": {"format": "dense"}, "transform_config": {}}, {}),
        ("w4a16-32", {}, {"weight_g_idx": lambda _: np.full(96, -1, np.int32)}),
        (
            "fp8-tensor",
            {},
            dict.fromkeys(["input_scale", "k_scale", "v_scale"], lambda _: np.ones(1, FLOAT32)),
        ),
    ],
)
def test_what_writers_also_leave(name, settings, changes, tmp_path):
    weight, decoded = weight_of(name, tmp_path, settings, **changes)
    np.testing.assert_allclose(weight.floats(FLOAT32), decoded, rtol=1e-6)
    assert weight.has_4_bit_codes == (name in KEPT_CODES)


@pytest.mark.parametrize(
    ("name", "settings", "changes", "message"),
    [
        ("gptq-128", {}, {"scales": removed}, "lacks layer.scales"),
        ("gptq-128", {}, {"qzeros": removed}, "lacks layer.qzeros"),
        ("gptq-128", {}, {"qzeros": lambda zeros: zeros[:1]}, r"qzeros has shape \[1, 4\].* needs \[2, 4\]"),
        ("gptq-128", {}, {"qweight": lambda codes: codes.astype(FLOAT32)}, "qweight is stored as F32"),
        ("gptq-128", {}, {"qweight": lambda codes: codes[:0]}, "qweight has shape"),
        ("gptq-128", {}, {"weight": lambda _: np.ones((32, 160), FLOAT32)}, "both layer.weight and"),
        ("gptq-128", {"group_size": 64}, {}, "fits none of the config's group sizes"),
        ("gptq-128", {"dynamic": {"a": {"group_size": 96}}}, {}, "fits several"),
        ("gptq-128", {"group_size": "many"}, {}, "group_size"),
        ("gptq-128", {}, {"g_idx": first_is(7)}, "g_idx is damaged"),
        ("gptq-128", {}, {"g_idx": first_is(-1)}, "g_idx is damaged"),
        ("gptq-128", {"quant_method": "awq"}, {}, "scales has shape"),
        ("gptq-permuted", {}, {"g_idx": removed}, "lacks layer.g_idx"),
        ("awq-32", {"quant_method": "gptq"}, {}, "scales has shape"),
        ("w4a16-32", {}, {"weight_shape": first_is(12)}, "weight_packed has shape"),
        ("w4a16-32", {}, {"weight_shape": first_is(-13)}, "weight_packed has shape"),
        ("w4a16-32", {}, {"weight_scale": lambda scales: scales[:, :2]}, "fits none"),
        ("w4a16-32", sample("gptq-128")[1] | {"format": None}, {}, "declares GPTQ"),
        ("w4a16-zeros", {}, {"weight_zero_point": removed}, "lacks layer.weight_zero_point"),
        ("w4a16-permuted", {}, {"weight_g_idx": removed}, "lacks layer.weight_g_idx"),
        ("fp8-channel", {}, {"weight_scale": removed}, "lacks layer.weight_scale"),
        ("fp8-channel", {}, {"weight_scale": lambda scales: scales[:1]}, "fits none"),
        ("fp8-channel", {}, {"weight": lambda codes: codes.view(ml_dtypes.float8_e5m2)}, "F8_E5M2"),
        ("nf4", {}, {"weight.absmax": removed}, "lacks layer.weight.absmax"),
        ("nf4", {}, {"weight": lambda codes: codes[1:]}, "does not hold the"),
        ("nf4", {}, {STATE: lambda text: text[1:]}, "not valid JSON"),
        ("nf4", {}, {STATE: state_with(blocksize=0)}, "blocksize"),
        ("nf4", {}, {STATE: state_with(blocksize=128)}, "absmax has shape"),
        ("nf4", {}, {STATE: state_with(quant_type="fp4")}, "fp4"),
        ("nf4-nested", {}, {STATE: state_with(nested_offset=None)}, "absmax is stored as U8"),
        ("nf4-nested", {}, {"weight.nested_absmax": removed}, "lacks layer.weight.nested_absmax"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_on_opening(name, settings, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        weight_of(name, tmp_path, settings, **changes)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq-128", {"scales": first_is(np.nan)}, "scales is damaged"),
        ("gptq-128", {"qzeros": lambda zeros: zeros + 0x11111111}, "qzeros has zero points other than 8"),
        ("awq-32", {"scales": first_is(np.inf)}, "scales is damaged"),
        ("w4a16-32", {"weight_scale": lambda scales: np.full_like(scales, 3e38)}, "not finite|too large"),
        ("fp8-channel", {"weight": first_is(np.nan)}, "not finite"),
        ("nf4", {"weight.absmax": first_is(-1)}, "absmax is damaged"),
        ("nf4", {"weight.quant_map": np.flip}, "quant_map is damaged"),
        ("nf4-nested", {"weight.nested_absmax": first_is(np.nan)}, "nested_absmax is damaged"),
    ],
)
def test_damaged_values_are_refused_on_reading(name, changes, message, tmp_path):
    weight, _ = weight_of(name, tmp_path, **changes)
    for read in (lambda: weight.floats(FLOAT16), lambda: weight.words(8), lambda: weight.words(4)):
        with pytest.raises(CheckpointError, match=message):
            read()


def test_a_zero_point_of_0_wraps_around_in_gptq(tmp_path):
    """It is stored as 15. With a zero point of 16, every weight of the group would be negative."""
    weight, _ = weight_of("gptq-64-zeros", tmp_path, qzeros=lambda zeros: np.full_like(zeros, -1))
    assert weight.floats(FLOAT32).min() == 0
