"""What the kernels promise beyond agreeing with the references."""

from dataclasses import replace

import numpy as np
import paddle
import pytest

from fastdeploy_vl.core.arrays import to_array, to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from fastdeploy_vl.core.quantization import WORD, quantize
from fastdeploy_vl.ops import attention, dense, moe, native, rope
from fastdeploy_vl.ops.matrix import Matrix, MatrixLayout
from fastdeploy_vl.ops.recording import NotReplayable, Recording
from fastdeploy_vl.ops.selfcheck import deviation
from fastdeploy_vl.ops.step import Step
from tests.support import dequantize

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(params=[False, True], ids=["float32", "int16"])
def either_arithmetic(request):
    with native.int16_gemm(request.param):
        yield


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, FLOAT32)


def packed(values, bits=None):
    layout = MatrixLayout(
        *values.shape, WORD if bits else values.dtype, panel_width=native.library().panel_width, bits=bits
    )
    storage = np.zeros(layout.shape, layout.dtype)
    layout.write(storage, quantize(values.T, bits) if bits else values)
    return Matrix(to_tensor(storage), layout)


def prefill(cached, new, blocks):
    arrays = [0, new], [new], [new], [cached], [range(blocks)]
    return Step(*(to_tensor(np.array(array, np.int32)) for array in arrays))


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(BFLOAT16, None), (FLOAT16, None), (FLOAT32, None), (FLOAT32, 4), (FLOAT32, 8)],
    ids=str,
)
@pytest.mark.usefixtures("either_arithmetic")
def test_a_row_does_not_depend_on_its_neighbours_or_the_threads(dtype, bits):
    x, weight = noise(150, 601), packed(noise(601, 203).astype(dtype), bits)
    native.set_threads(1)
    whole = dense.linear(to_tensor(x), weight).numpy()
    for threads, rows in [(2, 1), (3, 2), (5, 7), (2, 13), (4, 150)]:
        native.set_threads(threads)
        np.testing.assert_array_equal(dense.linear(to_tensor(x[-rows:]), weight).numpy(), whole[-rows:])


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_products_take_inputs_of_any_size(bits):
    x, weight = noise(7, 96), noise(96, 40)
    x[0], x[1, 32:64], x[2, 5], x[3], x[4] = 0, 0, 3e4, x[3] * 1e-20, x[4] * 1e20
    x[5, 40], x[6, 95] = np.nan, np.inf
    out = dense.linear(to_tensor(x), packed(weight, bits)).numpy()
    expected = x[:5].astype(np.float64) @ dequantize(quantize(weight.T, bits), 96, bits)
    assert (np.abs(out[:5] - expected).max(1) <= 1e-4 * np.abs(expected).max(1)).all()
    assert np.isnan(out[5:]).all()


@pytest.mark.parametrize("start", [1, 63, 64, 130, 199])
@pytest.mark.usefixtures("either_arithmetic")
def test_prefill_does_not_depend_on_where_a_chunk_begins(start):
    query, keys, values = noise(200, 3 * 64), to_tensor(noise(4, 1, 64, 64)), to_tensor(-noise(4, 1, 64, 64))
    whole = attention.paged_attention(to_tensor(query), keys, values, prefill(0, 200, 4), 0.2)
    tail = attention.paged_attention(
        to_tensor(query[start:]), keys, values, prefill(start, 200 - start, 4), 0.2
    )
    np.testing.assert_array_equal(tail.numpy(), whole.numpy()[start:])


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_every_16_bit_value_widens_exactly(dtype):
    table = np.arange(65536, dtype=np.uint16).view(dtype).reshape(1, -1)
    widened = dense.embed(to_tensor(np.zeros(1, np.int32)), to_tensor(table))
    np.testing.assert_array_equal(widened.numpy(), table.astype(FLOAT32))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_the_cache_rounds_to_nearest_even_and_an_overflow_becomes_nan(dtype):
    values = noise(64, 1024) * np.exp2(np.arange(-44, 20, dtype=FLOAT32))[:, None]
    values[0, :5] = 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, np.nan
    values[1, :4] = 65519, -65519, 65520, -65520
    caches = [to_tensor(np.zeros((1, 1, 64, 1024), dtype)) for _ in range(2)]
    rope.rope_cache(to_tensor(np.tile(values, 3)), to_tensor(noise(64, 1024)), *caches, prefill(0, 64, 1))
    with np.errstate(over="ignore"):
        expected = values.astype(dtype)
    expected[np.isinf(expected)] = np.nan
    np.testing.assert_array_equal(to_array(caches[1])[0, 0].astype(FLOAT32), expected.astype(FLOAT32))


