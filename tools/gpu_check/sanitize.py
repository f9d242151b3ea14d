"""Runs the small comparisons under compute-sanitizer."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.gpu_check.build import ROOT, find_cuda_tool

_TOOLS = {"memcheck": ["--padding=4096"], "racecheck": []}
_OPTIONS = [
    "--error-exitcode=1",
    "--launch-timeout=0",  # importing torch can take longer than it would wait
    "--report-api-errors=no",  # torch provokes some as it probes the driver; `Launch` checks ours
    "--print-limit=5",
    "--show-backtrace=device",
]
_CLEAN = re.compile(r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards")
_SECONDS = 180


def sanitize(library: Path, seed: int) -> bool:
    with ThreadPoolExecutor(len(_TOOLS)) as pool:
        reports = list(pool.map(lambda tool: _run(tool, library, seed), _TOOLS))
    for tool, report in zip(_TOOLS, reports, strict=True):
        print(f"{tool}: {'clean' if report is None else report}", flush=True)
    return all(report is None for report in reports)


def _run(tool: str, library: Path, seed: int) -> str | None:
    """What went wrong, if anything."""
    sanitizer = [str(find_cuda_tool("compute-sanitizer")), "--tool", tool, *_TOOLS[tool], *_OPTIONS]
    script = ["-m", "tools.gpu_check", "--sanitized", "--library", str(library), "--seed", str(seed)]
    with subprocess.Popen(
        [*sanitizer, sys.executable, *script],
        cwd=ROOT,
        # Torch's allocator would hide an overrun inside one of its large blocks.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "4"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that the sanitizer's child can be ended with it
    ) as process:
        try:
            output, _ = process.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"FAILED to finish in {_SECONDS} s\n{process.communicate()[0]}"
    if process.returncode == 0 and _CLEAN.search(output):
        return None
    return f"FAILED (exit status {process.returncode})\n{output}"
