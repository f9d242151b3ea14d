"""The tool on the emulator. It needs torch, and must do without Paddle: `make test-gpu-check`."""

import json
import subprocess
import sys

import pytest

from tests.gpu_check import faults
from tools.gpu_check import header, summary
from tools.gpu_check.isolation import NOT_RUN, Part, outcomes


def command(run, file, *arguments):
    options = "--emulate", "--library", run.library, "--json", file, *arguments
    ended = subprocess.run(
        [sys.executable, "-m", "tools.gpu_check", *options], capture_output=True, text=True
    )
    return ended, json.loads(file.read_text())["results"]


def test_every_part_passes_and_the_summary_fits_a_screen(run, tmp_path):
    ended, results = command(run, tmp_path / "results.json", "--seconds=900")
    print(ended.stdout)
    assert (ended.returncode, [result for result in results if result["fault"]]) == (0, []), ended.stderr
    assert len(lines := (ended.stdout + ended.stderr).splitlines()) <= 40
    assert max(map(len, lines)) <= 130
    parts = "compare", "models", "pipeline", "time", "sanitize"
    by_part = {part: [r for r in results if r["part"] == part] for part in parts}
    assert [len(by_part[part]) for part in ("models", "pipeline", "sanitize")] == [12, 2, 2]
    for part in ("compare", "time"):
        assert {result["case"].split(",")[0] for result in by_part[part]} == set(header.ARGUMENTS)
    for result in by_part["models"]:
        assert len(result["errors"]) == 4
        assert result["mean_error"] > 0  # or the kernels were compared with themselves
        assert all(bool(rate["torch"]) == ("plain" in result["case"]) for rate in result["decoding"])


def test_cases_that_the_time_leaves_out_fail_the_run(run, tmp_path):
    ended, results = command(run, tmp_path / "results.json", "--only=compare", "--case=embed", "--seconds=0")
    assert (ended.returncode, [result["fault"] for result in results]) == (1, [NOT_RUN] * 2)


def test_a_crash_costs_only_its_own_case(run):
    found = dict(outcomes(Part(faults.unruly, 5), run, list(faults.unruly(run)), 100))
    assert [outcome.fault for outcome in found.values()] == [
        "",
        "crashed with SIGSEGV",
        "crashed with exit status 3",
        "ZeroDivisionError: division by zero",
        "hung for 5 s",
        "off",
        "",
    ]


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        ("_stale_lengths", "NaN"),  # which unwritten slots of the cache hold
        ("_stale_positions", "replayed at other lengths: logprobs differ"),
        ("_swapped_rows", "chunked: logprobs differ"),
        ("_no_graph", "cannot be replayed"),
        ("_another_device", "tensors from elsewhere"),
    ],
)
def test_a_fault_in_a_model_is_found(run, plant, symptom):
    [(_, outcome)] = outcomes(Part(faults.spoilt_models, 200), run, [plant], 200)
    assert symptom in outcome.fault


def test_tf32_cannot_fail_the_self_check(run):
    [(_, outcome)] = outcomes(Part(faults.self_check, 200), run, ["TF32"], 200)
    assert outcome.figures["square"] == [[1]]
    assert set(outcome.figures["verdicts"].values()) == {True}


def test_a_summary_stays_short_when_everything_fails():
    results = [{"case": f"op {n % 13}, {'x' * 200}", "fault": "long\n" * 99} for n in range(900)]
    assert len("\n".join(summary.lines("compare", results, 1)).splitlines()) == 5
