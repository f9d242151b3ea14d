"""The comparison of each kernel with its reference on a GPU's first use."""

import hashlib
import json
import shutil

import pytest

from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.ops import native, trust
from fastdeploy_vl.ops.selfcheck import SelfCheck
from tests.cuda.emulation import GPU, OPS

ALL_AGREE = {"add_norm": True, "rotate_qk": True}
CUDA_ERRORS = {  # by the emulator's control that causes each
    "device_error": "CUDA driver version is insufficient for CUDA runtime version",
    "code_error": "no kernel image is available for execution on the device",
}


@pytest.fixture
def vet(gpu, tmp_path, monkeypatch):
    """As a new process would, with the verdicts kept in a folder of the test's own."""
    monkeypatch.setattr(gpu.library, "path", tmp_path / "ops.so")

    def vet(model="Emulator", **options):
        gpu.library.trusted.clear()
        gpu.ran.clear()
        return trust.vet_with(gpu.library, GPU, "cpu", model, **options)

    return vet


@pytest.fixture
def two_ops(monkeypatch):
    cases = trust.cases
    monkeypatch.setattr(trust, "cases", lambda check: {op: cases(check)[op] for op in ALL_AGREE})


@pytest.fixture
def spoil_norm(gpu):
    """Passes the norm's first output through a function."""
    with pytest.MonkeyPatch.context() as patch:
        call = native.call

        def spoil_norm(change):
            def spoilt(name, *arguments):
                first, *others = call(name, *arguments)
                return [change(first) if name == "add_norm" else first, *others]

            patch.setattr(native, "call", spoilt)

        yield spoil_norm


def test_good_kernels_are_cleared_once(gpu, vet, caplog):
    assert vet() == dict.fromkeys(OPS, True)
    assert set(+gpu.ran) == OPS
    assert vet() == dict.fromkeys(OPS, True)
    assert not gpu.ran
    assert gpu.library.trusted == {GPU: OPS}
    assert not caplog.messages


def test_no_kernel_runs_before_the_comparison(gpu):
    gpu.library.trusted.clear()
    assert SelfCheck(dtype=BFLOAT16).add_norm() == 0
    assert not gpu.ran


@pytest.mark.usefixtures("two_ops")
class TestVerdicts:
    @pytest.mark.parametrize("factor", [1.03, float("nan"), float("inf")])
    @pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
    def test_a_wrong_kernel_is_reported_and_replaced(self, gpu, vet, spoil_norm, caplog, dtype, factor):
        def scale(out):
            wrong = (out.astype("float32") * factor).astype(out.dtype)
            return wrong if str(out.dtype) == f"paddle.{dtype}" else out

        spoil_norm(scale)
        for _ in ("compared", "remembered"):
            caplog.clear()
            assert vet() == ALL_AGREE | {"add_norm": False}
            assert "which run instead: add_norm." in caplog.text
        check = SelfCheck(dtype=dtype)
        assert check.add_norm() == 0
        assert check.rotate_qk() <= check.tolerance
        assert gpu.ran == {"rotate_qk": 1}

    def test_they_are_renewed_on_request_and_for_another_model(self, vet, spoil_norm):
        spoil_norm(lambda out: out.astype("float32").flip(0).astype(out.dtype))
        assert not vet()["add_norm"]
        spoil_norm(lambda out: out)
        assert vet("Another") == ALL_AGREE
        assert not vet()["add_norm"]
        assert vet(again=True) == vet() == ALL_AGREE

    def test_a_kernel_that_faults_is_left_out_from_the_next_start(self, gpu, vet):
        gpu.controls.refused_launch = 1
        with pytest.raises(FastDeployVLError, match="the add_norm kernel failed"):
            vet()
        assert not gpu.library.trusted[GPU]
        assert vet() == ALL_AGREE | {"add_norm": False}

    @pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
    def test_an_interruption_condemns_nothing(self, vet, spoil_norm, interruption):
        def interrupt(_):
            raise interruption

        spoil_norm(interrupt)
        with pytest.raises(interruption):
            vet()
        spoil_norm(lambda out: out)
        assert vet() == ALL_AGREE

    @pytest.mark.parametrize(("control", "cause"), CUDA_ERRORS.items())
    def test_a_gpu_that_runs_no_kernel_is_named_and_gets_no_verdict(
        self, gpu, vet, tmp_path, caplog, control, cause
    ):
        setattr(gpu.controls, control, cause.encode())
        assert vet() == {}
        assert SelfCheck(dtype=BFLOAT16).add_norm() == 0  # The reference answers.
        explanation, announcement = caplog.messages
        assert cause in explanation
        assert "CUDA_HOME" in explanation
        assert cause in announcement
        assert not list(tmp_path.glob("*.json"))

        setattr(gpu.controls, control, None)
        assert vet() == ALL_AGREE

    def test_good_verdicts_do_not_count_under_an_older_driver(self, gpu, vet):
        assert vet() == ALL_AGREE
        gpu.controls.device_error = CUDA_ERRORS["device_error"].encode()
        assert vet() == {}
        assert not native.library().trusted.get(GPU)

    def test_a_gpu_too_full_to_be_used_is_named_and_gets_no_verdict(self, gpu, vet):
        gpu.controls.device_error = b"out of memory"
        with pytest.raises(FastDeployVLError, match="not enough memory to check the kernels on gpu:0"):
            vet()
        gpu.controls.device_error = None
        assert vet() == ALL_AGREE

    @pytest.mark.parametrize(
        "shortage",
        [
            MemoryError(),
            OSError("ResourceExhaustedError: Out of memory error on GPU 0."),
            OSError("a CUDA launch failed: out of memory"),
        ],
        ids=["Python", "Paddle", "CUDA"],
    )
    def test_a_lack_of_memory_condemns_nothing(self, vet, spoil_norm, shortage):
        def run_short(_):
            raise shortage

        spoil_norm(run_short)
        with pytest.raises(FastDeployVLError, match="not enough memory to check the kernels on gpu:0"):
            vet()
        spoil_norm(lambda out: out)
        assert vet() == ALL_AGREE

    def test_those_of_an_earlier_release_are_not_believed(self, vet, tmp_path):
        """It condemned kernels for an old driver or a full GPU."""
        record = tmp_path / f"ops.{hashlib.sha256(b'Emulator').hexdigest()[:8]}.json"
        record.write_text(json.dumps(dict.fromkeys(ALL_AGREE, False)))
        assert vet() == ALL_AGREE

    def test_a_kernel_that_declines_is_never_cleared(self, vet, spoil_norm):
        def decline(_):
            raise OSError("the kernel does not take these types or shapes")

        spoil_norm(decline)
        for _ in range(3):
            assert not vet(again=True)["add_norm"]

    @pytest.mark.parametrize("content", [b"", b"[]", b"\xff", b'{"add_norm": tr'])
    def test_a_damaged_record_is_made_again(self, gpu, vet, tmp_path, content):
        vet()
        (record,) = tmp_path.glob("*.json")
        record.write_bytes(content)
        assert vet() == ALL_AGREE
        assert set(gpu.ran) == set(ALL_AGREE)

    def test_without_a_place_for_them_every_start_compares(self, gpu, vet, tmp_path):
        shutil.rmtree(tmp_path)
        assert vet() == vet() == ALL_AGREE
        assert set(gpu.ran) == set(ALL_AGREE)
