"""Runs pytest or the server where FastDeploy's source imports, with the shim, cut off from the network.

    python -m tests.in_fastdeploy.sandbox SOURCE test [pytest's arguments]
    python -m tests.in_fastdeploy.sandbox SOURCE serve MODEL PORT [FastDeploy's flags]

FastDeploy's inner queues listen on every interface, so it gets namespaces of its own if the user may make
them. The server is then reached through a socket that was opened on loopback beforehand.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from fastdeploy_vl.models.registry import open_family
from tests.support import REAL_SMOLVLM

ROOT = Path(__file__).parents[2]
SHIM = "cuda_on_cpu"
_UNSHARE = ["unshare", "--net", "--mount", "--ipc", "--uts", "--pid", "--kill-child", "--mount-proc"]
_INSIDE = 'ip link set lo up && hostname localhost && mount -t tmpfs tmpfs /dev/shm && "$@"'


def isolation():
    """The words that put a command into new namespaces, or none if that is not allowed."""
    prefix = [*_UNSHARE, *["--map-root-user"] * bool(os.geteuid()), "sh", "-c", _INSIDE, "sh"]
    with contextlib.suppress(OSError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    print("No namespaces here: FastDeploy's inner queues will listen on every interface.", file=sys.stderr)
    return []


def environment(source, scratch):
    for name in ("fastdeploy", "setup.py"):  # not the whole tree, whose `tests` would hide ours
        (scratch / name).symlink_to(source / name)
    metadata = scratch / f"{SHIM}-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {SHIM}\nVersion: 0\n")
    # Of all groups, this one is loaded earliest, and by every process.
    (metadata / "entry_points.txt").write_text(
        f"[fastdeploy.reasoning_parser_plugins]\n{SHIM} = tests.in_fastdeploy.shim.device:install\n"
    )
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(scratch)]),
        "FASTDEPLOY_SOURCE": str(source),
        "FD_PLUGINS": f"{SHIM},fastdeploy_vl",
        "FD_LOG_DIR": os.environ.get("FD_LOG_DIR", str(scratch / "log")),
        "CUDA_VISIBLE_DEVICES": "0",
        "MKL_DEBUG_CPU_TYPE": "5",  # else Paddle's matmul leaves out AVX2 on AMD's processors
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "NO_PROXY": "127.0.0.1,localhost",
    }


def relay(listener):
    """Passes each connection on to the same port in this namespace."""

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    while True:
        outer = listener.accept()[0]
        try:
            inner = socket.create_connection(listener.getsockname())
        except OSError:  # the server is still starting
            outer.close()
            continue
        for ends in ((outer, inner), (inner, outer)):
            threading.Thread(target=pump, args=ends, daemon=True).start()


def main(source, action, *arguments):
    source = Path(source).resolve()
    if not (source / "fastdeploy" / "model_executor").is_dir():
        sys.exit(f"FASTDEPLOY_SOURCE must be a checkout of FastDeploy 2.5 or 2.6, and {source} is not")
    prefix, descriptors = isolation(), []
    with tempfile.TemporaryDirectory(prefix="fastdeploy-") as scratch:
        variables = environment(source, Path(scratch))
        if action == "test":
            if not any("not slow" in word or "not download" in word for word in arguments):
                open_family(REAL_SMOLVLM)  # downloads it while the network can be reached
            command, folder = [sys.executable, "-m", "pytest", *arguments], ROOT
        else:
            model, port, *flags = arguments
            open_family(model)  # likewise
            located = os.path.abspath(model) if os.path.exists(model) else model
            command = [sys.executable, "-m", "fastdeploy_vl", "serve", located, "--engine=fastdeploy"]
            command, folder = [*command, "--port", port, "--served-model-name", model, *flags], scratch
            if prefix:
                descriptors = [socket.create_server(("127.0.0.1", int(port))).detach()]
                command = [sys.executable, __file__, "--relay", str(descriptors[0]), *command]
            print(f"FastDeploy logs to {variables['FD_LOG_DIR']}", file=sys.stderr)
        # This comes after Paddle's import, whose own handler would leave the command running.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return subprocess.call([*prefix, *command], env=variables, cwd=folder, pass_fds=descriptors)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        if sys.argv[1] == "--relay":
            threading.Thread(target=relay, args=[socket.socket(fileno=int(sys.argv[2]))], daemon=True).start()
            sys.exit(subprocess.call(sys.argv[3:]))
        sys.exit(main(*sys.argv[1:]))
    sys.exit(130)
