"""No finished work is lost, and none is done twice."""

import errno
import itertools
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from fastdeploy_vl import parse
from fastdeploy_vl.documents.backends import remote
from fastdeploy_vl.engine.engine import Engine
from tests.documents.replaying import by_width, pages_of, replaying, write_pdf
from tests.support import IMAGES, copy_checkpoint

WHOLE = "Width 101.\n\nWidth 102.\n\nWidth 103.\n"


@pytest.fixture
def server():
    with replaying() as replay:
        replay.listing = {"root": "authors/reader"}
        yield replay


@pytest.fixture
def run(server, tmp_path):
    """Over a finished document."""
    source = write_pdf(tmp_path / "a.pdf", [101, 102, 103])

    def run(file=source, **options):
        return parse("model", file, tmp_path / "out", **{"server": server.url, "dpi": 72} | options)[0]

    assert (run().markdown.read_text(), server.widths()) == (WHOLE, [101, 102, 103])
    return run


def test_a_rerun_that_fails_keeps_each_finished_page(server, run):
    server.answer = lambda request: "New." if request.image.width == 101 else 500
    document = run(prompt="Again.")
    assert (document.markdown.read_text(), len(document.errors)) == (WHOLE.replace("Width 101", "New"), 2)
    assert [page.get("kept") for page in pages_of(document)] == [None, True, True]
    server.answer, server.requests = lambda _: "New.", []
    assert (run(prompt="Again.").markdown.read_text().split(), server.widths()) == (["New."] * 3, [102, 103])


@pytest.mark.parametrize("options", [{}, {"prompt": "Again."}])
def test_fewer_pages_keep_the_others(run, options):
    document = run(pages="1", **options)
    assert (document.markdown.read_text(), document.pages) == (WHOLE, [1])


def test_a_changed_file_keeps_only_those_other_pages_that_are_the_same(server, run, tmp_path):
    write_pdf(tmp_path / "a.pdf", [104, 105, 103])
    document = run(pages="1")
    assert (document.markdown.name, server.widths()) == ("a.md", [104])
    assert document.markdown.read_text() == "Width 104.\n\nWidth 103.\n"


def test_a_disk_that_fills_at_any_write_loses_nothing(server, run, tmp_path, monkeypatch):
    real_open, markdown = Path.open, tmp_path / "out/a.md"
    for room in itertools.count():
        writes, before = itertools.count(), markdown.read_text().split("\n\n")

        def filling(path, mode="r", *more, writes=writes, room=room, **options):
            file = real_open(path, mode, *more, **options)
            if "w" in mode and next(writes) >= room:
                file.close()
                raise OSError(errno.ENOSPC, "No space left on device")
            return file

        server.answer = lambda request, room=room: f"Try {room} of {request.image.width}."
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", filling)
            document = run(prompt=f"Try {room}.")
        pages = markdown.read_text().split("\n\n")
        assert all(
            page == old or page.startswith(f"Try {room}") for page, old in zip(pages, before, strict=True)
        )
        if not document.errors:
            break
    assert room > 6


def test_a_blip_or_another_port_reads_nothing_again_but_other_weights_do(server, run, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", [0])
    server.blips = 1
    assert (run().errors, server.requests) == ([], [])
    for listing, expected in (
        (server.listing, []),
        (server.listing | {"identity": "tuned"}, [101, 102, 103]),
    ):
        with replaying() as other:
            other.listing = listing
            assert (run(server=other.url).errors, other.widths()) == ([], expected)


def test_a_page_is_known_by_its_content(server, run, tmp_path):
    document = run(write_pdf(tmp_path / "b.pdf", [103, 104, 101]))
    assert (document.markdown.read_text().split()[1::2], server.widths()) == (["103.", "104.", "101."], [104])


def test_a_tuned_tower_reads_again(tmp_path, monkeypatch):
    folder, submit, asked = copy_checkpoint("smolvlm", tmp_path), Engine.submit, []
    monkeypatch.setattr(Engine, "submit", lambda *arguments: asked.append(1) or submit(*arguments))
    counts = []
    for tuned in (False, False, True):
        if tuned:
            tensors = load_file(weights := folder / "model.safetensors")
            name = next(name for name in tensors if "vision_model" in name and name.endswith("fc2.weight"))
            save_file(tensors | {name: -tensors[name]}, weights)
        assert not parse(folder, IMAGES / "shape.png", tmp_path / "out", max_tokens=2, check=False)[0].errors
        counts.append(len(asked))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_command_quietly(server, run, tmp_path, number):
    reached, ended = threading.Event(), threading.Event()
    server.answer = lambda request: (reached.set(), ended.wait(60), by_width(request))[2]
    command = [sys.executable, "-c", "from fastdeploy_vl.cli.main import main; main()", "parse", "model"]
    command += [tmp_path / "a.pdf", "-o", tmp_path / "out", "--server", server.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert reached.wait(60)
        process.send_signal(number)
        said = process.communicate(timeout=20)[1]
    ended.set()
    assert (process.returncode, said.splitlines()[-1]) == (
        128 + number,
        "stopped; the same command goes on from here",
    )
    assert (tmp_path / "out/a.md").read_text() == WHOLE
