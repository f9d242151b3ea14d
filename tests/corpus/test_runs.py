"""Whole runs over local folders, with real worker processes. tests/cluster has S3 and Ray."""

import csv
import errno
import io
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile

import pytest
from fsspec.implementations.local import LocalFileSystem

from fastdeploy_vl import FastDeployVLError, InputError, parse, parse_corpus
from fastdeploy_vl.corpus import local_workers
from fastdeploy_vl.corpus.storage import Place
from tests.corpus.corpora import POISON, documents_in, index_of, poisoned, sender_of, write_mixed, write_scan
from tests.documents.replaying import by_width, replaying, write_pdf


@pytest.fixture(autouse=True)
def _by_default(monkeypatch):
    monkeypatch.delenv("FASTDEPLOY_VL_READ")


@pytest.fixture
def server():
    with replaying() as server:
        yield server


@pytest.fixture
def run(server, tmp_path):
    def run(**options):
        return parse_corpus("model", tmp_path / "in", tmp_path / "out", server=server.url, **options)

    return run


def index(tmp_path):
    return index_of((tmp_path / "out/index.jsonl").read_text(encoding="utf-8"))


def command(server, tmp_path, *flags):
    places = [tmp_path / "in", "-o", tmp_path / "out"]
    return [sys.executable, "-m", "fastdeploy_vl", "parse", "model", *places, "--server", server.url, *flags]


def test_shards_give_what_one_run_gives(server, run, tmp_path):
    write_mixed(tmp_path / "in")
    options = {"chunks": True, "tables": True, "draw": True}
    parse("model", tmp_path / "in", tmp_path / "one", server=server.url, keep_folders=True, **options)
    widths = server.widths()

    summaries = [run(shard=shard, **options) for shard in ("1/2", "0/2")]
    assert documents_in(tmp_path / "out") == documents_in(tmp_path / "one")
    assert server.widths() == widths
    assert all(summary.pages for summary in summaries)
    lines = index(tmp_path)
    assert (lines["a.pdf"]["markdown"], lines["a.pdf"]["read_by"]) == ("a.md", {"pdf": 2})
    assert (lines["a.docx"]["status"], lines["a.docx"]["markdown"]) == ("skipped", None)


def test_a_second_run_reads_what_is_new_changed_or_failed(server, run, tmp_path, caplog):
    for name, width in ("same", 101), ("changed", 102), ("failed", 103), ("edited", 104):
        write_scan(tmp_path / f"in/{name}.png", width)
    write_pdf(tmp_path / "in/shorter.pdf", [300, 300], texts=[["Old one."], ["Old two."]])
    server.answer = lambda request: 400 if request.image.width == 103 else by_width(request)
    assert run(draw=True).files["failed"] == 1
    assert "out of order" in index(tmp_path)["failed.png"]["errors"][0]

    server.answer = by_width
    server.widths()
    write_scan(tmp_path / "in/changed.png", 112)
    write_scan(tmp_path / "in/edited.png", 114)
    write_scan(tmp_path / "in/same.jpg", 115)  # It would come first, but the name is taken.
    write_pdf(tmp_path / "in/shorter.pdf", [300], texts=[["New one."]])
    (tmp_path / "out/edited.md").write_text("Mine.")
    with caplog.at_level(logging.INFO):
        summary = run(draw=True)

    assert server.widths() == [103, 112, 114, 115]
    assert (summary.unchanged, summary.pages, summary.files["failed"]) == (1, 4, 1)
    texts = {path.stem: path.read_text().strip() for path in (tmp_path / "out").glob("*.md")}
    assert texts == {
        "same": "Width 101.",
        "same-2": "Width 115.",
        "changed": "Width 112.",
        "failed": "Width 103.",
        "edited": "Mine.",
        "shorter": "New one.",
    }
    assert len(list((tmp_path / "out/shorter_files").iterdir())) == 1
    assert "edited.md was edited" in index(tmp_path)["edited.png"]["errors"][0]
    assert re.search(r"5 of 5 files, 4 pages, [\d.]+ pages/s, 0:00:00 left", caplog.text)


