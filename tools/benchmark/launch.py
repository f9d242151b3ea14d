"""Starts an engine's process, offline and on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, cast

from tools.benchmark.job import LOOPBACK, Job
from tools.benchmark.turns import EngineFailedError

_ROOT = Path(__file__).parents[2]
_LOG_TAIL_LINES = 12  # of an engine that failed


def _join_paths(paths: list[Any]) -> str:
    """Joins the paths that are set, as a search path's variable takes them."""
    return os.pathsep.join(str(path) for path in paths if path)


def environment(job: Job) -> dict[str, str]:
    variables = os.environ | {
        "PYTHONPATH": _join_paths([_ROOT, os.environ.get("PYTHONPATH")]),
        "OMP_NUM_THREADS": str(job.threads),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }
    if job.engine == "vllm":
        # Its CPU build expects Intel's OpenMP, which it installs, and tcmalloc to be preloaded.
        libraries = [os.environ.get("TCMALLOC"), *Path(job.program).parents[1].glob("lib/libiomp5.so")]
        variables |= {
            "LD_PRELOAD": _join_paths([*libraries, os.environ.get("LD_PRELOAD")]),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": LOOPBACK,
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }
    return variables


class Process:
    """An engine's worker. It has loaded, or failed to, once it is constructed."""

    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        python = sys.executable if job.engine == "llama.cpp" else job.program
        command = [python, "-m", "tools.benchmark.worker", json.dumps(asdict(job)), str(time.time())]
        self._log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                env=environment(job),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        stack.enter_context(self._process)
        stack.callback(self._process.terminate)
        with contextlib.suppress(EngineFailedError):  # The next call raises it again.
            self.call("ready")

    def call(self, method: str, *arguments: Any) -> Any:
        requests = cast(IO[bytes], self._process.stdin)
        replies = cast(IO[bytes], self._process.stdout)
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps([method, *arguments]).encode() + b"\n")
            if line := replies.readline():
                return json.loads(line)
        status = self._process.wait()
        tail = self._log.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
        raise EngineFailedError("\n".join([*tail, f"exit status {status}"]))
