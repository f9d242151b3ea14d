"""Whole servers: each family under default flags, two ranks, real weights, and `doctor`."""

import os
import re
import subprocess
import sys

import psutil
import pytest

from fastdeploy_vl.plugin.summary import WorkerSummary
from tests.in_fastdeploy.messages import data_url
from tests.in_fastdeploy.serving import serving
from tests.support import IMAGES, REAL_SMOLVLM, SMALL, cases_of, chat_cases, checkpoint_of

pytestmark = pytest.mark.slow
CHECKS = ["text", "image", "batch", "prefix hit", "schema"]


@pytest.mark.parametrize("fixture", SMALL)
def test_each_fixture_under_default_flags(fixture, tmp_path):
    with serving(checkpoint_of(fixture), tmp_path) as server:
        for name in ("text", "two_images"):
            server.assert_recorded(chat_cases(fixture)[name])


def test_two_ranks(tmp_path):
    fixture = "deepseek-vl2-mla"
    variables = {"CUDA_VISIBLE_DEVICES": "0,1", "PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    with serving(checkpoint_of(fixture), tmp_path, "--tensor-parallel-size=2", **variables) as server:
        assert WorkerSummary.read(tmp_path).ranks == 2
        for name in ("text", "two_images"):
            server.assert_recorded(chat_cases(fixture)[name])
        assert re.fullmatch("[a-z]{9}", server.text(chat_cases(fixture)["text"], guided_regex="[a-z]{9}"))


@pytest.mark.download
def test_the_real_smolvlm_reads_an_invoice(tmp_path):
    case = cases_of("smolvlm-256m")["page_default"]
    with serving(REAL_SMOLVLM, tmp_path) as server:
        server.assert_recorded(case)
        small = cases_of("smolvlm-256m")["page"]
        server.assert_recorded(small, mm_processor_kwargs=small["processor_kwargs"])
        assert server.streamed(small, mm_processor_kwargs=small["processor_kwargs"]) == small["text"]
        upload = {"file": data_url((IMAGES / "page.png").read_bytes())}
        server.http.timeout = 600
        markdown = server.http.post("/v1/documents", json=upload).json()["markdown"]
    for printed in ("INVOICE 2041", "Harbour Supply Ltd", "86.00", "12.50", "98.50"):
        assert printed in markdown


def doctor(fixture, folder, *flags, **variables):
    """Its exit status, its report, and each check's verdict."""
    command = [sys.executable, "-m", "fastdeploy_vl", "doctor", checkpoint_of(fixture), "--engine=fastdeploy"]
    variables = os.environ | variables | {"TMPDIR": str(folder)}
    run = subprocess.run([*command, *flags], env=variables, capture_output=True, text=True)
    print(run.stdout, run.stderr)
    assert not [
        p
        for p in psutil.process_iter(["environ"])
        if str(folder) in (p.info["environ"] or {}).get("FD_LOG_DIR", "")
    ]
    return run.returncode, run.stdout, dict(re.findall(r"^  (\w+(?: hit)?) +(ok|WRONG)", run.stdout, re.M))


def test_doctor_passes_a_sound_server(tmp_path):
    status, report, verdicts = doctor(
        "deepseek-vl2-mla", tmp_path, "--max-num-seqs", "4", "--api-key", "hush"
    )
    assert (status, verdicts) == (0, dict.fromkeys(CHECKS, "ok"))
    assert "--max-num-seqs 4" in report
    assert "hush" not in report
    assert len(report.splitlines()) < 15


def test_doctor_finds_a_wrong_kernel(tmp_path):
    status, report, verdicts = doctor("paddleocr-vl", tmp_path, STAND_IN_BROKEN="fused_neox_rope_embedding")
    assert status == 1
    assert verdicts == {"text": "ok", "image": "WRONG", "batch": "WRONG", "schema": "ok"}
    assert "its logs are in" in report


def test_doctor_says_why_a_server_did_not_start(tmp_path):
    status, report, verdicts = doctor("smolvlm", tmp_path, "--block-size=32")
    assert (status, verdicts) == (1, {})
    assert "needs --block-size 64" in report
