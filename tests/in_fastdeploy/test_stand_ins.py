"""With our own checks taken away, the stand-ins refuse what the real kernels would."""

import numpy as np
import pytest

from fastdeploy_vl.plugin.choice import Choice
from fastdeploy_vl.plugin.worker import model_setup
from tests.in_fastdeploy.harness import Engine, configure
from tests.in_fastdeploy.shim import layers
from tests.in_fastdeploy.shim.gpu import GPU, NotCompiled
from tests.plugin.offered import shape_of
from tests.support import chat_cases, checkpoint_of
from tools.random_checkpoint import Shape, write_checkpoint


@pytest.mark.parametrize(
    ("fixture", "flags", "message"),
    [
        ("smolvlm", {"dtype": "float32"}, "dtype float32"),
        ("dots-ocr-heads", {}, "append_attention is not compiled for"),
        ("deepseek-vl2-mha", {"dtype": "float16"}, "moe_expert_reduce is not compiled for dtype float16"),
        ("deepseek-vl2-mla", {}, "heads 2"),
    ],
)
def test_types_and_heads(fixture, flags, message, monkeypatch):
    monkeypatch.setattr(model_setup, "choose", lambda *_: Choice(False, False, capturable=True))
    with pytest.raises(NotCompiled, match=message):
        Engine(configure(checkpoint_of(fixture), **flags))


def test_alignment_of_quantized_matrices(monkeypatch):
    monkeypatch.setattr(GPU, "dtype", "bfloat16")
    with pytest.raises(NotCompiled, match="multiple of 64, and it is 96"):
        layers.weight_quantize(np.ones((96, 128), np.float32), "weight_only_int8")


@pytest.mark.skipif(GPU.architecture != 90, reason="only Hopper has Machete")
def test_layers_with_unequal_groups_on_hopper(tmp_path, monkeypatch):
    """The MLP's width of 192 takes groups of 64, and the others take 128."""
    shape = shape_of("deepseek-vl2-tiny")
    sizes = {"hidden_size": 128, "intermediate_size": 192, "moe_intermediate_size": 128, "vocab_size": 512}
    sizes |= {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_hidden_layers": 2,
        "n_routed_experts": 8,
    }
    config = shape.config | {
        "language_config": shape.config["language_config"] | sizes,
        "vision_config": shape.config["vision_config"] | {"width": 144, "heads": 2, "layers": 1},
        "projector_config": {"input_dim": 144, "n_embed": 128},
    }
    write_checkpoint(Shape(config, shape.special_tokens), tmp_path)
    case = chat_cases("smolvlm")["text"] | {"token_ids": [0]}
    (plain,), (quantized,) = (
        Engine(configure(tmp_path, quantization=scheme)).answer([case]) for scheme in (None, "wint8")
    )
    best = plain.token_ids[0]
    assert 0 < abs(quantized.logprobs[0][best] - plain.logprobs[0][best]) < 0.1
    monkeypatch.setattr("fastdeploy_vl.plugin.worker.model.keep_group_sizes_apart", lambda _model: None)
    with pytest.raises(ValueError, match=r"shape = \[192, 128\]"):
        Engine(configure(tmp_path, quantization="wint8"))
