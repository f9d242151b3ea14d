"""Measures this machine's peak memory bandwidth and FLOPS."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

_FLAGS = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]


def ceilings(threads: int) -> dict[str, float]:
    """Returns both ceilings. If the probe cannot be built or run, it warns and returns none."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "ceilings")
        try:
            subprocess.run([*compiler, *_FLAGS, Path(__file__).with_suffix(".cc"), "-o", probe], check=True)
            output = subprocess.check_output([probe, str(threads)])
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"the ceilings were not measured: {error}", file=sys.stderr)
            return {}
    gb_per_s, gflops = map(float, output.split())
    return {"ceiling_gb_s": gb_per_s, "ceiling_gflops": gflops}
