"""What a converted folder holds, and that it gives the original's answers."""

import json
import threading

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fastdeploy_vl import CheckpointError, InputError, Predictor, convert
from fastdeploy_vl.checkpoint import checksums
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.checkpoint.tensors import INDEX, LAYOUT_KEY
from fastdeploy_vl.conversion import shards
from fastdeploy_vl.models.registry import open_family
from tests.support import (
    SMALL,
    assert_recorded,
    chat_cases,
    checkpoint_of,
    copy_checkpoint,
    edit_json,
    greedy,
    images_of,
)

MLA = checkpoint_of("deepseek-vl2-mla")
LAYER = "language.model.layers.1"


def image_case(fixture):
    cases = [case for case in chat_cases(fixture).values() if images_of(case)]
    return min(cases, key=lambda case: len(case["prompt_token_ids"]))


def answer(model, case, **options):
    with Predictor(model, dtype="float32", device="cpu", max_num_seqs=1, **options) as predictor:
        return predictor.chat(
            case["messages"], greedy(case), mm_processor_kwargs=case.get("processor_kwargs")
        )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("fixture", SMALL)
def test_every_family_keeps_its_files_and_its_answers(fixture, tmp_path):
    source, case = checkpoint_of(fixture), image_case(fixture)
    folder = convert(source, tmp_path / "out")
    assert_recorded(answer(folder, case), case)
    small = {
        name: data for name, data in contents(source).items() if not name.startswith(("model", "config"))
    }
    assert small.items() <= contents(folder).items()
    assert checksums.verify(folder) == []
    assert {*checksums.read(folder), checksums.CHECKSUMS} == set(contents(folder))

    config = json.loads((folder / "config.json").read_text())
    assert config["dtype"] == "bfloat16"
    assert not {"torch_dtype", "transformers_version", "text_config"} & set(config)
    original = json.loads((source / "config.json").read_text())
    assert config["fastdeploy_vl"] == {"format_version": 2, "quantization": None, "config": original}


@pytest.mark.parametrize("fixture", ["deepseek-vl2-mla", "dots-ocr-heads", "smolvlm"])
@pytest.mark.parametrize("scheme", ["wint8", "wint4"])
def test_quantizing_at_conversion_equals_quantizing_at_load(fixture, scheme, tmp_path):
    source, case = checkpoint_of(fixture), chat_cases(fixture)["text"]
    stored = answer(convert(source, tmp_path / "out", quantization=scheme), case)
    at_load = answer(source, case, quantization=scheme)
    assert (stored.token_ids, stored.logprobs) == (at_load.token_ids, at_load.logprobs)


def test_linear_weights_are_transposed_under_their_own_names(tmp_path):
    original = {name: tensor.read() for name, tensor in list_tensors(MLA).items()}
    stored = load_file(convert(MLA, tmp_path / "out") / "model.safetensors")
    assert set(stored) == {name for name in original if not name.startswith("vision.attn_pool.")}
    for name, values in stored.items():
        linear = values.ndim == 2 and "embed_tokens" not in name
        assert values.dtype == original[name].dtype
        np.testing.assert_array_equal(values, original[name].T if linear else original[name], name)


def test_only_the_decoder_is_quantized(tmp_path):
    tensors = list_tensors(convert(MLA, tmp_path / "out", quantization="wint4"))
    bits = {
        "language.lm_head": 8,
        f"{LAYER}.mlp.experts.7.down_proj": 4,
        f"{LAYER}.self_attn.q_proj": 8,
        f"{LAYER}.self_attn.o_proj": 4,
        f"{LAYER}.self_attn.kv_b_proj": None,
        f"{LAYER}.mlp.gate": None,
        "language.model.embed_tokens": None,
        "vision.blocks.0.attn.qkv": None,
    }
    assert {name: tensors[f"{name}.weight"].bits for name in bits} == bits