@pytest.mark.parametrize("activation", list(dense.Activation)[1:])
def test_activations_survive_huge_inputs(activation):
    x = np.array([[-1e15], [-200], [200], [1e15]], FLOAT32)
    out = dense.linear(to_tensor(x), packed(np.ones((1, 1), FLOAT32)), activation=activation)
    np.testing.assert_allclose(out.numpy(), x.clip(min=0), atol=1e-4)


@pytest.mark.parametrize("route", [moe.route, moe.route_reference])
def test_routing_by_hand(route):
    logits = to_tensor(np.log(np.array([[0.30, 0.05, 0.25, 0.24, 0.08, 0.08]], FLOAT32)))

    def routed(bias=None, **settings):
        ids, weights = route(logits, bias and to_tensor(np.array(bias, FLOAT32)), moe.Routing(2, **settings))
        return dict(zip(ids[0].tolist(), weights[0].tolist(), strict=True))

    assert routed() == pytest.approx({0: 0.30, 2: 0.25})
    assert routed(groups=3, top_groups=1, scale=2) == pytest.approx({0: 0.60, 1: 0.10})
    assert routed([0] * 6, groups=3, top_groups=1) == pytest.approx({2: 0.25, 3: 0.24})
    assert routed([0, 0, 0, 0, 0, 1], normalize=True) == pytest.approx({5: 8 / 38, 0: 30 / 38})


def test_routing_stays_in_range_among_nan():
    ids, _ = moe.route(paddle.full([3, 8], np.nan), None, moe.Routing(4, groups=4, top_groups=2))
    assert set(ids.flatten().tolist()) <= set(range(8))


def test_a_recording_replays_on_new_inputs(kernels):
    x, weight = noise(2, 40), packed(noise(40, 40))
    tensor = to_tensor(x)

    def twice():
        return [dense.linear(dense.linear(tensor, weight).reshape([2, 40]), weight)]

    recording = Recording(kernels, twice, [tensor, weight.tensor])
    x *= -3
    recording.replay()
    np.testing.assert_array_equal(recording.outputs[0].numpy(), twice()[0].numpy())


@pytest.mark.parametrize("place", ["input", "middle", "output"])
@pytest.mark.parametrize(
    "foreign",
    [
        lambda x: x * 2,
        lambda x: x.clip_(-1e9, 1e9),
        lambda x: paddle.assign(-x, x),
        lambda x: to_tensor(x.numpy()),
        lambda x: x.transpose([1, 0]),
    ],
    ids=["new", "in place", "copied into", "through the host", "strided"],
)
def test_a_recording_refuses_what_it_cannot_replay(kernels, foreign, place):
    tensor, weight = to_tensor(noise(40, 40)), packed(noise(40, 40))

    def function():
        at = {name: foreign if name == place else lambda x: x for name in ("input", "middle", "output")}
        return [at["output"](dense.linear(at["middle"](dense.linear(at["input"](tensor), weight)), weight))]

    with pytest.raises(NotReplayable):
        Recording(kernels, function, [tensor, weight.tensor])
    assert function()  # nothing is being recorded any more


def test_a_layout_is_a_tag_that_the_shape_must_fit():
    weight = packed(noise(64, 40), bits=4)
    with pytest.raises(OSError, match="weight has shape"):
        dense.linear(to_tensor(noise(2, 64)), Matrix(weight.tensor, replace(weight.layout, bits=8)))


@pytest.mark.parametrize(
    ("x", "bias", "complaint"),
    [
        (noise(2, 41), None, "x has shape"),
        (noise(40), None, "x must have 2 axes"),
        (noise(2, 40), noise(9), "bias has shape"),
        (noise(2, 40), noise(8).astype(FLOAT16), "bias has type"),
        (noise(2, 40).astype(FLOAT16), None, "does not take"),
    ],
)
def test_the_binding_refuses_what_does_not_fit(x, bias, complaint):
    with pytest.raises(OSError, match=complaint):
        dense.linear(to_tensor(x), packed(noise(40, 8)), None if bias is None else to_tensor(bias))


@pytest.mark.parametrize(("wrong", "least"), [(1.001, 4e-4), (np.nan, np.inf), (np.inf, 1e30)])
def test_the_self_check_notices_one_wrong_value(wrong, least):
    assert deviation(paddle.to_tensor([2.0, wrong]), paddle.to_tensor([2.0, 1.0])) >= least


@pytest.mark.parametrize("bits", [4, 8])
def test_a_reference_expands_quantized_weights_where_they_lie(monkeypatch, bits):
    words = np.stack([quantize(noise(13, 72) + shift, bits) for shift in (0, 3)])
    matrix = Matrix(to_tensor(words), MatrixLayout(72, 13, WORD, groups=2, bits=bits))
    with monkeypatch.context() as patch:
        patch.setattr(paddle.Tensor, "numpy", lambda _: pytest.fail("read by the host"))
        expanded = matrix.group(1, paddle.float32)
    np.testing.assert_array_equal(expanded.numpy(), dequantize(words[1], 72, bits))
