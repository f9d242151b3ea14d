import itertools
from dataclasses import replace

import pytest

from fastdeploy_vl import InputError
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.layers.kit import Experts, Heads, LatentHeads
from fastdeploy_vl.models.decoder_config import DecoderConfig, Mixture, Rope
from fastdeploy_vl.models.flat_config import served_decoder
from fastdeploy_vl.models.registry import family_of
from fastdeploy_vl.ops.moe import Routing
from fastdeploy_vl.plugin.choice import Choice, Deployment, choose
from fastdeploy_vl.plugin.folder import is_native
from fastdeploy_vl.plugin.launch.settings import CONFIG_NAMES
from tests.plugin.offered import offered, shape_of

ALL = {
    "rope_cache",
    "paged_attention",
    "mla_rope_cache",
    "mla_attention",
    "add_norm",
    "moe_route",
    "moe_experts",
}
DENSE = DecoderConfig(
    "model",
    "lm_head",
    102400,
    2048,
    10944,
    2,
    Heads(16, 16, 128),
    Rope(128, 1e4),
    1e-6,
    4096,
    False,
    False,
    False,
)
LATENT = LatentHeads(16, None, 512, 128, 64, 128)
MLA = replace(DENSE, attention=LATENT)
WHOLE_PROMPTS = {"fastdeploy_only": True, "splits_prompts": False}


def with_heads(*shape):
    return replace(DENSE, attention=Heads(*shape))


def with_latent(**changes):
    return replace(DENSE, attention=replace(LATENT, **changes))


def with_experts(count=64, corrected=False, shared=2816, **routing):
    experts = Experts(count, 1408, Routing(6, **routing), corrected)
    return replace(DENSE, mixture=Mixture(experts, shared, frozenset({1})))


@pytest.mark.parametrize(
    ("config", "deployment", "working", "own", "capturable"),
    [
        (DENSE, {}, ALL, False, True),
        (DENSE, {}, (), False, True),
        (with_heads(12, 2, 128), {"tensor_parallel": 4}, ALL, True, True),  # 3 query heads a rank
        (with_heads(12, 2, 128), {"tensor_parallel": 2}, ALL, False, True),
        (with_heads(16, 16, 80), {}, ALL, True, True),
        (with_heads(16, 16, 80), {}, (), True, False),
        (MLA, {}, ALL, True, True),
        (MLA, {"splits_prompts": False}, ALL, True, True),
        (MLA, {}, (), True, False),
        (MLA, {"splits_prompts": False}, (), False, True),
        (MLA, {}, ALL - {"add_norm"}, True, True),
        (with_latent(query_rank=64), {}, ALL - {"add_norm"}, True, False),
        (MLA, WHOLE_PROMPTS, ALL, False, True),
        (MLA, {"shares_cache": True, "splits_prompts": False}, ALL, False, True),
        (with_latent(heads=32), {}, ALL, True, True),
        (with_latent(heads=32), WHOLE_PROMPTS | {"tensor_parallel": 2}, ALL, False, True),
    ],
)
def test_attention(config, deployment, working, own, capturable):
    assert choose(config, Deployment(**deployment), working) == Choice(own, False, capturable)


@pytest.mark.parametrize(
    ("config", "deployment", "working", "own", "capturable"),
    [
        (with_experts(), {}, ALL, True, True),
        (with_experts(), {}, ALL - {"moe_route"}, False, True),
        (with_experts(), {}, ALL - {"moe_experts"}, False, True),
        (with_experts(), {"tensor_parallel": 2}, ALL, False, True),
        (with_experts(), {"expert_parallel": 2}, ALL, False, True),
        (with_experts(), {"quantized": True, "tensor_parallel": 2}, ALL, False, True),
        (with_experts(), {"quantized": True}, ALL, False, True),
        (with_experts(), {"quantized": True, "tensor_parallel": 4, "expert_parallel": 4}, ALL, False, True),
        (with_experts(), {"fastdeploy_only": True}, ALL, False, True),
        (with_experts(corrected=True, sigmoid=True, groups=8), {"tensor_parallel": 2}, ALL, False, True),
        (with_experts(groups=8), {}, (), True, False),
    ],
)
def test_experts(config, deployment, working, own, capturable):
    assert choose(config, Deployment(**deployment), working) == Choice(False, own, capturable)


