"""Small corpora, and ways to look at their outputs and to kill their workers."""

import json
import os
import signal

import psutil

from tests.documents.replaying import by_width, shaded, write_pdf

POISON = 333  # A page of this width kills the worker that sends it.


def write_scan(path, width):
    path.parent.mkdir(parents=True, exist_ok=True)
    shaded((width, 200)).save(path, "PNG")
    return path


def write_mixed(folder):
    """Writes plain PDFs and scans in several folders, with names that compete."""
    write_pdf(folder / "a.pdf", [300, 300], texts=[["Total: 12.50"], ["Second page."]])
    write_scan(folder / "a.png", 101)
    write_scan(folder / "a-2.png", 102)
    write_scan(folder / "sub/deep/a.png", 103)
    write_scan(folder / "sub/no suffix", 104)
    write_scan(folder / "sub/été [1] #%.png", 105)
    write_scan(folder / ".hidden/b.png", 106)
    (folder / "a.docx").write_text("no document")
    return folder


def documents_in(output):
    """Gives the files that a user reads, without the summaries."""
    files = (path for path in output.rglob("*") if path.is_file() and ".fastdeploy-vl" not in path.parts)
    named = {path.relative_to(output).as_posix(): path.read_bytes() for path in files}
    return {name: data for name, data in named.items() if name not in ("index.jsonl", "fields.csv")}


def index_of(text):
    """Gives the index's lines by the source's file name."""
    return {os.path.basename(line["source"]): line for line in map(json.loads, text.splitlines())}


def sender_of(request):
    """Finds the process that sent a request, among those that this one started."""
    for process in psutil.Process().children(recursive=True):
        try:
            if any(each.laddr.port == request.client_port for each in process.net_connections("tcp")):
                return process
        except psutil.Error:
            continue
    raise AssertionError("the sender is none of our processes")


def poisoned(request):
    """Answers as `by_width` does, but kills whoever sends the poison."""
    if request.image.width == POISON:
        sender_of(request).send_signal(signal.SIGKILL)
    return by_width(request)
