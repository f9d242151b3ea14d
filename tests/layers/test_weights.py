import numpy as np
import pytest
from safetensors.numpy import save_file

from fastdeploy_vl.arrays import to_tensor
from fastdeploy_vl.checkpoint.tensors import list_tensors
from fastdeploy_vl.dtypes import BFLOAT16, FLOAT16, FLOAT32
from fastdeploy_vl.layers.dense import Linear
from fastdeploy_vl.layers.loading import load_weights, weight_bytes
from fastdeploy_vl.layers.placement import Placement, choose_placement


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
