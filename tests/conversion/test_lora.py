import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fastdeploy_vl import CheckpointError, convert
from fastdeploy_vl.checkpoint import hub
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.conversion import lora
from fastdeploy_vl.conversion.lora import merge_adapter
from fastdeploy_vl.core.dtypes import BFLOAT16
from fastdeploy_vl.models.registry import open_family
from tests.support import checkpoint_of, copy_checkpoint, edit_json

ADAPTERS = Path(__file__).parent / "adapters"
BASES = {"plain": "smolvlm", "dora": "smolvlm", "bias": "deepseek-vl-hf", "renamed": "paddleocr-vl"}
STRIDE = 101
QUERY = "model.text_model.layers.0.self_attn.q_proj"
TABLE = "model.text_model.embed_tokens"


def rewritten(fixture, folder, dtype, without=None):
    source = copy_checkpoint(fixture, folder)
    tensors = {
        name: tensor.read().astype(dtype) for name, tensor in list_tensors(source).items() if name != without
    }
    save_file(tensors, source / "model.safetensors")
    return source


def adapter_of(folder, tensors, **config):
    """Rank 2 and a scale of 1.5."""
    folder = Path(shutil.copytree(ADAPTERS / "plain", folder / "adapter"))
    edit_json(folder / "adapter_config.json", lambda values: values.update(config))
    named = {
        f"base_model.model.{name}": np.ascontiguousarray(values, np.float32)
        for name, values in tensors.items()
    }
    save_file(named, folder / "adapter_model.safetensors")
    return folder


def factors(module, outputs=256, inputs=128, rank=2):
    return {
        f"{module}.lora_A.weight": np.ones((rank, inputs)),
        f"{module}.lora_B.weight": np.ones((outputs, rank)),
    }


@pytest.fixture
def smolvlm():
    return open_family(checkpoint_of("smolvlm"))


@pytest.mark.parametrize("adapter", BASES)
def test_merges_as_peft_does(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "_BLOCK_VALUES", 3000)  # several blocks, the last one short
    family = open_family(rewritten(BASES[adapter], tmp_path, np.float32))
    merged = merge_adapter(family, ADAPTERS / adapter)
    assert list(merged) == list(family.checkpoint.tensors)
    recorded = load_file(ADAPTERS / adapter / "merged.safetensors")
    recorded = {family.canonical_name(name): values for name, values in recorded.items()}
    for name, tensor in family.tensors().items():
        found = merged[tensor.name].read()
        assert found.shape == tensor.shape
        np.testing.assert_allclose(
            found.reshape(-1)[::STRIDE], recorded[name], rtol=1e-5, atol=1e-6, err_msg=name
        )


def test_conversion_rounds_once_to_the_type_of_the_checkpoint(tmp_path):
    exact = merge_adapter(open_family(rewritten("smolvlm", tmp_path, np.float32)), ADAPTERS / "plain")
    converted = list_tensors(convert(checkpoint_of("smolvlm"), tmp_path / "out", lora=ADAPTERS / "plain"))
    assert set(converted) == set(exact)
    for name, tensor in converted.items():
        assert tensor.read().tobytes() == exact[name].read().astype(BFLOAT16).tobytes()


def test_adapter_by_hub_id(smolvlm, monkeypatch):
    monkeypatch.setattr(hub, "fetch_adapter", {"maker/adapter": ADAPTERS / "dora"}.get)
    assert merge_adapter(smolvlm, "maker/adapter") == merge_adapter(smolvlm, ADAPTERS / "dora")


@pytest.mark.parametrize(
    ("fixture", "trained", "stored"),
    [
        ("smolvlm", "model.layers.0.self_attn.q_proj", QUERY),
        (
            "deepseek-vl",
            "model.language_model.layers.1.mlp.up_proj",
            "language_model.model.layers.1.mlp.up_proj",
        ),
        (
            "deepseek-vl2-mla",
            "model.layers.1.mlp.experts.2.up_proj",
            "language.model.layers.1.mlp.experts.2.up_proj",
        ),
    ],
)
def test_adapter_trained_under_other_prefixes(fixture, trained, stored, tmp_path):
    family = open_family(checkpoint_of(fixture))
    base = family.checkpoint.tensors[f"{stored}.weight"]
    merged = merge_adapter(family, adapter_of(tmp_path, factors(trained, *base.shape), rank_pattern={}))
    assert [name for name, tensor in family.checkpoint.tensors.items() if merged[name] is not tensor] == [
        base.name
    ]
    assert (
        merged[base.name].read().tobytes() == (base.read().astype(np.float32) + 3).astype(BFLOAT16).tobytes()
    )


