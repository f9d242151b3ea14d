"""Every CUDA kernel against its reference, with NaN in unused cache slots and two rows of padding."""

import numpy as np
import pytest

from fastdeploy_vl.core.arrays import to_array, to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16
from fastdeploy_vl.core.quantization import WORD, quantize
from fastdeploy_vl.ops import dense, moe, native, rope
from fastdeploy_vl.ops.dense import Activation
from fastdeploy_vl.ops.matrix import Matrix, MatrixLayout
from fastdeploy_vl.ops.moe import Routing
from fastdeploy_vl.ops.selfcheck import TOLERANCE, SelfCheck
from fastdeploy_vl.ops.step import Step
from tests.support import dequantize

STEPS = {
    "first token": [(0, 1)],
    "prefill": [(0, 17), (0, 97), (0, 64)],
    "prefill over a cache": [(1, 17), (64, 33), (190, 2), (127, 131)],
    "decode": [(1, 1), (63, 1), (64, 1), (127, 1), (128, 1), (700, 1)],
    "long decode": [(4095, 1)],
    "long decode beside a prompt": [(2200, 1), (0, 20)],
    "idle slots": [(9, 0), (30, 1), (0, 0), (0, 0), (5, 20), (70, 0)],
    "many slots": [(index, index % 3) for index in range(70)],
}
LATENT_STEPS = STEPS | {
    "prefill": [(0, 17), (0, 66)],
    "prefill over a cache": [(1, 17), (190, 2), (120, 11)],
    "many slots": [(index, index % 3) for index in range(35)],
}


@pytest.fixture(params=[BFLOAT16, FLOAT16], ids=str)
def agrees(request, gpu, monkeypatch):
    """Asserts that a kernel runs, agrees with its reference, and gives the same bits in both orders."""
    outputs, call = [], native.call

    def recording_call(name, *arguments):
        results = call(name, *arguments)
        outputs.append(to_array(results[0]).tobytes())
        return results

    monkeypatch.setattr(native, "call", recording_call)

    def agrees(op, *arguments, **options):
        for gpu.controls.descending in (False, True):
            check = SelfCheck(dtype=request.param)
            deviation = getattr(check, op)(*arguments, **options)
            assert deviation <= (TOLERANCE if op in ("moe_route", "sample") else check.tolerance)
        assert gpu.ran == {op: 2}
        assert len(set(outputs)) == 1

    agrees.dtype = request.param
    yield agrees
    monkeypatch.undo()


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (17, 104), (5, 1152), (3, 2560), (1, 4304), (2, 8192)])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("added", [False, True])
def test_add_norm(agrees, rows, width, centred, added):
    agrees("add_norm", rows, width, centred=centred, added=added)


@pytest.mark.parametrize("lengths", [[1], [17, 0, 97, 1], [64, 128], [329], [3] * 40 + [130]], ids=len)
@pytest.mark.parametrize("head_dim", [8, 64, 72, 96, 128])
def test_varlen_attention(agrees, lengths, head_dim):
    agrees("varlen_attention", lengths, 2, head_dim)


@pytest.mark.parametrize("lengths", [[1], [17, 0, 97, 1], [288, 131]], ids=len)
@pytest.mark.parametrize("prefix", [1, 64, 144, 300])
def test_prefix_attention(agrees, lengths, prefix):
    agrees("prefix_attention", lengths, prefix, 1)


@pytest.mark.parametrize("tokens", [1, 97])
@pytest.mark.parametrize("head_dim", [4, 72, 128])
def test_rotate_qk(agrees, tokens, head_dim):
    agrees("rotate_qk", tokens, 3, head_dim)


