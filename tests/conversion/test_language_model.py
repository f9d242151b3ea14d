import json
from dataclasses import replace

import pytest

from fastdeploy_vl import CheckpointError
from fastdeploy_vl.conversion.language_model import language_model_files
from fastdeploy_vl.models.registry import open_family
from tests.support import checkpoint_of


@pytest.mark.parametrize(
    ("fixture", "name", "per_layer"),
    [("deepseek-vl", "Llama", 9), ("deepseek-vl-hf", "Llama", 9), ("dots-ocr", "Qwen2", 12)],
)
def test_holds_the_decoder_alone_under_paddlenlps_names(fixture, name, per_layer):
    family = open_family(checkpoint_of(fixture))
    tensors = {key: replace(tensor, offset=-1) for key, tensor in family.checkpoint.tensors.items()}
    model, root = language_model_files(family, tensors), name.lower()
    assert (model.config["architectures"], model.config["dtype"]) == ([f"{name}ForCausalLM"], "bfloat16")
    assert len(model.tensors) == 3 + per_layer * family.decoder.layers
    assert {tensor.offset for tensor, _ in model.tensors.values()} == {-1}  # ours, not the checkpoint's
    transposed = {key for key, (_, transpose) in model.tensors.items() if transpose}
    assert transposed == {key for key in model.tensors if key.endswith(("_proj.weight", "lm_head.weight"))}
    assert {f"{root}.embed_tokens.weight", f"{root}.layers.1.mlp.up_proj.weight"} < set(model.tensors)
    assert json.loads(model.files["tokenizer_config.json"])["tokenizer_class"] == f"{name}TokenizerFast"
    assert model.metadata == {"format": "np"}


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
        language_model_files(family, family.checkpoint.tensors)


def test_quantized_decoder_is_refused():
    family = open_family(checkpoint_of("dots-ocr"))
    tensors = dict(family.checkpoint.tensors)
    tensors["lm_head.weight"] = replace(tensors["lm_head.weight"], bits=8)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight is quantized"):
        language_model_files(family, tensors)
