"""Compact panels give the bits that plain ones give, whatever the weights are."""

from dataclasses import replace

import numpy as np
import pytest

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32
from fastdeploy_vl.ops import dense, moe, native
from fastdeploy_vl.ops.matrix import Matrix, MatrixLayout

pytestmark = pytest.mark.usefixtures("kernels")


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, FLOAT32)


def awkward(*shape):
    """About half of the steps hold a weight that is too small to be coded."""
    values = noise(*shape)
    values[np.random.default_rng(1).random(shape) < 0.008] *= 1e-7
    return values


def store(values, *, compact, gated=False):
    """[groups, in, columns] -> the matrix, and the share of its room in use. The rest is overwritten."""
    groups, inputs, columns = values.shape
    outputs = columns // (1 + gated)
    layout = MatrixLayout(
        inputs, outputs, BFLOAT16, groups, gated, native.library().panel_width, None, compact
    )
    storage = np.zeros(layout.shape, BFLOAT16)
    for group in range(groups):
        for column in range(0, columns, outputs):
            layout.write(storage, values[group, :, column : column + outputs], group, column)
    used = layout.finish(storage)
    storage.reshape(-1).view(np.uint8)[used:] = 0xFF
    return Matrix(to_tensor(storage), layout), used / storage.nbytes


def both(values, gated=False):
    return [store(values, compact=compact, gated=gated)[0] for compact in (True, False)]


def assert_same_products(x, matrices):
    found, wanted = (dense.linear(to_tensor(x), matrix).numpy() for matrix in matrices)
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("rows", [*range(1, 28), 133])
def test_every_tile_height(rows):
    assert_same_products(noise(rows, 788), both(awkward(1, 788, 215)))


@pytest.mark.parametrize("rows", [1, 2, 8, 15, 30])
@pytest.mark.parametrize("size", [(4, 1), (252, 17), (256, 64), (260, 97), (6848, 33), (64, 4304)])
@pytest.mark.parametrize(("groups", "gated"), [(1, False), (3, True)])
def test_sizes(rows, size, groups, gated):
    native.set_threads(3)
    inputs, outputs = size
    assert_same_products(noise(rows, groups * inputs), both(awkward(groups, inputs, outputs << gated), gated))


def test_int16_products_are_the_same_too():
    x, (compact, plain) = to_tensor(noise(200, 400)), both(awkward(1, 400, 391))
    with native.int16_gemm():
        np.testing.assert_array_equal(dense.linear(x, compact).numpy(), dense.linear(x, plain).numpy())


@pytest.mark.parametrize("tokens", [1, 9, 97])
def test_experts(tokens):
    x, routed = to_tensor(noise(tokens, 80)), moe.route(to_tensor(noise(tokens, 7)), None, moe.Routing(3))
    pairs = zip(both(awkward(7, 80, 88), gated=True), both(awkward(7, 44, 80)), strict=True)
    np.testing.assert_array_equal(*(moe.experts(x, *routed, *pair, None).numpy() for pair in pairs))


@pytest.mark.parametrize("span", [1, 2048, 2049, 2100, 0x7F80])
def test_every_finite_value_comes_back(span):
    """Each group is one panel, whose magnitudes are `span` neighbouring ones: a code reaches 2,048."""
    width, random = native.library().panel_width, np.random.default_rng(span)
    starts = np.unique(np.minimum(np.arange(0, 0x7F80, max(span, 999)), 0x7F80 - span))
    depth = 4 * (span // width // 2 + 1)
    codes = np.resize(np.concatenate([np.arange(span), np.arange(span) | 0x8000]), depth * width)
    bits = np.stack([random.permutation(codes) + start for start in starts])
    values = bits.astype(np.uint16).view(BFLOAT16).reshape(-1, depth, width)
    matrix, used = store(values, compact=True)
    out = dense.linear(to_tensor(np.tile(np.eye(depth, dtype=FLOAT32), len(starts))), matrix).numpy()
    np.testing.assert_array_equal(out, np.hstack(values.astype(FLOAT32)))
    freed = round((1 - used) * 2 * int(matrix.tensor.size))
    assert (freed == values.nbytes // 4) == (span <= 2048)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 3e38, 0])
@pytest.mark.parametrize("rows", [1, 8, 30])
def test_an_odd_weight_reaches_its_own_column_alone(odd, rows):
    values = noise(1, 64, 40)
    values[0, 7, 5] = odd
    assert_same_products(noise(rows, 64), both(values))


def test_heavy_tailed_weights_take_three_quarters():
    values = 0.02 * np.random.default_rng(0).standard_t(4, (1, 1280, 256))
    assert 0.75 < store(values, compact=True)[1] < 0.77


@pytest.mark.parametrize(
    ("inputs", "outputs", "complaint"),
    [(42, 8, "cannot be compact"), (44, 8, "has shape"), (40, 80, "has shape")],
)
def test_the_binding_refuses_other_sizes(inputs, outputs, complaint):
    matrix, _ = store(noise(1, 40, 8), compact=True)
    wrong = Matrix(matrix.tensor, replace(matrix.layout, in_features=inputs, out_features=outputs))
    with pytest.raises(OSError, match=complaint):
        dense.linear(to_tensor(noise(2, inputs)), wrong)
