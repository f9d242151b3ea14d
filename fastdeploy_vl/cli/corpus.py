"""Runs `fastdeploy-vl parse` on a corpus, which is asked for by URLs, `--shard` or `--ray`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import fastdeploy_vl
from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.terminal import SIGNAL_STATUS_BASE, handle_stop_signals, print_note, print_result
from fastdeploy_vl.core.validation import is_url

if TYPE_CHECKING:
    from fastdeploy_vl.corpus.api import CorpusSummary

FLAGS: options.Flags = {
    "shard": (str, "I/N: read the Ith of N parts of the files, counted from 0, beside other copies."),
    "ray": (str, "Read on a Ray cluster: HOST:PORT, auto, or local to start one."),
    "ray_workers": (int, "By default, as many as the cluster has room for."),
    "group_size": (int, "The most files that a worker takes at once; by default 16."),
    "retry_set_aside": (bool, "Also read the files that kept killing workers."),
}


def is_corpus(files: Sequence[str], output: str, flags: Mapping[str, Any]) -> bool:
    """Tells whether the command asks for a corpus run, or goes on with one."""
    from fastdeploy_vl.documents.store.layout import CORPUS_MARKER

    if flags or any(map(is_url, [*files, output])):
        return True
    return os.path.exists(Path(os.path.expanduser(output), CORPUS_MARKER))


def run_corpus(model: str, files: Sequence[str], output: str, keywords: Mapping[str, Any]) -> int:
    """Parses the corpus, prints its summary, and returns the exit status."""
    with _exit_cleanly_on_signal():
        summary = fastdeploy_vl.parse_corpus(model, files, output, **keywords)
    print_result(summary.index)
    if summary.fields_csv:
        print_result(summary.fields_csv)
    print_note(_summary_line(summary))
    return 1 if summary.files["failed"] or summary.files["set aside"] else 0


def _summary_line(summary: "CorpusSummary") -> str:
    files = summary.files
    return (
        f"files: {files['read'] + files['flagged']} read, {files['flagged']} flagged, "
        f"{files['failed']} failed, {files['set aside']} set aside, {files['skipped']} skipped; "
        f"{summary.unchanged} were unchanged; pages in this run: {summary.pages}"
    )


def _exit_cleanly_on_signal() -> contextlib.AbstractContextManager[None]:
    """Lets the run clean up, so that the files under way are not taken for ones that kill workers."""

    def exit_cleanly(number: int, _frame: FrameType | None) -> None:
        print_note("stopped; the same command goes on from here")
        raise SystemExit(SIGNAL_STATUS_BASE + number)

    return handle_stop_signals(exit_cleanly)
