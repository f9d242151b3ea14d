import sys
from dataclasses import replace

import numpy as np
import pytest
from paddle import nn
from safetensors.numpy import save_file

from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.core.arrays import HUGE_PAGE, aligned_zeros, release_pages, to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from fastdeploy_vl.layers import loading
from fastdeploy_vl.layers.dense import Linear
from fastdeploy_vl.layers.loading import load_weights, weight_bytes
from fastdeploy_vl.layers.placement import Placement, choose_placement
from fastdeploy_vl.layers.weights import MatrixWeight
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops import builder, native
from tests.support import checkpoint_of


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("dtypes", "kept"),
    [([dtype] * 3, dtype) for dtype in (BFLOAT16, FLOAT16, FLOAT32)]
    + [([BFLOAT16, FLOAT16, BFLOAT16], FLOAT32)],
    ids=str,
)
def test_fused_parts_of_any_width_are_transposed_into_place(tmp_path, dtypes, kept, packed):
    random = np.random.default_rng(0)
    widths = {"q": 37, "k": 5, "v": 70}
    stored = {}
    for (name, width), dtype in zip(widths.items(), dtypes, strict=True):
        stored[f"{name}.weight"] = random.standard_normal((width, 19)).astype(dtype)
        stored[f"{name}.bias"] = random.standard_normal(width).astype(dtype)
    save_file(stored, tmp_path / "model.safetensors")
    tensors = list_tensors(tmp_path)
    placement = choose_placement("cpu", "auto", tensors) if packed else Placement(stored=tensors)

    layer = Linear(placement, 19, widths, bias=True)
    assert weight_bytes(layer) > 0
    assert not any(parameter._is_initialized() for parameter in layer.parameters())
    load_weights(layer, tensors)

    expected = np.hstack(
        [stored[f"{n}.weight"].astype(FLOAT32).T + stored[f"{n}.bias"].astype(FLOAT32) for n in widths]
    )
    np.testing.assert_array_equal(layer(to_tensor(np.eye(19, dtype=FLOAT32))).numpy(), expected)
    assert layer.weight.layout.dtype == kept


@pytest.mark.parametrize(("inputs", "compact"), [(20, True), (19, False)])
def test_fused_parts_are_compacted_where_their_size_allows(tmp_path, inputs, compact):
    random, widths = np.random.default_rng(0), {"q": 37, "k": 5, "v": 70}
    stored = {f"{n}.weight": random.standard_normal((widths[n], inputs)).astype(BFLOAT16) for n in widths}
    save_file(stored, tmp_path / "model.safetensors")
    tensors = list_tensors(tmp_path)
    layer = Linear(
        replace(choose_placement("cpu", "auto", tensors), compact=True), inputs, widths, bias=False
    )
    load_weights(layer, tensors)

    expected = np.vstack(list(stored.values())).T.astype(FLOAT32)
    np.testing.assert_array_equal(layer(to_tensor(np.eye(inputs, dtype=FLOAT32))).numpy(), expected)
    assert layer.weight.layout.compact == compact


def test_each_compact_matrix_begins_where_the_last_one_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_CPU_THREADS", 1)
    random, names = np.random.default_rng(0), ["a", "b", "c"]
    stored = {f"{name}.weight": random.standard_normal((70, 512)).astype(BFLOAT16) for name in names}
    save_file(stored, tmp_path / "model.safetensors")
    tensors = list_tensors(tmp_path)
    placement = replace(choose_placement("cpu", "auto", tensors), compact=True)
    layers = nn.LayerList([Linear(placement, 512, {name: 70}, bias=False) for name in names])
    load_weights(layers, tensors)

    identity = to_tensor(np.eye(512, dtype=FLOAT32))
    for layer, values in zip(layers, stored.values(), strict=True):
        np.testing.assert_array_equal(layer(identity).numpy(), values.T.astype(FLOAT32))
    starts = [parameter.data_ptr() for parameter in layers.parameters()]
    assert max(np.diff(starts)) < 0.9 * weight_bytes(layers[0])


def test_memory_that_is_taken_back_is_offered_aligned_and_zeroed():
    arena = loading._Arena()
    first = arena.offer(1000)
    first[:] = 7
    arena.keep(700)
    second = arena.offer(1000)
    assert second.ctypes.data - first.ctypes.data == 704
    assert not second.any()
    assert (first[:700] == 7).all()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, released pages may keep their contents")
@pytest.mark.parametrize(
    ("start", "end", "released"),
    [(0, 0, []), (1, HUGE_PAGE, []), (0, HUGE_PAGE, [0]), (1, 4 * HUGE_PAGE - 1, [1, 2])],
)
def test_only_whole_unused_pages_are_released(start, end, released):
    memory = aligned_zeros(4 * HUGE_PAGE, HUGE_PAGE)
    memory[:] = 1
    release_pages(memory[start:end])
    assert memory.reshape(4, -1).mean(1).tolist() == [page not in released for page in range(4)]


def test_the_decoder_and_the_head_are_compact_and_the_tower_is_not():
    family = open_family(checkpoint_of("deepseek-vl2-mha"))
    model = EmbeddedModel(family, choose_placement("cpu", "auto", family.tensors()))

    def compact(part):
        return {layer.layout.compact for layer in part.sublayers() if isinstance(layer, MatrixWeight)}

    assert (
        compact(model.decoder)
        == compact(model.head)
        == {builder.has_fast_int16(native.library().instruction_set)}
    )
    assert compact(model.image_encoder) == {False}
