import json
from dataclasses import replace

import pytest

from fastdeploy_vl import CheckpointError
from fastdeploy_vl.conversion.language_model import language_model
from fastdeploy_vl.models.registry import open_family
from tests.support import checkpoint_of


@pytest.mark.parametrize(
    ("fixture", "name", "per_layer"),
    [("deepseek-vl", "Llama", 9), ("deepseek-vl-hf", "Llama", 9), ("dots-ocr", "Qwen2", 12)],
)
def test_holds_the_decoder_alone_under_paddlenlps_names(fixture, name, per_layer):
    family = open_family(checkpoint_of(fixture))
    model, root = language_model(family), name.lower()
    names = [entry.name for entry in model.entries]
    assert (model.config["architectures"], model.config["dtype"]) == ([f"{name}ForCausalLM"], "bfloat16")
    assert len(names) == 3 + per_layer * family.decoder.layers
    transposed = {entry.name for entry in model.entries if entry.transposed}
    assert transposed == {key for key in names if key.endswith(("_proj.weight", "lm_head.weight"))}
    assert {f"{root}.embed_tokens.weight", f"{root}.layers.1.mlp.up_proj.weight"} < set(names)
    assert json.loads(model.files["tokenizer_config.json"])["tokenizer_class"] == f"{name}TokenizerFast"
    assert model.metadata(model.entries) == {"format": "np"}


@pytest.mark.parametrize(
    ("fixture", "change", "obstacle"),
    [
        ("deepseek-vl2-mha", {}, "a mixture of experts"),
        ("deepseek-vl2-mla", {"mixture": None}, "latent attention"),
        ("paddleocr-vl", {}, "3D rotary positions"),
        ("smolvlm", {}, "a head_dim other than"),
        ("deepseek-vl", {"mlp_bias": True}, "biases beyond"),
    ],
)
def test_other_decoders_are_refused(fixture, change, obstacle):
    family = open_family(checkpoint_of(fixture))
    family.decoder = replace(family.decoder, **change)
    with pytest.raises(CheckpointError, match=f"Llama or Qwen2, and this one has {obstacle}"):
        language_model(family)


def test_quantized_decoder_is_refused():
    family = open_family(checkpoint_of("dots-ocr"))
    tensors = dict(family.checkpoint.tensors)
    tensors["lm_head.weight"] = replace(tensors["lm_head.weight"], bits=8)
    family.checkpoint = replace(family.checkpoint, tensors=tensors)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight is quantized"):
        language_model(family)
