"""Output folders of earlier formats open whole, and then behave like new ones."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from fastdeploy_vl.documents.store.layout import key_of
from tests.documents.office import EVERYTHING, answer, holders, rows, run, scan, secret, visible
from tests.documents.replaying import pages_of, replaying

SAMPLE = Path(__file__).parents[1] / "formats" / "parsed-v2-fields"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The sample is copied here, so its files are no longer where its records say."""
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "project", copy_function=shutil.copyfile))
    with replaying(answer) as replay:
        replay.listing = {"root": "makers/reader"}
        yield replay


def resume(server, **options):
    return run(server, keep_folders=True, **EVERYTHING | options)


def assert_like_the_sample():
    assert visible() == visible(SAMPLE / "out")
    for name in visible():
        # The JSON has gained two members since the sample was made.
        written = Path("out", name).read_bytes()
        for gained in (b'"read_by": "model", ', b'"field_evidence": {}, '):
            written = written.replace(gained, b"")
        assert written == (SAMPLE / "out" / name).read_bytes(), name


def test_it_resumes_without_a_request(server):
    for _ in range(2):
        assert ([document.errors for document in resume(server)], server.requests) == ([[], []], [])
        assert_like_the_sample()


def test_its_pages_stand_in_for_a_rerun_that_fails(server):
    server.answer = lambda _: 500
    _, document = resume(server, prompt="Again.")
    assert [page["kept"] for page in pages_of(document)] == [True, True]
    assert document.markdown.read_bytes() == (SAMPLE / "out/a.md").read_bytes()
    resume(server)
    assert server.requests == []
    assert_like_the_sample()


def test_pages_that_were_saved_but_never_published_are_used(server):
    shutil.rmtree("out/a_files")
    for name in ("a.md", "a.json", "a.chunks.jsonl"):
        os.unlink(f"out/{name}")
    resume(server)
    assert (server.requests, Path("out/a.md").read_bytes()) == ([], (SAMPLE / "out/a.md").read_bytes())


def test_its_pages_are_still_found_by_their_content(server):
    [document] = run(server, scan("c.tiff", 4, 2))
    assert (document.pages, server.requests) == ([1, 2], [])


def test_a_change_removes_its_old_text_too(server):
    resume(server)
    scan("in/a.tiff", 3, 5)
    run(server, keep_folders=True)
    assert (holders(2), len(server.requests)) == ([], 1)


def test_a_picture_that_was_edited_before_stays(server):
    Image.new("RGB", (9, 9)).save("out/a_files/page-1-1.png")
    retouched = Path("out/a_files/page-2-1.png")
    Image.new("RGB", (20, 20)).save(retouched)
    os.utime(retouched, (retouched.stat().st_mtime + 600,) * 2)
    resume(server)
    scan("in/a.tiff", 5)
    resume(server)
    assert (Image.open("out/a_files/page-1-1.png").size, retouched.exists()) == ((9, 9), True)


def test_the_row_of_an_empty_inbox_goes(server):
    inbox = os.path.realpath("in")
    row = {"version": 1, "first": 0, "source": "in", "real_path": inbox, "columns": ["ticket"], "causes": {}}
    row |= {"fields": {}, "flags": {}, "failure": "the folder has no PDF or image"}
    Path(f"out/.fastdeploy-vl/.fields/{key_of(inbox)}.json").write_text(json.dumps(row))
    resume(server)
    assert [row[1] for row in rows()] == [secret(4), secret(2)]


def test_unpublished_pages_of_a_file_that_has_changed_go(server):
    for name in ("a.md", "a.json", "a.chunks.jsonl"):
        os.unlink(f"out/{name}")
    scan("in/a.tiff", 3, 5)
    resume(server)
    assert holders(2) == []


def test_a_moved_project_is_recognised_by_a_run_over_other_files(server):
    run(server, scan("c.tiff", 6))
    scan("in/a.tiff", 5)
    resume(server)
    assert (holders(2), len(rows())) == ([], 2)