def test_shards_hold_the_same_tensors(tmp_path, monkeypatch):
    whole = list_tensors(convert(MLA, tmp_path / "whole", quantization="wint8"))
    monkeypatch.setattr(shards, "SHARD_BYTES", 200_000)  # less than the largest tensor
    folder = convert(MLA, tmp_path / "sharded", quantization="wint8")
    sharded = list_tensors(folder)
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    assert files == {name: sharded[name].path.name for name in whole}
    assert len(set(files.values())) > 3
    for name, tensor in sharded.items():
        assert tensor.offset % tensor.dtype.itemsize == 0
        np.testing.assert_array_equal(tensor.read(), whole[name].read())


@pytest.mark.parametrize(
    ("first", "second"), [(None, None), (None, "wint4"), ("wint4", None), ("wint8", "wint8")]
)
def test_converting_twice_equals_converting_once(first, second, tmp_path):
    twice = convert(convert(MLA, tmp_path / "a", quantization=first), tmp_path / "b", quantization=second)
    assert contents(twice) == contents(convert(MLA, tmp_path / "c", quantization=first or second))


@pytest.mark.parametrize("options", [{"quantization": "wint4"}, {"lora": "x"}, {"language_model_only": True}])
def test_a_quantized_source_can_only_be_copied(options, tmp_path):
    source = convert(MLA, tmp_path / "a", quantization="wint8")
    with pytest.raises(InputError, match="already quantized to wint8"):
        convert(source, tmp_path / "b", **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantization": "int4"}, "must be wint8 or wint4"),
        ({"quantization": "wint4", "language_model_only": True}, "cannot be quantized"),
        ({"overwrite": "no"}, "overwrite must be True or False"),
    ],
)
def test_bad_options(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        convert(MLA, tmp_path / "out", **options)


def test_a_source_that_would_not_load_is_refused(tmp_path):
    source = copy_checkpoint("deepseek-vl2-mla", tmp_path)
    (source / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        convert(source, tmp_path / "out")
    edit_json(source / "config.json", lambda config: config["language_config"].update(num_hidden_layers=3))
    with pytest.raises(CheckpointError, match="the checkpoint lacks"):
        convert(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_damaged_conversion_gets_no_new_checksums(tmp_path):
    source = convert(MLA, tmp_path / "a")
    (source / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-2] + b"\x7f\x7f")
    with pytest.raises(CheckpointError, match=r"model\.safetensors has changed"):
        convert(source, tmp_path / "b")


def test_threads_hold_no_more_than_the_budget(monkeypatch):
    entries = [shards.Entry(name, tensor) for name, tensor in list_tensors(MLA).items()]
    budget, held, lock = max(entry.source_bytes for entry in entries), [0], threading.Lock()

    def hold(size):
        with lock:
            held.append(held[-1] + size)

    monkeypatch.setattr(shards.Entry, "data", lambda entry: hold(entry.source_bytes))
    done = [(entry, hold(-entry.source_bytes))[0] for entry, _ in shards.stream(entries, budget)]
    assert (done, max(held)) == (entries, budget)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "valid dictionary"),
        ('{"transposed": ["other"]}', "not one of its matrices"),
        ('{"quantized": {"w": {"bits": 3, "in_features": 32}}}', "bits"),
        ('{"quantized": {"w": {"bits": 4, "in_features": 33}}}', "does not fit"),
    ],
)
def test_a_damaged_layout_is_refused(layout, cause, tmp_path):
    save_file({"w": np.zeros((5, 2), np.int32)}, tmp_path / "model.safetensors", {LAYOUT_KEY: layout})
    with pytest.raises(CheckpointError, match=cause):
        list_tensors(tmp_path)


def test_the_layout_is_in_the_header(tmp_path):
    folder = convert(MLA, tmp_path / "out", quantization="wint4")
    with safe_open(folder / "model.safetensors", "numpy") as file:
        layout = json.loads(file.metadata()[LAYOUT_KEY])
        assert file.get_tensor("language.model.layers.0.mlp.down_proj.weight").shape == (15, 64)
    assert layout["quantized"]["language.model.layers.0.mlp.down_proj.weight"] == {
        "bits": 4,
        "in_features": 80,
    }
    assert f"{LAYER}.mlp.gate.weight" in layout["transposed"]

    edit_json(folder / "config.json", lambda config: config["fastdeploy_vl"].update(quantization="wint2"))
    with pytest.raises(CheckpointError, match="quantized to 'wint2'"):
        open_family(folder)
