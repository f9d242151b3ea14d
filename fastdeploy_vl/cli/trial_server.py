"""Runs FastDeploy's server on loopback, for as long as a check needs it."""

import contextlib
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import httpx
import psutil

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.plugin.summary import worker_log

START_SECONDS = 1800
REPLY_SECONDS = 300
_POLL_SECONDS = 0.5  # A starting server is asked this often whether it is ready.
_PROBE_SECONDS = 5  # It has this long to answer that question.
_STOP_SECONDS = 5  # The processes have this long to end after each signal.
_ERROR_LINE = re.compile(r"(error|fastdeploy_vl|[\w.]*(Error|Exception)|.*: error): ")


@contextlib.contextmanager
def trial_server(
    model: str, flags: Sequence[str], environment: Mapping[str, str], logs: Path
) -> Iterator[httpx.Client]:
    """Starts the server, and yields a client for it.

    `flags` are those of `serve`. The address and an API key are ours, whatever the flags say.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    key = secrets.token_hex()
    command = [sys.executable, "-m", "fastdeploy_vl", "serve", model, *flags, "--engine=fastdeploy"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--api-key={key}"]
    with contextlib.ExitStack() as stack:
        # SIGTERM raises KeyboardInterrupt, as Ctrl-C does, so that the server is stopped too.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        output_log = stack.enter_context((logs / "output.log").open("w"))
        server = psutil.Popen(
            command,
            env={**environment, "FD_LOG_DIR": str(logs)},
            stdin=subprocess.DEVNULL,
            stdout=output_log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # FastDeploy ends its whole process group when it fails.
        )
        processes: set[psutil.Process] = {server}
        stack.callback(_stop, processes)
        client = httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {key}"},
            timeout=REPLY_SECONDS,
            trust_env=False,
        )
        stack.enter_context(client)
        deadline = time.monotonic() + START_SECONDS
        while not _is_ready(client):
            if server.poll() is not None or time.monotonic() > deadline:
                raise FastDeployVLError(f"the server did not start: {last_error(logs)}")
            processes |= _descendants(processes)  # They could not be found once their parent has died.
            time.sleep(_POLL_SECONDS)
        yield client


def last_error(logs: Path) -> str:
    """Returns the last line of the logs that names an error.

    A worker's error wins, since the server then only says that a worker failed.
    """
    worker_lines = worker_log(logs)
    server_lines = (logs / "output.log").read_text(errors="replace").splitlines()
    for lines in (worker_lines, server_lines):
        errors = [line for line in lines if _ERROR_LINE.match(line)]
        if errors:
            return errors[-1]
    return "its logs name no error"


def _is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/v1/models", timeout=_PROBE_SECONDS).is_success
    except httpx.TransportError:
        return False


def _descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(process.children(recursive=True))
    return found


def _stop(processes: set[psutil.Process]) -> None:
    """Ends the processes and their children. SIGTERM lets FastDeploy remove its shared memory first."""
    processes |= _descendants(processes)
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                stop(process)
        psutil.wait_procs(processes, timeout=_STOP_SECONDS)
