"""What this machine can read and compute at best."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

_FLAGS = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]


def ceilings(threads: int) -> dict[str, float]:
    """Empty, with a warning, if the probe cannot be built or run."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "ceilings")
        try:
            subprocess.run([*compiler, *_FLAGS, Path(__file__).with_suffix(".cc"), "-o", probe], check=True)
            read, compute = map(float, subprocess.check_output([probe, str(threads)]).split())
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"the ceilings were not measured: {error}", file=sys.stderr)
            return {}
    return {"ceiling_gb_s": read, "ceiling_gflops": compute}
