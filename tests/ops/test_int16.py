"""Products in 16-bit integers, and the head's other uses."""

from dataclasses import replace

import numpy as np
import pytest

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from fastdeploy_vl.core.quantization import WORD
from fastdeploy_vl.ops import attention, dense, head, native
from fastdeploy_vl.ops.matrix import Matrix, MatrixLayout
from fastdeploy_vl.ops.selfcheck import INT16_TOLERANCE, TOLERANCE, deviation
from fastdeploy_vl.ops.step import Step

pytestmark = pytest.mark.usefixtures("kernels")
STORED = {"dtype": BFLOAT16}, {"dtype": BFLOAT16, "compact": True}, {"dtype": FLOAT16}, {"dtype": FLOAT32}
QUANTIZED = {"dtype": WORD, "bits": 4}, {"dtype": WORD, "bits": 8}


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, FLOAT32)


def packed(values, dtype=FLOAT32, compact=False):
    layout = MatrixLayout(*values.shape, dtype, panel_width=native.library().panel_width)
    layout = replace(layout, compact=compact and layout.compactable)
    layout.write(storage := np.zeros(layout.shape, dtype), values.astype(dtype))
    layout.finish(storage)
    return Matrix(to_tensor(storage), layout)


@pytest.mark.parametrize("stored", STORED + QUANTIZED, ids=str)
@pytest.mark.parametrize(("rows", "size"), [(1, (4, 1)), (13, (35, 97)), (277, (772, 45)), (29, (1160, 400))])
def test_linear(check, rows, size, stored):
    layout = MatrixLayout(
        *size, **stored | {"compact": "compact" in stored and size[0] % 4 == 0}, gated=rows > 99
    )
    with native.int16_gemm():
        assert check.linear(rows, layout) < INT16_TOLERANCE


def test_it_is_used_only_where_asked_for(check):
    with native.int16_gemm():
        assert check.linear() > TOLERANCE < check.varlen_attention()
        assert check.paged_attention([(200, 1)]) < TOLERANCE  # decoding
        assert check.linear(float_out=True) < TOLERANCE  # a router
    assert check.linear() < TOLERANCE


@pytest.mark.parametrize("lengths", [[1], [17, 0, 99, 2], [64, 131]])
@pytest.mark.parametrize("head_dim", [5, 64, 72, 128])
def test_varlen_attention(check, lengths, head_dim):
    with native.int16_gemm():
        assert check.varlen_attention(lengths, 3, head_dim) < INT16_TOLERANCE


@pytest.mark.parametrize(
    "lengths", [[(0, 1)], [(1, 17), (64, 97), (9, 0), (190, 2), (127, 131), (63, 1)]], ids=len
)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_causal_attention_and_experts(check, lengths, dtype):
    with native.int16_gemm():
        assert check.paged_attention(lengths, 9, 3, 64, dtype) < INT16_TOLERANCE
        assert check.paged_attention(lengths, 2, 1, 6, dtype) < INT16_TOLERANCE
        assert check.mla_attention(lengths, 3, 161, 32, dtype) < INT16_TOLERANCE
        assert check.moe_experts(17 * len(lengths), 8, 2, 97, 17, dtype) < INT16_TOLERANCE


def test_no_sum_overflows_and_a_bad_row_stays_alone():
    x, weight = noise(8, 800), noise(800, 40)
    weight[:, 0], weight[:, 1], weight[:, 2], weight[7, 2] = 3, 0, 0, -5
    x[0], x[1], x[2], x[3], x[4] = 0, 9, x[2] * 1e-12, x[3] * 1e12, weight[:, 2]
    x[5, 40], x[6, 799] = np.nan, np.inf
    with native.int16_gemm():
        out = dense.linear(to_tensor(x), packed(weight)).numpy()
    sound = [0, 1, 2, 3, 4, 7]
    expected = x[sound].astype(np.float64) @ weight
    assert (np.abs(out[sound] - expected).max(1) <= 1e-3 * np.abs(expected).max(1)).all()
    assert np.isnan(out[5:7]).all()


