"""Measures the driver of a corpus run over many small files: its time and its peak memory.

The files are empty, and no worker reads them. The first run plans them all and records every group as read.
The second finds that nothing has changed. Each writes the index, and has a process of its own.
"""

import argparse
import contextlib
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from fastdeploy_vl.corpus import api
from fastdeploy_vl.corpus.records import Job, Status
from fastdeploy_vl.corpus.schedule import Schedule
from fastdeploy_vl.corpus.storage import Place
from tools.benchmark.inputs import positive

_FILES_PER_FOLDER = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("counts", type=positive, nargs="+", help="numbers of files")
    parser.add_argument("--under", help="an empty folder or URL to write to; by default a temporary folder")


class _NoWorker:
    """Gives each file an entry as large as a real one, without reading it."""

    count = 1

    def run(self, _job: Job, schedule: Schedule) -> None:
        while schedule.waiting_count:
            group = schedule.take()
            entries = []
            for task in group.tasks:
                files = {f"{task.name}.{suffix}": task.source.key for suffix in ("md", "json")}
                details = {"files_version": task.source.version, "files": files, "read_by": {"pdf": 1}}
                entries.append(task.entry(Status.READ, **details))
            schedule.finish(group, entries)


def _peak_mib() -> int:
    """Gives this process's own peak. That of `getrusage` starts from its parent's."""
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) >> 10


def _measure(inputs: str, output: str) -> str:
    start = time.perf_counter()
    with mock.patch.object(api, "LocalWorker", _NoWorker):
        summary = api.parse_corpus("none", inputs, output)
    seconds = time.perf_counter() - start
    return f"{summary.pages} new and {summary.unchanged} unchanged files: {seconds:.1f} s, {_peak_mib()} MiB"


def run(args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        folder = args.under or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root = Place.of("--under", folder)
        for count in args.counts:
            inputs = root / f"in-{count}"
            output = root / f"out-{count}"
            for number in range(count):
                (inputs / f"batch-{number // _FILES_PER_FOLDER}/scan-{number}.pdf").write(b"")
            for _ in range(2):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    summary = process.submit(_measure, inputs.url, output.url).result()
                    print(summary, flush=True)
