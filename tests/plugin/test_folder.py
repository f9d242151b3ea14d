import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from fastdeploy_vl import CheckpointError, FastDeployVLError, Predictor
from fastdeploy_vl.layers.kit import Heads
from fastdeploy_vl.models.flat_config import ARCHITECTURE, served_decoder
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.folder import architecture_of, prepare_folder
from tests.support import SMALL, assert_recorded, chat_cases, checkpoint_of, edit_json, greedy

SERVED = [fixture for fixture in SMALL if fixture != "paddleocr-vl"]
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
OPTIONAL_SIZES = ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "rope_theta")


@pytest.fixture
def family():
    return open_family(checkpoint_of("deepseek-vl2-mla"))


@pytest.mark.parametrize("fixture", SERVED)
def test_the_config_is_flat_and_the_rest_is_linked(fixture):
    source = checkpoint_of(fixture)
    folder = prepare_folder(open_family(source), "float16")
    original, flat = (json.loads((path / "config.json").read_text()) for path in (source, folder))
    nested = original.get("language_config") or original.get("text_config") or original
    keys = [*SIZES, *(key for key in OPTIONAL_SIZES if nested.get(key))]
    assert {key: flat[key] for key in keys} == {key: nested[key] for key in keys}
    assert (flat["dtype"], flat["rope_scaling"]) == ("float16", None)
    assert flat["num_key_value_heads"] > 0
    assert not {"torch_dtype", "text_config", "transformers_version"} & set(flat)
    assert flat["fastdeploy_vl"] == {"format_version": 1, "config": original}
    assert all(path.is_symlink() for path in folder.iterdir() if path.name != "config.json")
    assert architecture_of(folder) == ARCHITECTURE != architecture_of(source)


@pytest.mark.parametrize("fixture", ["deepseek-vl2-mla", "deepseek-vl-hybrid-hf", "dots-ocr", "smolvlm"])
def test_the_predictor_opens_a_prepared_folder(fixture):
    case = next(iter(chat_cases(fixture).values()))
    with Predictor(prepare_folder(open_family(checkpoint_of(fixture))), dtype="float32") as predictor:
        assert_recorded(predictor.chat(case["messages"], greedy(case)), case)


@pytest.mark.parametrize(("stored", "served"), [((9, 3), (9, 9)), ((12, 2), (12, 2))])
def test_key_heads_are_repeated_only_for_a_ratio_that_is_not_compiled(stored, served, family):
    config = replace(family.decoder, attention=Heads(*stored, 64))
    assert served_decoder(config).attention == Heads(*served, 64)


def test_an_unknown_format_version_is_refused(family):
    folder = prepare_folder(family)
    edit_json(folder / "config.json", lambda config: config["fastdeploy_vl"].update(format_version=3))
    with pytest.raises(CheckpointError, match="format version 3"):
        open_family(folder)


def test_there_is_one_folder_for_each_dtype(family):
    assert prepare_folder(family) == prepare_folder(family, "bfloat16") != prepare_folder(family, "float32")


def test_concurrent_preparation_leaves_one_whole_folder(family, cache, monkeypatch):
    all_drafted, rename = threading.Barrier(4, timeout=60), Path.rename
    monkeypatch.setattr(Path, "rename", lambda *paths: (all_drafted.wait(), rename(*paths)))
    with ThreadPoolExecutor(4) as pool:
        [folder] = set(pool.map(prepare_folder, [family] * 4))
    assert list(cache.iterdir()) == [folder]
    assert open_family(folder).decoder == family.decoder


def test_an_unusable_cache_is_explained(family, cache):
    cache.parent.write_text("")
    with pytest.raises(FastDeployVLError, match="set FASTDEPLOY_VL_CACHE"):
        prepare_folder(family)