@pytest.mark.parametrize("lengths", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("heads", [(2, 2, 128), (9, 3, 64), (6, 1, 72), (20, 1, 32)], ids=str)
@pytest.mark.parametrize("op", ["rope_cache", "paged_attention"])
def test_paged_ops(agrees, op, lengths, heads):
    agrees(op, lengths, *heads)


@pytest.mark.parametrize("lengths", LATENT_STEPS.values(), ids=LATENT_STEPS)
@pytest.mark.parametrize("heads", [2, 16, 32])
@pytest.mark.parametrize("op", ["mla_rope_cache", "mla_attention"])
def test_latent_ops(agrees, op, lengths, heads):
    agrees(op, lengths, heads)


@pytest.mark.parametrize("tokens", [1, 97])
@pytest.mark.parametrize(
    ("experts", "routing", "biased"),
    [
        (64, Routing(6), False),
        (72, Routing(6), False),
        (1, Routing(1), False),
        (64, Routing(6, normalize=True, scale=2.5), False),
        (64, Routing(6, groups=8, top_groups=3, scale=16), False),
        (72, Routing(6, groups=8, top_groups=3), False),
        (64, Routing(6, groups=4, top_groups=2, sigmoid=True, normalize=True), True),
        (72, Routing(6, sigmoid=True, normalize=True, scale=2), True),
        (72, Routing(6, groups=9, top_groups=2, sigmoid=True), True),
        (8, Routing(3, groups=8, top_groups=4, sigmoid=True), True),
        (256, Routing(8, groups=8, top_groups=4, sigmoid=True, normalize=True), True),
        (256, Routing(40, groups=64, top_groups=33, normalize=True), False),
    ],
)
def test_moe_route(agrees, tokens, experts, routing, biased):
    agrees("moe_route", tokens, experts, routing, biased=biased)


@pytest.mark.parametrize("logit", [0, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("routing", [Routing(6), Routing(6, groups=8, top_groups=2, sigmoid=True)], ids=str)
def test_equal_or_broken_logits_pick_distinct_experts(gpu, logit, routing):
    """The experts' kernel trusts the ids."""
    ids, _ = moe.route(to_tensor(np.full((1, 72), logit, np.float32)), None, routing)
    (chosen,) = ids.tolist()
    assert len(set(chosen) & set(range(72))) == 6
    assert logit != 0 or chosen == list(range(6))
    assert gpu.ran == {"moe_route": 1}


def test_keys_that_overflow_float16_become_nan(gpu):
    step = Step(*(to_tensor(np.array(part, np.int32)) for part in ([0, 1], [1], [1], [0], [[0]])))
    keys, values = (to_tensor(np.zeros((1, 1, 64, 4), FLOAT16)) for _ in range(2))
    qkv, cos_sin = np.full((1, 12), 60000, FLOAT16), np.full((1, 4), 0.5**0.5, np.float32)
    rope.rope_cache(to_tensor(qkv), to_tensor(cos_sin), keys, values, step)
    assert to_array(keys)[0, 0, 0].tolist() == pytest.approx([0, 0, np.nan, np.nan], abs=0.01, nan_ok=True)
    assert gpu.ran == {"rope_cache": 1}


@pytest.mark.parametrize("tokens", [1, 2, 3, 17, 97, 400])
@pytest.mark.parametrize("shape", [(72, 6, 40, 24), (64, 6, 24, 40), (4, 2, 272, 136), (1, 1, 8, 8)], ids=str)
def test_moe_experts(agrees, tokens, shape):
    agrees("moe_experts", tokens, *shape)


def test_moe_experts_with_the_most_experts(agrees):
    agrees("moe_experts", 70, 256, 8, 8, 8)


@pytest.mark.parametrize("tokens", [1, 17, 150])
@pytest.mark.parametrize("inner", [896, 1408, 1536])
def test_moe_experts_at_published_widths(agrees, tokens, inner):
    agrees("moe_experts", tokens, 3, 2, 40, inner)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "gated", "activation", "extras"),
    [
        (1, 8, 1, False, Activation.IDENTITY, True),
        (16, 264, 72, True, Activation.SILU, True),
        (3, 776, 67, True, Activation.GELU, True),  # split unevenly, with neither half aligned
        (2, 40, 1030, False, Activation.IDENTITY, False),
        (1, 520, 1028, False, Activation.GELU_TANH, True),
        (17, 72, 136, False, Activation.QUICK_GELU, True),
        (17, 200, 130, False, Activation.GELU, True),
        (64, 552, 68, True, Activation.SILU, False),
        (65, 232, 136, False, Activation.SILU, True),
        (131, 512, 13, True, Activation.GELU_TANH, True),
        (1, 6848, 24, False, Activation.IDENTITY, True),
        (5, 10944, 8, False, Activation.IDENTITY, False),
    ],
)
def test_linear(agrees, bits, rows, inputs, outputs, gated, activation, extras):
    layout = MatrixLayout(inputs, outputs, WORD, gated=gated, bits=bits)
    agrees("linear", rows, layout, activation, extras=extras)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_quantized_weights_are_rounded_once(gpu, bits, dtype):
    """Rows of the identity give the weights back. Some columns are constant, or far from zero."""
    weights = np.random.default_rng(0).standard_normal((40, 72)) * np.geomspace(1e-3, 1e3, 40)[:, None]
    weights[::5] += 9
    weights[:2] = [[0], [-0.3]]
    words = quantize(weights, bits)
    matrix = Matrix(to_tensor(words[None]), MatrixLayout(72, 40, WORD, bits=bits))
    found = to_array(dense.linear(to_tensor(np.eye(72, dtype=dtype)), matrix))
    assert found.tolist() == dequantize(words, 72, bits).astype(dtype).tolist()
    assert gpu.ran == {"linear": 1}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "sizes",
    [(1, 9, 3, 264, 136), (2, 1, 1, 8, 8), (17, 9, 3, 40, 72), (97, 3, 2, 72, 40), (150, 2, 2, 40, 24)],
    ids=str,
)
def test_quantized_experts(agrees, bits, sizes):
    agrees("moe_experts", *sizes, bits=bits)


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (17, 1280), (3, 2056)])
def test_embed(agrees, rows, width):
    agrees("embed", rows, width)


