"""A real S3 server that checks keys and keeps its data, and a real Ray cluster."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import s3fs

ACCESS_KEY = "AKIDTESTACCESSKEY"
SECRET_KEY = "test/secret+key-that-must-not-leak"


def wait_until(is_ready, seconds=90):
    deadline = time.monotonic() + seconds
    while not is_ready():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.3)


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Store:
    # SeaweedFS names sockets in /tmp after its ports, so two servers on a machine must differ in them.
    first_port = 10000 + 4 * secrets.randbelow(2000)
    url = f"http://127.0.0.1:{first_port}"

    def __init__(self, folder):
        self._folder = folder
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        user = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self.files = s3fs.S3FileSystem(use_listings_cache=False)

    def start(self):
        flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", f"-dir={self._folder}"]
        flags += ["-master.volumeSizeLimitMB=64", "-volume.max=200", "-s3", "-s3.config=users.json"]
        for offset, part in enumerate(["s3", "master", "volume", "filer"]):
            flags.append(f"-{part}.port={self.first_port + offset}")
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                ["weed", "server", *flags], cwd=self._folder, stderr=log, stdout=log
            )
        wait_until(self._takes_files)

    def kill(self):
        kill_tree(self._process)

    def _takes_files(self):
        try:
            self.files.makedirs("probe", exist_ok=True)
            self.files.pipe_file("probe/file", b"probe")
            return self.files.cat_file("probe/file") == b"probe"
        except Exception:
            return False


class RayCluster:
    """Two nodes with one CPU each."""

    address = "127.0.0.1:6379"

    def __init__(self):
        self._scratch = tempfile.TemporaryDirectory()  # Ray's sockets need a short path.
        self.logs = Path(self._scratch.name)
        self.nodes = []
        self._start("--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self.logs}")
        self.add_node()

    def add_node(self):
        self._start(f"--address={self.address}")

    def kill_node(self, node):
        self.nodes.remove(node)
        kill_tree(node)

    def stop(self):
        for node in list(self.nodes):
            self.kill_node(node)
        self._scratch.cleanup()

    def _start(self, *flags):
        log = self.logs / f"start-{time.monotonic_ns()}.txt"
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *flags]
        sizes = ["--num-cpus=1", "--object-store-memory=100000000"]
        unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
        with log.open("w") as file:
            self.nodes.append(subprocess.Popen([*command, *sizes], stdout=file, stderr=file, env=unbuffered))
        wait_until(lambda: "--block" in log.read_text())
