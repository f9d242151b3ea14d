"""Whole models that another tool quantized: what is held in how many bits, and what they answer."""

import collections
import json
import shutil

import numpy as np
import pytest

from fastdeploy_vl import CheckpointError, InputError, Predictor, convert
from fastdeploy_vl.checkpoint.identity import model_identity
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.checkpoint.prequantized.nf4 import Nf4Tensor
from fastdeploy_vl.conversion.merged import merged_folder
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.layers.loading import matrix_bits, weight_bytes
from fastdeploy_vl.layers.placement import choose_placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.launch.command import plan_launch
from tests.adapting import random_adapter
from tests.prequantizing import (
    CONFIGS,
    check_default_answers,
    logprobs,
    pack_fp8,
    prequantized,
    replace_tensors,
    stored_arrays,
)
from tests.support import TOLERANCE, checkpoint_of, copy_checkpoint, edit_json

MLA = "deepseek-vl2-mla"
ATTENTION = {"q_proj", "kv_a_proj_with_mqa", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
ENCODER = {"vision", "projector"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The quantized and the decoded checkpoint of each kind."""
    root = tmp_path_factory.mktemp("prequantized")
    return {kind: prequantized(MLA, kind, root) for kind in CONFIGS}


def network_of(folder, scheme=None, dtype="auto"):
    family = open_family(folder)
    return EmbeddedModel(family, choose_placement("cpu", dtype, family.tensors()), scheme)


def kinds_by_bits(bits_by_name):
    kinds = collections.defaultdict(set)
    for name, bits in bits_by_name.items():
        if bits:
            kinds[bits].add(name.split(".")[-2 if name.startswith("language") else 0])
    return kinds


def with_tensors(source, folder, change):
    """A copy in which `change` has altered the dictionary of stored arrays."""
    shutil.copytree(source, folder)
    tensors = stored_arrays(folder)
    change(tensors)
    replace_tensors(folder, tensors)
    return folder


@pytest.mark.parametrize(("fixture", "kind"), [(MLA, "gptq"), ("deepseek-ocr", "nf4"), (MLA, "fp8")])
def test_answers_are_those_of_the_decoded_weights(fixture, kind, tmp_path):
    quantized, decoded = prequantized(fixture, kind, tmp_path)
    exact = logprobs(decoded, dtype="float32")
    assert logprobs(quantized, dtype="float32") == pytest.approx(exact, abs=TOLERANCE)
    check_default_answers(quantized, decoded, tmp_path)


@pytest.mark.parametrize(
    ("kind", "scheme", "expected"),
    [
        ("gptq", None, {4: ATTENTION | MLP | ENCODER}),
        ("gptq", "wint8", {4: ATTENTION | MLP | ENCODER | {"lm_head"}}),
        ("nf4", None, {8: ATTENTION | MLP | ENCODER}),
        ("nf4", "wint4", {8: ATTENTION | MLP | ENCODER | {"lm_head"}}),
        ("fp8", None, {8: ATTENTION | MLP | ENCODER}),
        ("fp8", "wint4", {4: MLP | {"o_proj"}, 8: ENCODER | {"q_proj", "kv_a_proj_with_mqa", "lm_head"}}),
    ],
)
def test_what_is_held_in_how_many_bits(kind, scheme, expected, folders, tmp_path):
    quantized, _ = folders[kind]
    assert kinds_by_bits(matrix_bits(network_of(quantized, scheme))) == expected
    converted = convert(quantized, tmp_path / "converted", quantization=scheme)
    assert kinds_by_bits({name: tensor.bits for name, tensor in list_tensors(converted).items()}) == expected
    assert kinds_by_bits(matrix_bits(network_of(converted, scheme))) == expected


def test_the_memory_plan_counts_what_is_held(folders):
    def expert_bytes(folder, dtype="auto"):
        return weight_bytes(network_of(folder, dtype=dtype).decoder.layers[-1].mlp.experts)

    weights = 8 * 3 * 32 * 64
    assert expert_bytes(folders["gptq"][0]) == weights * 5 // 8
    assert weights < expert_bytes(folders["nf4"][0]) < 1.1 * weights
    assert expert_bytes(folders["gptq"][0], "float32") == 4 * weights


@pytest.mark.parametrize(
    ("kind", "scheme", "bits"),
    [("gptq", None, 8), ("gptq", "wint8", 8), ("gptq", "wint4", 4), ("nf4", "wint4", 8)],
)
def test_a_fused_matrix_with_an_unquantized_part(kind, scheme, bits, tmp_path):
    """One op takes all of a layer's experts, so one part decides for their other matrix too."""
    quantized, _ = prequantized(MLA, kind, tmp_path, skip=r"layers\.1\.mlp\.experts\.3\.down_proj")
    held = matrix_bits(network_of(quantized, scheme))
    assert {held[name] for name in held if "layers.1.mlp.experts." in name} == {bits}


def test_floats_that_were_decoded_from_4_bits_never_get_4_again(tmp_path):
    quantized, decoded = prequantized(MLA, "gptq", tmp_path, skip="up_proj")
    gate = "language.model.layers.0.mlp.gate_proj.weight"
    check_default_answers(quantized, decoded, tmp_path)
    converted = tmp_path / "converted"
    assert list_tensors(converted)[gate].bits is None  # Only half of its fused matrix was quantized.
    assert list_tensors(convert(converted, tmp_path / "again", quantization="wint4"))[gate].bits == 8


def test_a_quantized_table_that_is_also_the_head(tmp_path):
    source = copy_checkpoint("smolvlm", tmp_path)
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    name = "model.text_model.embed_tokens"
    tensors = stored_arrays(source)
    del tensors["lm_head.weight"]
    stored, decoded = pack_fp8(tensors[f"{name}.weight"].astype(FLOAT32))
    replace_tensors(source, tensors | {f"{name}.weight": decoded.astype(BFLOAT16)})
    expected = logprobs(source)
    replace_tensors(source, tensors | {f"{name}.{suffix}": part for suffix, part in stored.items()})
    edit_json(source / "config.json", lambda config: config.update(quantization_config=CONFIGS["fp8"]))
    assert logprobs(source) == expected


def test_a_tensor_is_decoded_once_and_only_to_load_it(folders, monkeypatch):
    decodings, decode = collections.Counter(), Nf4Tensor.decoded_blocks

    def counted(tensor):
        decodings[tensor.name] += 1
        return decode(tensor)

    monkeypatch.setattr(Nf4Tensor, "decoded_blocks", counted)
    Predictor(folders["nf4"][0], device="cpu").close()
    # Two matrices are cut from MLA's kv_b_proj.
    assert {count for name, count in decodings.items() if "kv_b_proj" not in name} == {1}


def test_a_bias_without_a_place_must_be_zero(folders, tmp_path):
    name = "language.model.layers.0.self_attn.o_proj.bias"
    folder = with_tensors(folders["gptq"][0], tmp_path / "biased", lambda tensors: tensors[name].fill(0.5))
    with pytest.raises(CheckpointError, match=f"no place for the checkpoint's {name}"):
        Predictor(folder)


def test_the_language_model_alone_gets_floats(tmp_path):
    quantized, decoded = prequantized("deepseek-vl", "gptq", tmp_path)
    found = stored_arrays(convert(quantized, tmp_path / "found", language_model_only=True))
    expected = stored_arrays(convert(decoded, tmp_path / "expected", language_model_only=True))
    assert found.keys() == expected.keys()
    for name, values in found.items():
        np.testing.assert_array_equal(values, expected[name].astype(values.dtype))


def identities(folder):
    family = open_family(folder)
    return model_identity(family.checkpoint, None), family.encoder_identity()


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [("gptq", "scales"), ("gptq", "qzeros"), ("fp8", "weight_scale"), ("nf4", "weight.absmax")],
)
def test_identities_cover_side_tensors_in_other_files(kind, suffix, folders, tmp_path):
    folder = shutil.copytree(folders[kind][0], tmp_path / "model")
    tensors = stored_arrays(folder)
    name = f"vision.blocks.0.attn.proj.{suffix}"
    side = {name: tensors.pop(name)}
    replace_tensors(folder, tensors)
    (folder / "model.safetensors").rename(folder / "first.safetensors")

    def with_side_file():
        replace_tensors(folder, side)
        (folder / "model.safetensors").rename(folder / "second.safetensors")
        return identities(folder)

    model, encoder = with_side_file()
    assert encoder == identities(folders[kind][0])[1]
    side[name].view(np.uint8).flat[0] ^= 1
    changed_model, changed_encoder = with_side_file()
    assert changed_model != model
    assert changed_encoder != encoder


def test_identities_cover_settings_in_a_file_of_their_own(folders, tmp_path):
    folder = shutil.copytree(folders["gptq"][0], tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    seen = []
    for packing in ("auto_round", "auto_round:auto_gptq"):
        settings = {"bits": 4, "group_size": 64, "packing_format": packing}
        (folder / "quantization_config.json").write_text(json.dumps(settings))
        seen += identities(folder)
    assert len(set(seen)) == 4


def test_adapters_run_over_the_codes_and_merge_into_8_bits(folders, tmp_path):
    quantized, decoded = folders["gptq"]
    adapter = random_adapter(decoded, tmp_path / "adapter", targets="self_attn|attn.proj")
    options = {"lora": "tuned", "lora_modules": {"tuned": adapter}}
    assert logprobs(quantized, **options) == pytest.approx(logprobs(decoded, **options), abs=0.05)

    merged = convert(quantized, tmp_path / "merged", lora=adapter, quantization="wint4")
    held = kinds_by_bits({name: tensor.bits for name, tensor in list_tensors(merged).items()})
    assert held[8] == ATTENTION | {"vision"}
    assert held[4] == MLP | ENCODER | {"lm_head"}

    for_fastdeploy = open_family(merged_folder(open_family(quantized), adapter)).tensors()
    name = "language.model.layers.0.self_attn.o_proj.weight"
    expected = open_family(merged_folder(open_family(decoded), adapter)).tensors()[name].read()
    np.testing.assert_allclose(for_fastdeploy[name].read().astype(FLOAT32), expected, rtol=0.01, atol=2e-3)
    assert for_fastdeploy[name].source_bits == 4


@pytest.mark.parametrize("scheme", ["wint4", '{"quantization": "mix_quant", "moe_quant_type": "w4a8"}'])
def test_fastdeploy_may_not_round_to_4_bits_again(scheme, folders, tmp_path):
    flags = ["--quantization", scheme]
    for folder in (folders["gptq"][0], convert(folders["nf4"][0], tmp_path / "converted")):
        with pytest.raises(InputError, match=r"a second time.* --quantization wint8"):
            plan_launch(str(folder), flags, ImageAccess())


def test_fastdeploy_s_own_model_gets_a_config_without_the_quantization(tmp_path):
    quantized, _ = prequantized("paddleocr-vl", "gptq", tmp_path)
    edit_json(quantized / "config.json", lambda config: config.update(dtype="float16", torch_dtype=None))
    command = plan_launch(str(quantized), [], ImageAccess()).command
    served = open_family(command[command.index("--model") + 1]).checkpoint
    config = served.json("config.json")
    del config["fastdeploy_vl"]
    assert config == json.loads((checkpoint_of("paddleocr-vl") / "config.json").read_text())
    assert served.source_bits == 4