def test_a_poorer_second_reading_loses_no_page(server, run, tmp_path):
    write_pdf(tmp_path / "in/a.pdf", [72, 144, 216])
    server.answer = lambda request: 400 if request.image.width > 500 else by_width(request)
    run()
    before = documents_in(tmp_path / "out")
    server.answer = lambda request: 400 if request.image.width > 300 else by_width(request)
    run()
    assert documents_in(tmp_path / "out") == before
    assert index(tmp_path)["a.pdf"]["pages"] == 2


def test_the_fields_of_all_shards_are_in_one_file(server, run, tmp_path):
    for number in range(1, 5):
        write_pdf(tmp_path / f"in/{number}.pdf", [300], texts=[[f"Total: {number}.50"]])
    (tmp_path / "in/5.pdf").write_text("damaged")
    server.answer = lambda _request: '{"total": null}'
    schema = {"type": "object", "properties": {"total": {"type": ["number", "null"]}}, "required": ["total"]}
    for shard in "0/2", "1/2":
        summary = run(shard=shard, schema=schema)

    assert summary.fields_csv == str(tmp_path / "out/fields.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out/fields.csv").read_text())))
    assert [row["source"] for row in rows] == [str(tmp_path / f"in/{number}.pdf") for number in range(1, 6)]
    assert [row["total"] for row in rows] == ["1.5", "2.5", "3.5", "4.5", ""]
    assert rows[-1]["flags"].startswith("failed: ")


