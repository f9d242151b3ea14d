"""Every kernel against its reference, at awkward sizes and with NaN in unused cache slots."""

import pytest

from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from fastdeploy_vl.core.quantization import WORD
from fastdeploy_vl.ops.dense import Activation
from fastdeploy_vl.ops.matrix import MatrixLayout
from fastdeploy_vl.ops.moe import Routing
from fastdeploy_vl.ops.selfcheck import QUANTIZED_TOLERANCE, TOLERANCE

every_dtype = pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32], ids=str)
STEPS = {
    "first token": [(0, 1)],
    "prefill": [(0, 17), (0, 97), (0, 64)],
    "prefill over a cache": [(1, 17), (64, 97), (190, 2), (127, 131)],
    "decode": [(1, 1), (63, 1), (64, 1), (127, 1), (128, 1), (700, 1)],
    "long decode": [(2500, 1)],
    "idle slots": [(9, 0), (30, 1), (0, 0), (0, 0), (5, 20), (70, 0)],
}
every_step = pytest.mark.parametrize("lengths", STEPS.values(), ids=STEPS)


@every_dtype
@pytest.mark.parametrize("width", [1, 17, 1280])
def test_embed(check, width, dtype):
    assert check.embed(97, width, dtype) == 0


@every_dtype
@pytest.mark.parametrize("rows", [1, 17, 97])
@pytest.mark.parametrize(
    "size", [(1, 1), (17, 97), (97, 17), (4304, 144), (144, 4304), (6848, 33), (65, 6848)]
)
@pytest.mark.parametrize("gated", [False, True])
def test_linear(check, rows, size, dtype, gated):
    assert check.linear(rows, MatrixLayout(*size, dtype, gated=gated), Activation.SILU) < TOLERANCE


@pytest.mark.parametrize("rows", [*range(1, 28), 132, 133, 300])
def test_linear_at_every_tile_height(check, rows):
    assert check.linear(rows, MatrixLayout(259, 215, BFLOAT16), extras=False) < TOLERANCE


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("extras", [False, True])
def test_linear_activations(check, activation, extras):
    assert check.linear(17, MatrixLayout(3, 997, FLOAT32), activation, extras=extras) < 1e-6


@every_dtype
@pytest.mark.parametrize("rows", [1, 97])
def test_linear_by_heads(check, rows, dtype):
    assert check.linear(rows, MatrixLayout(45, 70, dtype, groups=5)) < TOLERANCE


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (17, 97), (97, 1152), (1, 4304)])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("added", [False, True])
def test_add_norm(check, rows, width, centred, added):
    assert check.add_norm(rows, width, centred=centred, added=added) < TOLERANCE


@pytest.mark.parametrize("lengths", [[1], [17, 0, 97, 1], [64, 128], [729]])
@pytest.mark.parametrize("head_dim", [5, 64, 72, 128, 160])
def test_varlen_attention(check, lengths, head_dim):
    assert check.varlen_attention(lengths, 3, head_dim) < TOLERANCE


@pytest.mark.parametrize("lengths", [[1], [17, 0, 97, 1], [288, 288], [1100]], ids=len)
@pytest.mark.parametrize("prefix", [1, 17, 64, 144, 2000])
def test_prefix_attention(check, lengths, prefix):
    assert check.prefix_attention(lengths, prefix, 3, 24) < TOLERANCE


@pytest.mark.parametrize(("windows", "side"), [(1, 1), (3, 14), (2, 5), (1, 33)])
@pytest.mark.parametrize("head_dim", [7, 64])
def test_window_attention(check, windows, side, head_dim):
    assert check.window_attention(windows, side, 3, head_dim) < TOLERANCE


@pytest.mark.parametrize("tokens", [1, 17, 97])
@pytest.mark.parametrize("head_dim", [4, 72, 128])
def test_rotate_qk(check, tokens, head_dim):
    assert check.rotate_qk(tokens, 3, head_dim) < TOLERANCE


@every_step
@every_dtype
@pytest.mark.parametrize(
    "heads", [(2, 2, 128), (9, 3, 64), (7, 1, 80), (6, 1, 72), (16, 2, 32), (2, 1, 6), (130, 1, 16)], ids=str
)
@pytest.mark.parametrize("op", ["rope_cache", "paged_attention"])
def test_paged_ops(check, op, lengths, heads, dtype):
    assert getattr(check, op)(lengths, *heads, dtype) < TOLERANCE


@every_step
@pytest.mark.parametrize(
    "shape",
    [(16, 512, 64, FLOAT16), (32, 512, 64, BFLOAT16), (3, 81, 6, FLOAT32), (40, 160, 32, FLOAT32)],
    ids=str,
)
@pytest.mark.parametrize("op", ["mla_rope_cache", "mla_attention"])
def test_latent_ops(check, op, lengths, shape):
    assert getattr(check, op)(lengths, *shape) < TOLERANCE


def test_latent_queries_for_expanded_keys(check):
    assert check.mla_rope_cache(absorbing=False) < TOLERANCE


@pytest.mark.parametrize("tokens", [1, 17, 97])
@pytest.mark.parametrize(
    ("experts", "routing", "biased"),
    [
        (64, Routing(6), False),
        (1, Routing(1), False),
        (64, Routing(6, normalize=True, scale=2.5), False),
        (64, Routing(6, groups=8, top_groups=3, scale=16), False),
        (72, Routing(6, sigmoid=True, normalize=True, scale=2), True),
        (72, Routing(6, groups=9, top_groups=2, sigmoid=True), True),
        (8, Routing(3, groups=8, top_groups=4, sigmoid=True), True),
    ],
)
def test_moe_route(check, tokens, experts, routing, biased):
    assert check.moe_route(tokens, experts, routing, biased=biased) < TOLERANCE


@every_dtype
@pytest.mark.parametrize("tokens", [1, 2, 17, 97, 400])
@pytest.mark.parametrize("shape", [(72, 6, 97, 17), (4, 2, 272, 896), (1, 1, 1, 1)], ids=str)
def test_moe_experts(check, tokens, shape, dtype):
    assert check.moe_experts(tokens, *shape, dtype) < TOLERANCE


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("rows", "size"),
    [
        *((rows, (259, 215)) for rows in [*range(1, 11), 13, 133]),
        *((rows, size) for rows in (1, 97) for size in [(1, 40), (17, 97), (32, 1), (10944, 33), (65, 6848)]),
    ],
)
@pytest.mark.parametrize("gated", [False, True])
def test_quantized_linear(check, rows, size, bits, gated):
    layout = MatrixLayout(*size, WORD, gated=gated, bits=bits)
    assert check.quantized_linear(rows, layout, extras=gated) < QUANTIZED_TOLERANCE


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("tokens", [1, 2, 97])
@pytest.mark.parametrize("shape", [(72, 6, 97, 17), (4, 2, 272, 896)], ids=str)
def test_quantized_experts(check, tokens, shape, bits):
    assert check.quantized_experts(tokens, *shape, bits=bits) < QUANTIZED_TOLERANCE


@pytest.mark.parametrize(("vocabulary", "top"), [(1, 1), (7, 0), (33, 33), (1001, 5), (151_936, 20)])
def test_sample(check, vocabulary, top):
    assert check.sample(24, vocabulary, top) < 1e-6  # so no id differs