@pytest.mark.parametrize(
    ("config", "deployment", "reason"),
    [
        (MLA, {"fastdeploy_only": True}, "KERNELS=fastdeploy.*FD_DISABLE_CHUNKED_PREFILL=1"),
        (MLA, {"shares_cache": True}, "disaggregated cache.*ignores the cache"),
        (with_latent(heads=32), WHOLE_PROMPTS, "8 or 16 heads on a GPU, not 32"),
        (MLA, WHOLE_PROMPTS | {"tensor_parallel": 4}, "8 or 16 heads on a GPU, not 4"),
        (with_latent(rank=256), WHOLE_PROMPTS, "rank 512"),
        (with_latent(rope_dim=32), WHOLE_PROMPTS, "rank 512"),
        (replace(MLA, qkv_bias=True), WHOLE_PROMPTS, "biases"),
        (replace(MLA, rope=Rope(64, 1e4, 2.0)), WHOLE_PROMPTS, "RoPE scaling"),
        (with_heads(9, 3, 64), {"fastdeploy_only": True}, "3 query heads per key head"),
        (with_heads(16, 16, 80), {"shares_cache": True}, "of size 80"),
        (with_experts(groups=8), {"tensor_parallel": 2}, "parallel or quantized.*plain softmax"),
        (with_experts(sigmoid=True), {"quantized": True}, "plain softmax"),
        (with_experts(corrected=True), {"fastdeploy_only": True}, "plain softmax"),
        (with_experts(count=72), {"expert_parallel": 4}, "not compiled for 18 experts"),
        (with_experts(count=72), {"expert_parallel": 16}, "72 experts do not divide among 16"),
        (
            with_experts(),
            {"quantized": True, "tensor_parallel": 4},
            "multiples of 64. It works with --tensor-parallel-size 2$",
        ),
        (DENSE, {"tensor_parallel": 3}, "16 attention heads"),
        (with_heads(12, 3, 64), {"tensor_parallel": 2}, "3 key heads"),
        (replace(DENSE, inner=7), {"tensor_parallel": 2}, "7 MLP columns"),
        (replace(DENSE, vocab_size=9), {"tensor_parallel": 2}, "9 vocabulary rows"),
        (DENSE, {"dtype": "float32"}, "compiled for float32. It works with --dtype bfloat16$"),
        (with_experts(), {"dtype": "float16", "quantized": True}, "only in bfloat16"),
        (DENSE, {"expert_parallel": 2}, "no experts.*It works without --enable-expert-parallel$"),
        (replace(with_experts(), hidden=1280), {"expert_parallel": 2}, "hidden size of 1280"),
        (with_experts(), {"expert_parallel": 2, "architecture": 80}, "needs sm_90"),
        (with_experts(), {"expert_parallel": 2, "sequences": 129}, "--max-num-seqs of 128"),
        (with_experts(shared=5), {"tensor_parallel": 2}, "5 columns of shared experts"),
    ],
)
def test_refusals(config, deployment, reason):
    with pytest.raises(InputError, match=reason):
        choose(config, Deployment(**deployment), ALL)


@pytest.mark.parametrize("name", CONFIG_NAMES.values())
def test_the_docs_offer_exactly_what_is_not_refused(name, tmp_path):
    checkpoint = Checkpoint(tmp_path, shape_of(name).config, {})
    decoder = served_decoder(family_of(checkpoint).decoder)
    for architecture, ranks, quantized in itertools.product((80, 90), (1, 2, 4, 8), (False, True)):
        for spread in {1, ranks}:
            deployment = Deployment(
                architecture=architecture,
                tensor_parallel=ranks,
                expert_parallel=spread,
                quantized=quantized,
                native=is_native(checkpoint),
            )
            if offered(name, architecture, ranks, spread > 1, quantized):
                assert choose(decoder, deployment, ALL).capturable
            else:
                with pytest.raises(InputError, match="It works with"):
                    choose(decoder, deployment, ALL)
