"""What happens when a kernel does not take a call, or cannot be launched."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from fastdeploy_vl.core.quantization import WORD
from fastdeploy_vl.ops import dense, trust
from fastdeploy_vl.ops.matrix import Matrix, MatrixLayout
from fastdeploy_vl.ops.moe import Routing
from fastdeploy_vl.ops.selfcheck import SelfCheck
from tests.cuda.emulation import OPS

UNSUPPORTED = [
    *(
        (op, FLOAT32, {})
        for op in sorted(
            OPS
            - {"embed", "linear", "moe_route", "moe_experts", "sample", "adapted_linear", "adapted_experts"}
        )
    ),
    ("embed", FLOAT32, {"dtype": FLOAT32}),
    ("embed", BFLOAT16, {"width": 97}),
    ("shared_key_attention", BFLOAT16, {"sizes": (128, 72, 128)}),
    ("shared_key_attention", BFLOAT16, {"sizes": (128, 104, 64)}),
    ("shared_key_attention", BFLOAT16, {"sizes": (64, 64, 136)}),
    ("shared_key_attention", BFLOAT16, {"sizes": (20, 12, 16)}),
    ("add_norm", BFLOAT16, {"width": 97}),
    ("add_norm", BFLOAT16, {"width": 8200}),
    ("varlen_attention", BFLOAT16, {"head_dim": 20}),
    ("varlen_attention", BFLOAT16, {"head_dim": 160}),
    ("rotate_qk", BFLOAT16, {"head_dim": 6}),
    ("rope_cache", BFLOAT16, {"head_dim": 6}),
    ("rope_cache", BFLOAT16, {"dtype": FLOAT16}),
    ("paged_attention", BFLOAT16, {"head_dim": 160}),
    ("paged_attention", BFLOAT16, {"dtype": FLOAT16}),
    ("mla_rope_cache", BFLOAT16, {"rank": 81}),
    ("mla_attention", BFLOAT16, {"rank": 160, "rope_dim": 32}),
    ("mla_attention", BFLOAT16, {"dtype": FLOAT16}),
    ("moe_route", BFLOAT16, {"experts": 264, "routing": Routing(6)}),
]


@pytest.mark.parametrize(("op", "dtype", "options"), UNSUPPORTED, ids=str)
def test_the_reference_takes_over_with_one_warning(gpu, caplog, op, dtype, options):
    run = partial(getattr(SelfCheck(dtype=dtype), op), **options)
    assert [run(), run()] == [0, 0]
    assert gpu.controls.launches == 0
    (warning,) = caplog.messages
    assert warning.startswith(f"{op} runs on Paddle's built-in operators")


@pytest.mark.parametrize(
    "options", [{"hidden": 20}, {"inner": 20}, {"experts": 257}, {"dtype": FLOAT16}], ids=str
)
def test_the_experts_reference_takes_over(gpu, caplog, monkeypatch, options):
    """Paddle's CPU has no 16-bit matmul, so the reference only records that it was called."""
    calls = []
    monkeypatch.setattr("fastdeploy_vl.ops.moe.experts_reference", lambda x, *_: calls.append(x.dtype) or x)
    SelfCheck(dtype=BFLOAT16).moe_experts(**options)
    assert len(calls) == 2
    assert gpu.controls.launches == 0
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("dtype", "layout", "warnings"),
    [
        (FLOAT32, MatrixLayout(32, 8, WORD, bits=4), 1),
        (BFLOAT16, MatrixLayout(36, 8, WORD, bits=4), 1),
        (BFLOAT16, MatrixLayout(36, 8, BFLOAT16), 0),  # cuBLAS is meant to have these
        (BFLOAT16, MatrixLayout(32, 8, BFLOAT16), 0),
    ],
    ids=str,
)
def test_the_linear_reference_takes_over(gpu, caplog, monkeypatch, dtype, layout, warnings):
    monkeypatch.setattr(dense, "linear_reference", lambda *_: "the reference")
    x = to_tensor(np.zeros((3 if layout.in_features == 36 else 65, layout.in_features), dtype))
    weight = Matrix(to_tensor(np.zeros(layout.shape, layout.dtype)), layout)
    assert [dense.linear(x, weight) for _ in range(2)] == ["the reference"] * 2
    assert gpu.controls.launches == 0
    assert len(caplog.messages) == warnings


@pytest.mark.parametrize("rows", [64, 65, 300])
def test_a_gated_layer_stays_fused_for_any_number_of_rows(gpu, monkeypatch, rows):
    """Unfused, it would hold six times its output, and the memory plan reserves room for two."""
    monkeypatch.setattr(dense, "linear_reference", lambda *_: pytest.fail("it ran unfused"))
    layout = MatrixLayout(32, 8, BFLOAT16, gated=True)
    weight = Matrix(to_tensor(np.zeros(layout.shape, BFLOAT16)), layout)
    dense.linear(to_tensor(np.zeros((rows, 32), BFLOAT16)), weight, activation=dense.Activation.SILU)
    assert gpu.ran == {"linear": 1}


def test_a_declined_shape_leaves_the_others_on_the_kernel(gpu):
    check = SelfCheck(dtype=BFLOAT16)
    for head_dim in (160, 64):
        assert check.varlen_attention(head_dim=head_dim) <= check.tolerance
    assert gpu.ran == {"varlen_attention": 1}


@pytest.mark.parametrize("op", sorted(OPS))
def test_every_failed_launch_is_an_error(gpu, op):
    for case in trust.cases(SelfCheck(dtype=BFLOAT16))[op][:2]:
        gpu.controls.launches = gpu.controls.refused_launch = 0
        case()
        assert gpu.controls.launches
        for launch in range(gpu.controls.launches):
            gpu.controls.launches, gpu.controls.refused_launch = 0, launch + 1
            with pytest.raises(OSError, match="a CUDA launch failed: refused on request"):
                case()


def test_a_new_thread_launches_on_the_tensors_device(gpu):
    gpu.controls.device, check = 1, SelfCheck(dtype=BFLOAT16)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(check.add_norm).result() <= check.tolerance
    assert gpu.ran == {"add_norm": 1}