def test_saved_base_layer_replaces_the_checkpoints(smolvlm, tmp_path):
    adapter = adapter_of(tmp_path, factors(QUERY) | {f"{QUERY}.base_layer.weight": np.ones((256, 128))})
    assert (merge_adapter(smolvlm, adapter)[f"{QUERY}.weight"].read() == 4).all()


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (factors(QUERY), {"peft_type": "IA3"}, "peft_type"),
        (factors(QUERY), {"init_lora_weights": "pissa"}, "alters the base weights"),
        (factors(QUERY), {"layer_replication": [[0, 2]]}, "layer_replication is unsupported"),
        (factors(QUERY), {"alora_invocation_tokens": [1]}, "alora_invocation_tokens is unsupported"),
        (factors(QUERY), {"rank_pattern": {"(": 2}}, "not a regular expression"),
        (factors(QUERY), {"r": 0}, "r: Input should be greater than 0"),
        (factors(QUERY), {"use_dora": True}, "implies .*lora_magnitude_vector"),
        (factors(QUERY, rank=4), {}, r"lora_A.weight has shape \[4, 128\].*imply \[2, 128\]"),
        (factors(QUERY, outputs=255), {}, r"lora_B.weight has shape \[255, 2\]"),
        (factors("model.text_model.layers.7.self_attn.q_proj"), {}, "layers.7.*the checkpoint lacks"),
        (factors("model.text_model.norm"), {}, "is no matrix"),
        (factors(QUERY) | factors("model.layers.0.self_attn.q_proj"), {}, "under two names"),
        (
            factors(QUERY) | {f"{QUERY}.lora_B.bias": np.ones(256)},
            {},
            "q_proj.bias, which the checkpoint lacks",
        ),
        ({f"{QUERY}.lora_A.weight": np.ones((2, 128))}, {}, "implies lora_A.weight, lora_B.weight"),
        ({f"{TABLE}.weight": np.ones((700, 128))}, {}, r"embed_tokens.weight has shape \[700, 128\]"),
        ({"model.text_model.norm.weight": np.full(128, np.nan)}, {}, "not finite"),
        ({}, {}, "has no tensors"),
    ],
)
def test_refused_before_any_merging(smolvlm, tensors, config, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        merge_adapter(smolvlm, adapter_of(tmp_path, tensors, **config))


def test_not_an_adapter(smolvlm, tmp_path):
    with pytest.raises(CheckpointError, match="must be a folder or a hub id"):
        merge_adapter(smolvlm, tmp_path / "missing")
    shutil.copy(ADAPTERS / "plain" / "adapter_config.json", tmp_path)
    with pytest.raises(CheckpointError, match=r"neither adapter_model\.safetensors nor"):
        merge_adapter(smolvlm, tmp_path)


def test_quantized_tensor_is_refused(smolvlm):
    tensors = smolvlm.checkpoint.tensors
    tensors[f"{QUERY}.weight"] = replace(tensors[f"{QUERY}.weight"], bits=8)
    with pytest.raises(CheckpointError, match=r"q_proj\.weight is quantized"):
        merge_adapter(smolvlm, ADAPTERS / "plain")


def test_overflow_is_refused(tmp_path):
    family = open_family(rewritten("smolvlm", tmp_path, np.float16))
    merged = merge_adapter(family, adapter_of(tmp_path, factors(QUERY), lora_alpha=1e6))
    with pytest.raises(CheckpointError, match="not finite in float16"):
        merged[f"{QUERY}.weight"].read()


def test_tied_head_must_change_with_the_table(tmp_path):
    source = rewritten("smolvlm", tmp_path, np.float32, without="lm_head.weight")
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    family = open_family(source)
    base = family.checkpoint.tensors[f"{TABLE}.weight"].read()
    random = np.random.default_rng(0)
    up, down = random.normal(size=(len(base), 2)), random.normal(size=(2, 128))
    head = {"lm_head.lora_A.weight": down, "lm_head.lora_B.weight": up}
    table = {f"{TABLE}.lora_embedding_A": up.T, f"{TABLE}.lora_embedding_B": down.T}
    merged = merge_adapter(family, adapter_of(tmp_path / "both", head | table))
    assert "lm_head.weight" not in merged
    np.testing.assert_allclose(merged[f"{TABLE}.weight"].read(), base + 1.5 * up @ down, atol=1e-5)
    for name, tensors in {"head": head, "table": table}.items():
        with pytest.raises(CheckpointError, match="the checkpoint ties them"):
            merge_adapter(family, adapter_of(tmp_path / name, tensors))


def test_merging_allocates_little_beyond_the_result(smolvlm, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "_BLOCK_VALUES", 1024)
    shape = smolvlm.checkpoint.tensors["lm_head.weight"].shape
    head = merge_adapter(smolvlm, adapter_of(tmp_path, factors("lm_head", *shape)))["lm_head.weight"]
    tracemalloc.start()
    try:
        size = head.read().nbytes
        assert tracemalloc.get_traced_memory()[1] < 1.5 * size
    finally:
        tracemalloc.stop()
