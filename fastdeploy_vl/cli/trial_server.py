"""FastDeploy's server on loopback, for as long as a check needs it."""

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
_ERROR_LINE = re.compile(r"(error|fastdeploy_vl|[\w.]*(Error|Exception)|.*: error): ")


@contextlib.contextmanager
def trial_server(
    model: str, flags: Sequence[str], environment: Mapping[str, str], logs: Path
) -> Iterator[httpx.Client]:
    """Gives a client. `flags` are those of `serve`; the address and a key are ours, whatever they say."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, key = probe.getsockname()[1], secrets.token_hex()
    command = [sys.executable, "-m", "fastdeploy_vl", "serve", model, *flags, "--engine=fastdeploy"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--api-key={key}"]
    with contextlib.ExitStack() as stack:
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        server = psutil.Popen(
            command,
            env={**environment, "FD_LOG_DIR": str(logs)},
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context((logs / "output.log").open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,  # FastDeploy ends its whole process group when it fails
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
        while not _answers(client):
            if server.poll() is not None or time.monotonic() > deadline:
                raise FastDeployVLError(f"the server did not start: {last_error(logs)}")
            processes |= _descendants(processes)  # they would be lost sight of if their parent died
            time.sleep(0.5)
        yield client


def last_error(logs: Path) -> str:
    """A worker's, if it has one, since the server then only says that a worker failed."""
    for lines in (worker_log(logs), (logs / "output.log").read_text(errors="replace").splitlines()):
        if errors := [line for line in lines if _ERROR_LINE.match(line)]:
            return errors[-1]
    return "its logs name no error"


def _answers(client: httpx.Client) -> bool:
    try:
        return client.get("/v1/models", timeout=5).is_success
    except httpx.TransportError:
        return False


def _descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(process.children(recursive=True))
    return found


def _stop(processes: set[psutil.Process]) -> None:
    """Asks first, so that FastDeploy can remove its shared memory."""
    processes |= _descendants(processes)
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                stop(process)
        psutil.wait_procs(processes, timeout=5)
