"""The comparison of each kernel with its reference on a GPU's first use."""

import shutil

import pytest

from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.ops import native, trust
from fastdeploy_vl.ops.selfcheck import SelfCheck
from tests.cuda.emulation import GPU, OPS

ALL_AGREE = {"add_norm": True, "rotate_qk": True}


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

    def test_an_interruption_condemns_nothing(self, vet, spoil_norm):
        def interrupt(_):
            raise KeyboardInterrupt

        spoil_norm(interrupt)
        with pytest.raises(KeyboardInterrupt):
            vet()
        spoil_norm(lambda out: out)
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
