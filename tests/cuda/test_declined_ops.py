"""The plugin foresees which kernels decline a model, on both sides of every limit."""

from dataclasses import replace

import pytest

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16
from fastdeploy_vl.layers.kit import Experts, Heads, LatentHeads
from fastdeploy_vl.models.decoder_config import LlamaSettings, Mixture
from fastdeploy_vl.ops import moe, rope
from fastdeploy_vl.ops.moe import Routing
from fastdeploy_vl.ops.selfcheck import SelfCheck
from fastdeploy_vl.plugin.choice import declined_ops

DECODER = LlamaSettings().decoder("model", "lm_head", ())
ONE_TOKEN = [(1, 1)]


def assert_foreseen(gpu, ops, **changes):
    assert declined_ops(replace(DECODER, **changes)) == ops - set(+gpu.ran)


@pytest.mark.parametrize("head_dim", [2, 4, 8, 128, 136, 256])
def test_attention(gpu, head_dim):
    check = SelfCheck(dtype=BFLOAT16)
    check.rope_cache(ONE_TOKEN, 1, 1, head_dim)
    check.paged_attention(ONE_TOKEN, 1, 1, head_dim)
    assert_foreseen(gpu, {"rope_cache", "paged_attention"}, attention=Heads(1, 1, head_dim))


@pytest.mark.parametrize(
    ("query_rank", "rank", "nope_dim", "rope_dim"),
    [(8, 512, 2, 64), (4, 512, 3, 64), (8192, 256, 2, 64), (8200, 512, 2, 32), (8, 511, 2, 64)],
)
def test_latent_attention(gpu, query_rank, rank, nope_dim, rope_dim):
    check = SelfCheck(dtype=BFLOAT16)
    check.add_norm(1, query_rank)
    check.mla_attention(ONE_TOKEN, 1, rank, rope_dim)
    step, tokens = check._step(ONE_TOKEN)
    rows = (check._tensor(tokens, width) for width in (nope_dim + rope_dim, rank, rank + rope_dim))
    cache = to_tensor(check._cache(step, 1, rank + rope_dim, None, filled=False))
    rope.mla_rope_cache(*rows, check._floats(rank), check._cos_sin(tokens, rope_dim), cache, step, 1, 1e-6)
    shape = LatentHeads(1, query_rank, rank, nope_dim, rope_dim, 8)
    assert_foreseen(gpu, {"add_norm", "mla_rope_cache", "mla_attention"}, attention=shape)


@pytest.mark.parametrize(("count", "hidden", "inner"), [(256, 8, 8), (257, 8, 8), (2, 4, 8), (2, 8, 4)])
def test_experts(gpu, monkeypatch, count, hidden, inner):
    monkeypatch.setattr(moe, "experts_reference", lambda x, *_: x)  # Paddle's CPU has no 16-bit matmul
    check, routing = SelfCheck(dtype=BFLOAT16), Routing(1)
    check.moe_route(1, count, routing)
    check.moe_experts(1, count, 1, hidden, inner)
    mixture = Mixture(Experts(count, inner, routing, corrected=False), 0, frozenset({0}))
    assert_foreseen(gpu, {"moe_route", "moe_experts"}, hidden=hidden, mixture=mixture)
