import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from fastdeploy_vl import CheckpointError, Predictor
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.checkpoint.tensors import INDEX
from tests.support import assert_recorded, cases_of, copy_checkpoint, edit_json, greedy

SHARD = "model-00002-of-000004.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123\n"


@pytest.fixture
def folder(tmp_path):
    return copy_checkpoint("deepseek-vl2-mla", tmp_path)


def assert_refused(model, cause):
    with pytest.raises(CheckpointError, match=cause) as caught:
        Predictor(model)
    assert "\n" not in str(caught.value)


def assert_answers_as_recorded(folder):
    case = cases_of(folder.name)["text"]
    with Predictor(folder, dtype="float32") as predictor:
        assert_recorded(predictor.chat(case["messages"], greedy(case)), case)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncated_shard(folder, kept):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:kept])
    assert_refused(folder, f"{SHARD} is truncated")


@pytest.mark.parametrize("name", [SHARD, "config.json", "tokenizer.json"])
def test_missing_file(folder, name):
    (folder / name).unlink()
    assert_refused(folder, f"{name}: No such file")


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json", "tokenizer.json", "tokenizer_config.json"])
def test_lfs_pointer(folder, name):
    (folder / name).write_bytes(POINTER)
    assert_refused(folder, f"{name} is a Git LFS pointer")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (SHARD, b"<html>Sign in</html>", "truncated or damaged"),
        ("config.json", b"", "not valid JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", b'{"a": "\xe9"}', "not Unicode text"),
        ("config.json", b"{}", "unsupported model_type None"),
        ("config.json", b'{"model_type": "llava"}', "unsupported model_type 'llava'.*deepseek_vl_v2"),
        ("config.json", b'{"model_type": "idefics3", "quantization_config": {"bits": 4}}', "quantized"),
        ("tokenizer.json", b"{}", "not a valid tokenizer"),
        (INDEX, b"{}", "needs a weight_map"),
        (INDEX, b'{"weight_map": {"a": "../b.safetensors"}}', "files of its own folder"),
    ],
)
def test_wrong_content(folder, name, content, cause):
    (folder / name).write_bytes(content)
    assert_refused(folder, cause)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("num_hidden_layers", 9, r"the checkpoint lacks language\.model\.layers"),
        ("num_hidden_layers", 1, r"no place for the checkpoint's language\.model\.layers"),
        ("vocab_size", 641, r"has shape \[640, \d+\], but config.json implies \[641, \d+\]"),
        ("hidden_size", -1, r"config.json: language_config.hidden_size: .* \(got -1\)"),
        ("hidden_size", "wide", r"hidden_size: .* \(got 'wide'\)"),
        ("rope_theta", float("inf"), "language_config.rope_theta: inf is out of range"),
        ("vocab_size", 10**30, "vocab_size: 10+ is out of range"),
        ("topk_method", "best", "topk_method: .*noaux_tc"),
        ("num_experts_per_tok", 999, "num_experts_per_tok must be"),
    ],
)
def test_config_that_is_invalid_or_not_that_of_the_tensors(folder, key, value, cause):
    edit_json(folder / "config.json", lambda config: config["language_config"].update({key: value}))
    assert_refused(folder, cause)


def test_numbers_in_lists_are_bounded_too(folder):
    edit_json(folder / "config.json", lambda config: config.update(candidate_resolutions=[[384 << 40] * 2]))
    assert_refused(folder, r"candidate_resolutions\.0\.0: \d+ is out of range")


@pytest.mark.parametrize("model", ["", None, "/no/such/folder", "x" * 5000, __file__], ids=range(5))
def test_neither_folder_nor_hub_id(model):
    assert_refused(model, "a folder n?or a hub id")


def test_weights_that_cannot_be_used(tmp_path):
    with pytest.raises(CheckpointError, match="no weights in the safetensors format"):
        list_tensors(tmp_path)
    save_file({"w": np.zeros(2, np.int8)}, tmp_path / "a.safetensors")
    with pytest.raises(CheckpointError, match="w is stored as I8"):
        list_tensors(tmp_path)["w"].read()
    save_file({"w": np.zeros(2, np.float32)}, tmp_path / "b.safetensors")
    with pytest.raises(CheckpointError, match="w is in both"):
        list_tensors(tmp_path)


def test_tensors_read_as_saved(tmp_path):
    saved = {"a": np.arange(15, dtype=np.float16).reshape(3, 5), "b": np.full(7, 0.1, np.float32)}
    save_file(saved, tmp_path / "model.safetensors", {"format": "pt"})
    np.testing.assert_equal({name: tensor.read() for name, tensor in list_tensors(tmp_path).items()}, saved)


@pytest.mark.parametrize("fixture", ["deepseek-vl2-mla", "smolvlm"])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_files_as_editors_save_them(tmp_path, fixture, encoding, newline):
    folder = copy_checkpoint(fixture, tmp_path)
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline=newline)
    assert_answers_as_recorded(folder)


def test_omitted_defaults(tmp_path):
    def omit(config):
        del config["tile_tag"], config["global_view_pos"]
        for key in ("topk_method", "n_group", "topk_group", "torch_dtype"):
            del config["language_config"][key]

    folder = copy_checkpoint("deepseek-vl2-mha", tmp_path)
    edit_json(folder / "config.json", omit)
    assert_answers_as_recorded(folder)
