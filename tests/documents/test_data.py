"""Side files, mirrored folders, servers that fail, and streaming."""

import csv
import io
import json
import threading

import pytest
from typer.testing import CliRunner

from fastdeploy_vl import FastDeployVLError, InputError, parse, read_pages
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.documents.backends import remote
from tests.documents.replaying import by_width, replaying, write_pdf


def test_side_files_follow_the_document_and_spare_edits(tmp_path):
    reply = ['<table><tr><td rowspan="2">=a</td><td>10<sup>3</sup></td></tr><tr><td>b<br>c</td></tr></table>']
    source, out = write_pdf(tmp_path / "a.pdf", [100]), tmp_path
    with replaying(lambda _: reply[0]) as server:
        [first] = parse("it", source, out, server=server.url, tables=True, chunks=True, check=False)
        assert list(csv.reader(io.StringIO(first.tables[0].read_text()))) == [["'=a", "10^3"], ["", "b\nc"]]
        first.tables[0].write_text("mine")
        reply[0] = "New.\n\n| x | y |\n|---|---|\n| 1 | 2 |"
        documents = parse("it", out, out, server=server.url, prompt="Again.")
    [second] = documents
    assert (first.tables[0].read_text(), [path.name for path in second.tables]) == ("mine", ["table-1-2.csv"])
    assert json.loads(second.chunks.read_text())["text"].startswith("New.")
    assert documents.skipped == []


def test_folders_are_mirrored_and_the_run_is_summed_up(tmp_path):
    for name in ("a.pdf", "2026/a.pdf", "2026/q1/b.pdf"):
        write_pdf(tmp_path / "in" / name, [100, 101])
    (tmp_path / "in/notes.txt").write_text("?")
    (tmp_path / "in/bad.pdf").write_text("?")
    with replaying() as server:
        command = [
            "parse",
            "it",
            tmp_path / "in",
            "-o",
            tmp_path / "out",
            "--server",
            server.url,
            "--keep-folders",
            "--page-markers",
        ]
        for _ in range(2):
            result = CliRunner().invoke(app, list(map(str, command)))
    assert {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.md")} == {
        "a.md",
        "2026/a.md",
        "2026/q1/b.md",
    }
    assert "<!-- page 2 -->" in (tmp_path / "out/a.md").read_text()
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (
        1,
        "files: 3 read (6 pages), 0 flagged, 1 failed, 1 skipped; "
        "pages: 0 from the PDF alone, 6 with the model",
    )


@pytest.mark.parametrize("failure", [500, 503, ["Half a pa"]], ids=str)
def test_servers_share_the_work_and_one_that_fails_loses_no_page(tmp_path, failure):
    source, options = write_pdf(tmp_path / "a.pdf", range(100, 112)), {"dpi": 72, "batch_size": 2}

    def tiring(request):
        return by_width(request) if len(weak.requests) < 3 else failure

    with replaying() as sound, replaying(tiring) as weak:
        [document] = parse("it", source, tmp_path / "out", server=[sound.url, weak.url], **options)
    assert document.markdown.read_text().split("\n\n") == [
        f"Width {width}." + "\n" * (width == 111) for width in range(100, 112)
    ]
    assert (len(sound.requests), 3 <= len(weak.requests) <= 4) == (10, True)


def test_a_server_that_is_down_changes_nothing_that_was_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", [0])
    source = write_pdf(tmp_path / "a.pdf", [100, 101])
    with replaying() as first, replaying() as second:
        urls = [first.url, second.url]
        parse("it", source, tmp_path / "out", server=urls)
        first.blips = 99
        second.requests.clear()
        assert parse("it", source, tmp_path / "out", server=urls)[0].pages == [1, 2]
        assert not second.requests
        second.blips = 99
        with pytest.raises(FastDeployVLError, match="503"):
            parse("it", source, tmp_path / "out", server=urls)
        first.blips = second.blips = 0
        first.listing, second.listing = {"identity": "a"}, {"identity": "b"}
        with pytest.raises(InputError, match="different models"):
            parse("it", source, tmp_path / "out", server=urls)


def test_pages_stream_in_order_from_paths_and_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, go_on = write_pdf(tmp_path / "a.pdf", [100, 101, 102]), threading.Event()

    def answer(request):
        assert request.image.width == 100 or go_on.wait(60)
        return 400 if request.image.width == 102 else by_width(request)

    with replaying(answer) as server:
        stream = read_pages(
            "it", [source, b"nothing", source.read_bytes()], server=server.url, dpi=72, batch_size=2
        )
        first = next(stream)  # while the second page is still being read
        go_on.set()
        rest = list(stream)
    assert (first.source, first.number, first.markdown, first.image.size) == (
        source,
        1,
        "Width 100.",
        (100, 200),
    )
    assert [(page.source, page.number, bool(page.error)) for page in rest] == [
        *((source, 2, False), (source, 3, True), (1, None, True)),
        *((2, 1, False), (2, 2, False), (2, 3, True)),
    ]
    assert list(tmp_path.iterdir()) == [source]
    with pytest.raises(InputError, match="dpi"):
        read_pages("it", source, server=server.url, dpi=0)


def test_a_description_does_not_pass_for_a_transcription(tmp_path):
    lines = ["The harbour master reports that all three gauges"] * 2 + [
        "were read twice daily during March and April",
        "with no faults found",
    ]
    with replaying(lambda _: "This page is a report.") as server:
        [page] = read_pages("it", write_pdf(tmp_path / "a.pdf", [500], texts=[lines]), server=server.url)
    assert sorted(element.text for element in page.elements) == [" ".join(lines), "This page is a report."]
    assert "none of it is among the PDF's words" in page.problems[0]
