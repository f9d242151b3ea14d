"""Data that lies more than 2**32 elements into a cache or the experts' weights, in sparse files."""

import math

import numpy as np
import pytest

from fastdeploy_vl.core.arrays import to_array, to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32
from fastdeploy_vl.ops import moe, native
from fastdeploy_vl.ops.matrix import Matrix, MatrixLayout
from fastdeploy_vl.ops.selfcheck import SelfCheck, deviation


def after_a_gap(array, gap, path):
    """`gap` untouched rows, then `array`."""
    far = np.memmap(path, np.uint16, "w+", shape=(gap + len(array), *array.shape[1:])).view(array.dtype)
    path.unlink()
    far[gap:] = array
    assert far[:gap].size >= 2**32
    return far


@pytest.mark.parametrize("op", ["rope_cache", "paged_attention", "mla_rope_cache", "mla_attention"])
def test_far_blocks(gpu, op, tmp_path):
    call = native.call

    def call_with_far_blocks(name, *arguments):
        moved = list(arguments)
        caches = {i: to_array(value) for i, value in enumerate(moved) if getattr(value, "ndim", 0) == 4}
        gap = math.ceil(2**32 / next(iter(caches.values()))[0].size)
        far = {index: after_a_gap(cache, gap, tmp_path / "cache") for index, cache in caches.items()}
        for index, value in enumerate(arguments):
            if index in far:
                moved[index] = to_tensor(far[index])
            elif isinstance(value, list):
                moved[index] = [*value[:-1], value[-1] + gap]
        outputs = call(name, *moved)
        for index, cache in far.items():
            to_tensor(cache[gap:].copy())._share_buffer_to(arguments[index])
        return outputs

    check = SelfCheck(dtype=BFLOAT16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "call", call_with_far_blocks)
        assert getattr(check, op)([(70, 1), (60, 9)]) <= check.tolerance
    assert gpu.ran == {op: 1}


@pytest.mark.parametrize("tokens", [1, 3])
def test_far_experts(gpu, tokens, tmp_path):
    hidden, inner, last = 4096, 4160, 255
    noise = np.random.default_rng(0).standard_normal(100_003, FLOAT32)
    near, far = [], []
    for layout in MatrixLayout(hidden, inner, BFLOAT16, gated=True), MatrixLayout(inner, hidden, BFLOAT16):
        values = np.resize((noise / 64).astype(BFLOAT16), layout.shape)
        near.append(Matrix(to_tensor(values.astype(FLOAT32)), layout))
        far.append(Matrix(to_tensor(after_a_gap(values, last, tmp_path / "weights")), layout))
    x = to_tensor(np.resize(noise[::-1].astype(BFLOAT16), (tokens, hidden)))
    ids, weights = to_tensor(np.zeros((tokens, 1), np.int32)), to_tensor(np.ones((tokens, 1), FLOAT32))

    result = moe.experts(x, ids + last, weights, *far, None)

    expected = moe.experts_reference(x.astype("float32"), ids, weights, *near, None).astype(x.dtype)
    assert deviation(result, expected) <= SelfCheck(dtype=BFLOAT16).tolerance
    assert gpu.ran == {"moe_experts": 1}
