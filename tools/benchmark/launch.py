"""Starts an engine's process, offline and on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tools.benchmark.job import LOOPBACK, Job

_ROOT = Path(__file__).parents[2]


def environment(job: Job) -> dict[str, str]:
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": str(job.threads),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }
    if job.engine == "vllm":
        # Its CPU build expects Intel's OpenMP, which it installs, and tcmalloc to be preloaded.
        libraries = [os.environ.get("TCMALLOC"), *Path(job.program).parents[1].glob("lib/libiomp5.so")]
        variables |= {
            "LD_PRELOAD": ":".join(map(str, filter(None, [*libraries, os.environ.get("LD_PRELOAD")]))),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": LOOPBACK,
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }
    return variables


def run(job: Job) -> dict[str, Any]:
    """The engine's figures, or the end of its output as `error`."""
    python = sys.executable if job.engine == "llama.cpp" else job.program
    with tempfile.TemporaryDirectory() as folder:
        result, log = Path(folder, "result.json"), Path(folder, "log")
        arguments = [json.dumps(asdict(job)), str(time.time()), str(result)]
        command = [python, "-m", "tools.benchmark.worker", *arguments]
        with (
            log.open("wb") as output,
            subprocess.Popen(command, env=environment(job), stdout=output, stderr=output) as process,
        ):
            try:
                process.wait()
            finally:
                process.terminate()
        if result.exists():
            return dict(json.loads(result.read_text()))
        tail = log.read_text(errors="replace").splitlines()[-12:]
        return {"error": "\n".join([*tail, f"exit status {process.returncode}"])}