@pytest.mark.parametrize(
    "kind", ["equal and largest", "a sink with no value", "values of any size", "peaked"]
)
def test_attention_at_its_extremes(kind):
    qkv = noise(200, 3, 64)
    if kind == "equal and largest":
        qkv[:, 1], qkv[:, 2] = 0, np.nextafter(FLOAT32.type(2), 0)
    elif kind == "a sink with no value":
        qkv[:, 0, 0], qkv[0, 1, 0], qkv[0, 2] = 6, 10, 0
    elif kind == "values of any size":
        qkv[:, 2] *= np.exp2(np.arange(-20, 20, 0.2, FLOAT32))[:, None]
    else:
        qkv[:, 0] *= 5
    arguments = to_tensor(qkv.reshape(200, -1)), to_tensor(np.int32([0, 200])), 1, 0.125
    with native.int16_gemm():
        found = attention.varlen_attention(*arguments)
    assert deviation(found, attention.varlen_attention.reference(*arguments)) < INT16_TOLERANCE


@pytest.mark.parametrize("part", range(3))
def test_attention_passes_nan_on(part):
    (qkv := noise(70, 3, 32))[5, part, 3] = np.nan
    with native.int16_gemm():
        out = attention.varlen_attention(to_tensor(qkv.reshape(70, -1)), to_tensor(np.int32([0, 70])), 1, 0.2)
    assert np.isnan(out.numpy()[5, 3])


@pytest.mark.parametrize("stored", STORED, ids=str)
@pytest.mark.parametrize("size", [(1, 1), (37, 70), (132, 333)])
def test_a_heads_columns_are_its_embeddings(stored, size):
    values, ids = noise(*size), np.arange(size[1], dtype=np.int32)[::-1].copy()
    found = head.columns(to_tensor(ids), packed(values, **stored)).numpy()
    np.testing.assert_array_equal(found, values.astype(stored["dtype"]).astype(FLOAT32).T[ids])


def test_heads_that_are_rounded_in_turns(check):
    with native.int16_gemm():
        assert check.varlen_attention([3, 330], 37, 128) < INT16_TOLERANCE


@pytest.mark.parametrize("stored", STORED, ids=str)
@pytest.mark.parametrize("factor", [2.0**13, 2.0**-13])
def test_one_input_of_another_size_with_weights_to_match(stored, factor):
    x, weight = noise(20, 800), noise(800, 70) / 4
    x[:, [5, 700]] *= factor
    weight[[5, 700]] /= factor
    matrix = packed(weight, **stored)
    with native.int16_gemm():
        found = dense.linear(to_tensor(x), matrix)
    assert deviation(found, dense.linear(to_tensor(x), matrix)) < INT16_TOLERANCE


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("paged", [False, True])
def test_attention_with_one_huge_channel(part, paged):
    qkv = noise(70, 3, 64)
    qkv[:, part, 5] *= 2.0**13
    if part < 2:
        qkv[:, 1 - part, 5] *= 2.0**-13
    arguments = to_tensor(qkv.reshape(70, -1)), to_tensor(np.int32([0, 70])), 1, 0.125
    op = attention.varlen_attention
    if paged:
        keys, values = (to_tensor(np.resize(qkv[:, index], (2, 1, 64, 64))) for index in (1, 2))
        step = Step(*(to_tensor(np.int32(array)) for array in ([0, 70], [70], [70], [0], [[0, 1]])))
        arguments = to_tensor(qkv[:, 0]), keys, values, step, 0.125
        op = attention.paged_attention
    with native.int16_gemm():
        found = op(*arguments)
    assert deviation(found[:, 6:], op.reference(*arguments)[:, 6:]) < INT16_TOLERANCE


def test_the_largest_integers_neither_overflow_nor_depend_on_the_row_s_place():
    """Two of three rows may use Winograd's inner product, which adds an input to a weight."""
    weight = np.sign(noise(384, 40))
    rows = [np.eye(384, dtype=FLOAT32)[7], -np.eye(384, dtype=FLOAT32)[8], weight[:, 0], -weight[:, 1]]
    x = np.repeat(rows, 3, axis=0)
    with native.int16_gemm():
        out = dense.linear(to_tensor(x), packed(weight)).numpy()
    np.testing.assert_allclose(out, x @ weight, rtol=1e-3, atol=1e-3)
    np.testing.assert_array_equal(out, np.repeat(out[::3], 3, axis=0))
