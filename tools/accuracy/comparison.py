"""Runs several readers over one folder, one after the other, and gives each one's CPU time and scores."""

import json
import resource
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fastdeploy_vl.documents.sources.opening import open_pages
from tools.accuracy import peers

OURS = ("auto", "model")
READERS = (*OURS, *peers.READERS)

_ANY_DPI = 72  # Pages are only counted here.
_SOME_PAGES_FAILED = 1  # With this status, `parse` has still written its results.


class Setup(NamedTuple):
    """Holds what the readers are run with."""

    model: str
    flags: Sequence[str]  # These go to `parse`.
    peers_python: str  # The peers are installed for this interpreter, since their licences are not ours.


def compare(
    pages: Path, output: Path, readers: Sequence[str], setup: Setup, score: Callable[[Path], Iterable[str]]
) -> Iterator[str]:
    """Writes each reader's results to a new folder in `output`, and yields the lines of the report."""
    pdfs = sorted(pages.glob("*.pdf"))
    if not pdfs:
        raise ValueError(f"{pages} has no PDF")
    page_count = sum(map(_page_count, pdfs))

    for reader in readers:
        folder = output / reader
        folder.mkdir(parents=True)  # Results from an earlier run would be reused, and cost nothing.
        seconds = _cpu_seconds(reader, _command(reader, pdfs, folder, setup))
        yield f"{reader}: {seconds / page_count:.2f} CPU-seconds a page, over {page_count} pages"
        if reader in OURS:
            yield f"  {_readers_of(folder)}"
        for line in score(folder):
            yield f"  {line}"


def _page_count(pdf: Path) -> int:
    with open_pages(pdf, _ANY_DPI) as pages:
        return pages.count


def _command(reader: str, pdfs: Sequence[Path], folder: Path, setup: Setup) -> list[str]:
    files = [str(pdf.absolute()) for pdf in pdfs]
    if reader in OURS:
        options = ["-o", str(folder), "--read", reader, *setup.flags]
        return [sys.executable, "-m", "fastdeploy_vl", "parse", setup.model, *files, *options]
    return [setup.peers_python, "-I", peers.__file__, reader, str(folder), *files]


def _cpu_seconds(reader: str, command: Sequence[str]) -> float:
    """Runs a command, and gives the time of all its threads and children, from its start to its end."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    has_results = done.returncode == 0 or (reader in OURS and done.returncode == _SOME_PAGES_FAILED)
    if not has_results:
        raise ValueError(f"{reader} failed:\n{done.stderr.strip()}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _readers_of(folder: Path) -> str:
    pages = [page for path in folder.glob("*.json") for page in json.loads(path.read_bytes())["pages"]]
    readers = sorted(page.get("read_by", "failed") for page in pages)
    return "Read by: " + ", ".join(f"{reader} {readers.count(reader)}" for reader in dict.fromkeys(readers))