def test_a_file_that_kills_workers_is_set_aside(server, run, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    for name, width in ("a", 101), ("poison", POISON), ("z", 102):
        write_scan(tmp_path / f"in/{name}.png", width)
    server.answer = poisoned
    run()
    statuses = {name: line["status"] for name, line in index(tmp_path).items()}
    assert statuses == {"a.png": "read", "poison.png": "set aside", "z.png": "read"}
    assert server.widths().count(POISON) == 5
    assert list(scratch.iterdir()) == []

    again = subprocess.run(command(server, tmp_path), capture_output=True, text=True)
    assert (again.returncode, server.widths()) == (1, [])
    assert "poison.png: it was set aside" in again.stderr

    server.answer = by_width
    assert run(retry_set_aside=True).files["read"] == 3
    assert server.widths() == [POISON]


@pytest.mark.parametrize(("number", "notes"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_only_a_killed_driver_counts_against_its_files(server, tmp_path, number, notes):
    write_scan(tmp_path / "in/a.png", 101)

    def stop_driver(request):
        sender_of(request).parent().send_signal(number)
        driver.wait()
        return 500

    server.answer = stop_driver
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command(server, tmp_path, "--shard=0/1"), env=variables) as driver:
        assert driver.wait() != 0
    assert len(list((tmp_path / "out/.fastdeploy-vl/.corpus/attempts").iterdir())) == notes


def test_other_settings_and_other_weights_are_refused(server, run, tmp_path):
    write_scan(tmp_path / "in/a.png", 101)
    server.listing = {"root": "first"}
    run()
    with pytest.raises(InputError, match="begun with another --dpi, --tables: give what the first run had"):
        run(dpi=100, tables=True)
    with replaying() as elsewhere:
        elsewhere.listing = {"root": "first"}
        assert parse_corpus("model", tmp_path / "in", tmp_path / "out", server=elsewhere.url).unchanged == 1
    server.listing = {"root": "second"}
    with pytest.raises(InputError, match="begun with another model"):
        run()
    with pytest.raises(InputError, match="go on with parse_corpus"):
        parse("model", tmp_path / "in", tmp_path / "out", server=server.url)


def test_an_output_with_other_files_is_refused(run, tmp_path):
    write_scan(tmp_path / "in/a.png", 101)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a.md").write_text("Mine.")
    with pytest.raises(InputError, match="has other files"):
        run()
    assert os.listdir(tmp_path / "out") == ["a.md"]


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:SECRET@bucket/in",
        "s3://key:SEC/RET@bucket/in",
        "https://host/a.pdf?Signature=SECRET",
        "s3://bucket/a.pdf?X-Amz-Signature=SECRET",
    ],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(url, tmp_path):
    write_scan(tmp_path / "a.png", 101)
    for files, output in (url, tmp_path / "out"), (tmp_path / "a.png", url):
        with pytest.raises(InputError, match="has credentials in its URL") as caught:
            parse_corpus("model", files, output)
        assert "SEC" not in str(caught.value)


@pytest.mark.parametrize("shard", ["2/2", "1", "-1/2", "0/0", "a/b", 1])
def test_a_wrong_shard_is_named(run, shard):
    with pytest.raises(InputError, match="shard must be I/N"):
        run(shard=shard)


def test_parse_takes_no_url_for_a_folder_s_name(tmp_path):
    with pytest.raises(InputError, match="parse_corpus takes URLs"):
        parse("model", tmp_path, "s3://bucket/out")


@pytest.mark.parametrize("is_storage_up", [True, False])
def test_a_damaged_object_fails_alone_unless_the_storage_is_down(run, tmp_path, monkeypatch, is_storage_up):
    write_scan(tmp_path / "in/a.png", 101)
    write_scan(tmp_path / "in/b.png", 102)

    check_storage = Place.check_storage

    def break_on_a(method):
        whole = getattr(LocalFileSystem, method)

        def broken(self, path, *arguments, **options):
            if path.endswith("in/a.png"):
                raise OSError(errno.EIO, "Input/output error")
            return whole(self, path, *arguments, **options)

        monkeypatch.setattr(LocalFileSystem, method, broken)

    # The worker runs in this process, where the file system is broken.
    monkeypatch.setattr(local_workers, "ChildProcess", lambda _name, make_worker, _environment: make_worker())
    break_on_a("get_file")
    if is_storage_up:
        files = run().files
        assert (files["failed"], files["read"]) == (1, 1)
        assert "Input/output error" in index(tmp_path)["a.png"]["errors"][0]
    else:
        monkeypatch.setattr(Place, "check_storage", lambda self: break_on_a("info") or check_storage(self))
        with pytest.raises(FastDeployVLError, match="Input/output error"):
            run()


def test_a_url_that_lacks_a_slash_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scan(tmp_path / "a.png", 101)
    for function in parse, parse_corpus:
        with pytest.raises(InputError, match="lacks a slash"):
            function("model", "a.png", "s3:/bucket/out")
    assert os.listdir() == ["a.png"]


def test_folders_named_like_results_take_no_file_s_place(server, tmp_path):
    for width, name in enumerate(["r.png", "r.md/x.png", "index.jsonl/ü 1.png"], 101):
        write_scan(tmp_path / "in ü" / name, width)
    parse_corpus("model", (tmp_path / "in ü").as_uri(), tmp_path / "out", server=server.url)
    lines = (tmp_path / "out/index.jsonl").read_text(encoding="utf-8").splitlines()
    paths = {json.loads(line)["markdown"] for line in lines}
    assert paths == {"r-2.md", "r.md/x.md", "index.jsonl_/ü 1.md"}


def test_an_edit_outlasts_a_touch_and_outdated_results_are_listed(run, tmp_path):
    write_scan(tmp_path / "in/touched.png", 101)
    write_scan(tmp_path / "in/spoiled.png", 102)
    run()
    (tmp_path / "out/touched.md").write_text("Mine.")
    os.utime(tmp_path / "in/touched.png", (1, 1))
    (tmp_path / "in/spoiled.png").write_text("junk")
    run()
    lines = index(tmp_path)
    assert (lines["touched.png"]["errors"], (tmp_path / "out/touched.md").read_text()) == ([], "Mine.")
    assert (lines["spoiled.png"]["markdown"], lines["spoiled.png"]["outdated"]) == (
        None,
        ["spoiled.json", "spoiled.md"],
    )
