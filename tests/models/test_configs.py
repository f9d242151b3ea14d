import numpy as np
import pytest

from fastdeploy_vl import CheckpointError
from fastdeploy_vl.core.validation import parse
from fastdeploy_vl.layers.kit import LatentHeads
from fastdeploy_vl.models.decoder_config import LlamaSettings, Rope
from fastdeploy_vl.models.deepseek_vl2.config import LanguageSettings
from fastdeploy_vl.ops.moe import Routing


def decoder(schema, stored=(), **settings):
    return parse(schema, settings, "config.json", CheckpointError).decoder("model", "lm_head", stored)


def test_omitted_keys_take_the_authors_defaults():
    config = decoder(LanguageSettings)
    assert (config.layers, config.vocab_size) == (30, 102400)
    assert config.attention == LatentHeads(32, 1536, 512, 128, 64, 128)


@pytest.mark.parametrize(
    ("method", "groups", "corrected"),
    [
        ("gready", (1, 1), False),
        ("greedy", (1, 1), False),
        ("group_limited_greedy", (4, 2), False),
        ("noaux_tc", (4, 2), True),
    ],
)
def test_only_some_methods_use_groups(method, groups, corrected):
    settings = {"n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
    experts = decoder(LanguageSettings, topk_method=method, **settings).mixture.experts
    assert (experts.routing, experts.corrected) == (Routing(3, *groups), corrected)


@pytest.mark.parametrize(
    ("settings", "rope"),
    [
        ({"rope_theta": 5e5, "rope_scaling": None}, Rope(128, 5e5)),
        ({"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}, Rope(128, 5e5)),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, Rope(128, 1e4, 4)),
    ],
)
def test_rope_in_each_spelling(settings, rope):
    assert decoder(LlamaSettings, **settings).rope == rope


def test_linear_scaling_divides_positions():
    np.testing.assert_array_equal(
        Rope(8, 1e4, 4).cos_sin(np.array([[12]])), Rope(8, 1e4).cos_sin(np.array([[3]]))
    )


def test_other_rope_scaling_is_refused_not_ignored():
    with pytest.raises(CheckpointError, match="yarn"):
        decoder(LlamaSettings, rope_scaling={"type": "yarn", "factor": 4})


def test_a_stored_head_wins_over_tying():
    assert decoder(LlamaSettings, tie_word_embeddings=True).head == "model.embed_tokens"
    assert decoder(LlamaSettings, ["lm_head.weight"], tie_word_embeddings=True).head == "lm_head"