@pytest.mark.parametrize("float_out", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "groups", "gated", "activation", "extras"),
    [
        (1, 8, 1, 1, False, Activation.IDENTITY, True),
        (1, 1280, 64, 1, False, Activation.IDENTITY, False),  # a router
        (16, 264, 72, 1, True, Activation.SILU, True),
        (3, 776, 67, 1, True, Activation.GELU, True),  # split unevenly, with neither half aligned
        (17, 200, 136, 1, False, Activation.GELU_TANH, True),
        (64, 552, 13, 1, True, Activation.SILU, False),
        (2, 512, 128, 3, False, Activation.IDENTITY, False),  # MLA's heads
        (33, 192, 72, 2, False, Activation.SILU, True),
    ],
)
def test_plain_linear(agrees, float_out, rows, inputs, outputs, groups, gated, activation, extras):
    layout = MatrixLayout(inputs, outputs, agrees.dtype, groups, gated)
    agrees("linear", rows, layout, activation, extras=extras, float_out=float_out)


@pytest.mark.parametrize("bits", [None, 8])
def test_float32_results_are_not_rounded(gpu, bits):
    layout = MatrixLayout(264, 72, WORD if bits else BFLOAT16, bits=bits)
    deviation = SelfCheck(dtype=BFLOAT16).linear(131, layout, float_out=True)
    assert deviation <= (6e-3 if bits else TOLERANCE)
    assert gpu.ran == {"linear": 1}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes", [(128, 64, 128), (64, 128, 64), (64, 160, 64), (64, 32, 64), (8, 8, 8), (24, 16, 72)], ids=str
)
@pytest.mark.parametrize("lengths", [[(0, 1)], [(0, 17), (9, 0), (0, 0), (100, 131), (31, 2)]], ids=len)
def test_shared_key_attention(agrees, lengths, sizes, causal):
    agrees("shared_key_attention", lengths, sizes, causal=causal)


def test_latent_queries_for_expanded_keys(agrees):
    agrees("mla_rope_cache", heads=3, absorbing=False)


@pytest.mark.parametrize(("op", "sizes"), [("mla_attention", [16]), ("paged_attention", [12, 2, 128])])
def test_one_sequence_fills_an_h100(gpu, op, sizes):
    check = SelfCheck(dtype=BFLOAT16)
    assert getattr(check, op)([(4095, 1)], *sizes) <= check.tolerance
    assert gpu.controls.widest >= 128


@pytest.mark.parametrize("rows", [1, 17, 70])
@pytest.mark.parametrize("bits", [None, 4, 8])
def test_adapted_experts(agrees, rows, bits):
    agrees("adapted_experts", rows, bits)


@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("rows", [1, 17, 70])
def test_adapted_linear(agrees, rows, bits):
    rows = rows if bits else min(rows, dense._MAX_KERNEL_ROWS)  # more are for Paddle's matmul
    agrees("adapted_linear", rows, bits and MatrixLayout(1024, 72, WORD, gated=bits == 4, bits=bits))
