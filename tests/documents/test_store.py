"""A document is known by its content, and a rerun spoils nothing."""

import errno
import itertools
import os
import random
import shutil
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from fastdeploy_vl import InputError
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.documents.store import migration
from fastdeploy_vl.documents.store import rows as stored_rows
from fastdeploy_vl.documents.store.catalog import Catalog
from tests.documents.office import (
    EVERYTHING,
    SCHEMA,
    answer,
    holders,
    markdown_names,
    rows,
    run,
    scan,
    secret,
    visible,
)
from tests.documents.replaying import pages_of, replaying

SECOND_TICKET = f"ticket: the document also gives '{secret(3)}'"  # Each page of a.tiff has a ticket.
FIRST_ROWS = [("in/a.tiff", secret(2), SECOND_TICKET), ("in/b.tiff", secret(4), "")]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It has read in/a.tiff and in/b.tiff into out/, with every kind of output."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    scan("in/a.tiff", 2, 3)
    scan("in/b.tiff", 4)
    with replaying(answer) as replay:
        replay.listing = {"root": "makers/reader"}
        run(replay, batch_size=1, **EVERYTHING)
        assert rows() == FIRST_ROWS
        yield replay


def snapshot():
    return {
        name: (Path("out", name).read_bytes(), Path("out", name).stat().st_mtime_ns) for name in visible()
    }


def test_an_equal_rerun_touches_no_file(server):
    before = snapshot()
    run(server, **EVERYTHING)
    assert (snapshot(), server.requests) == (before, [])


@pytest.mark.parametrize("bring", [os.rename, shutil.copytree], ids=["renamed", "copied"])
@pytest.mark.parametrize("options", [EVERYTHING, {}], ids=["same options", "no options"])
def test_another_input_folder_doubles_nothing(server, bring, options):
    before = visible()
    bring("in", "invoices")
    run(server, "invoices", **options)
    assert (visible(), server.requests) == (before, [])
    assert [row[:2] for row in rows()] == [("invoices/a.tiff", secret(2)), ("invoices/b.tiff", secret(4))]


@pytest.mark.parametrize("bring", [os.rename, shutil.copytree], ids=["moved", "copied"])
def test_a_file_that_changes_in_another_copy_of_the_project_replaces_its_results(server, bring):
    before = visible()
    bring("../project", "../other")
    os.chdir("../other")
    scan("in/b.tiff", 5)
    run(server, **EVERYTHING)
    assert (visible(), holders(4)) == (before, [])
    assert rows() == [FIRST_ROWS[0], ("in/b.tiff", secret(5), "")]


@pytest.mark.parametrize("options", [{}, {"pages": "1"}, {"pages": "1", "dpi": 100}], ids=str)
def test_results_follow_a_renamed_file(server, options):
    expected = sorted(name.replace("a", "c", 1) if name[0] == "a" else name for name in visible())
    os.rename("in/a.tiff", "in/c.tiff")
    [document] = run(server, "in/c.tiff", **options)
    assert (visible(), len(server.requests)) == (expected, "dpi" in options)
    assert (secret(3) in document.markdown.read_text(), document.fields) == (True, {"ticket": secret(2)})
    assert rows() == [("in/c.tiff", secret(2), SECOND_TICKET), FIRST_ROWS[1]]


def test_results_follow_a_file_into_a_mirrored_subfolder(server):
    os.renames("in/a.tiff", "in/done/a.tiff")
    run(server, keep_folders=True)
    assert (markdown_names(), server.requests) == (["b.md", "done/a.md"], [])
    assert not os.path.exists("out/a_files")
    run(server, "in/done", "out/done")  # The subfolder is an output folder in its own right.
    assert (markdown_names(), server.requests) == (["b.md", "done/a.md"], [])


def test_files_that_swap_names_need_no_request(server):
    for old, new in (("a", "x"), ("b", "a"), ("x", "b")):
        os.rename(f"in/{old}.tiff", f"in/{new}.tiff")
    first, second = run(server)
    assert (markdown_names(), server.requests) == (["a.md", "b.md"], [])
    assert (secret(4) in first.markdown.read_text(), secret(3) in second.markdown.read_text()) == (True, True)


def test_equal_files_each_keep_their_own_results(server):
    shutil.copy("in/b.tiff", "in/copy.tiff")
    scan("in/sub/b.tiff", 4)
    run(server, **EVERYTHING)
    os.rename("in", "moved")
    run(server, "moved", **EVERYTHING)
    assert (markdown_names(), len(rows()), server.requests) == (["a.md", "b-2.md", "b.md", "copy.md"], 4, [])


def test_a_number_in_the_old_name_is_no_part_of_the_new(server):
    for old, new in (("a", "report-2023"), ("report-2023", "report")):
        os.rename(f"in/{old}.tiff", f"in/{new}.tiff")
        run(server)
        assert markdown_names() == ["b.md", f"{new}.md"]


def test_a_file_that_is_renamed_in_a_copy_of_the_project(server):
    os.chdir(shutil.copytree("../project", "../copy"))
    os.rename("in/a.tiff", "in/c.tiff")
    run(server)
    assert (markdown_names(), len(rows()), server.requests) == (["b.md", "c.md"], 2, [])


def test_a_folder_that_is_copied_with_the_results_beside_its_files(server):
    scan("all/one/x.tiff", 5)
    run(server, "all", "all", keep_folders=True)
    shutil.copytree("all/one", "all/two")
    scan("all/two/x.tiff", 6)
    run(server, "all", "all", keep_folders=True)
    assert (markdown_names("all"), holders(5, "all/two")) == (["one/x.md", "two/x.md"], [])


def test_a_copy_that_changes_leaves_its_original_the_results(server):
    scan("other/b.tiff", 4)
    run(server, "other", schema=SCHEMA)
    scan("other/b.tiff", 5)
    [document] = run(server, "other", schema=SCHEMA)
    assert (document.markdown.name, secret(4) in Path("out/b.md").read_text()) == ("b-2.md", True)
    assert [row[1] for row in rows()] == [secret(2), secret(4), secret(5)]


def test_an_equal_file_keeps_its_results_and_is_named_when_the_other_changes(server, caplog):
    shutil.copy("in/b.tiff", "in/copy.tiff")
    run(server, schema=SCHEMA)
    os.unlink("in/copy.tiff")
    run(server, schema=SCHEMA)
    assert len(rows()) == 3
    scan("in/b.tiff", 5)
    run(server, schema=SCHEMA)
    assert "what 'in/b.tiff' held before is still in 'out/copy.md', from an equal file" in caplog.messages
    assert [row[1] for row in rows()] == [secret(2), secret(5), secret(4)]


def test_an_archived_file_keeps_its_readings_when_a_new_one_takes_its_place(server):
    os.renames("in/a.tiff", "in/done/lease.tiff")
    scan("in/a.tiff", 5)
    run(server)
    assert len(server.requests) == 1
    scan("in/done/lease.tiff", 2, 6)
    [document] = run(server, "in/done", pages="2")
    assert (len(server.requests), len(pages_of(document))) == (1, 2)


def test_deleting_a_mirrored_folder_deletes_its_text(server):
    scan("in/staff/c.tiff", 5)
    run(server, keep_folders=True)
    shutil.rmtree("out/staff")
    assert holders(5) == []


def test_a_file_that_was_damaged_for_a_while_has_its_values_again(server):
    content = Path("in/b.tiff").read_bytes()
    Path("in/b.tiff").write_bytes(b"")
    run(server, schema=SCHEMA)
    assert (rows()[1][1], rows()[1][2].startswith("failed")) == ("", True)
    Path("in/b.tiff").write_bytes(content)
    assert (run(server)[1].fields, rows()) == ({"ticket": secret(4)}, FIRST_ROWS)


def test_edited_tables_are_named_after_a_rename_and_a_change(server, caplog):
    for name in ("b_files/table-1.csv", "fields.csv"):
        with Path("out", name).open("a") as file:
            file.write("mine")
    os.rename("in/b.tiff", "in/c.tiff")
    run(server)
    scan("in/c.tiff", 5)
    [document] = run(server, "in/c.tiff")
    assert holders(4) == ["out/b_files/table-1.csv", "out/fields.csv"]
    assert ["b_files/table-1.csv was edited" in warning for warning in document.warnings] == [True]
    assert "'out/fields.csv' was edited" in caplog.text


def test_the_name_beside_an_edited_markdown_has_chunks_and_tables_too(server):
    Path("out/b.md").write_text("mine")
    [document] = run(server, "in/b.tiff")
    assert (document.chunks.name, len(document.tables), server.requests) == ("b-2.chunks.jsonl", 1, [])


def test_going_back_to_earlier_options_reads_nothing_again(server):
    run(server, prompt="Another reading.")
    os.rename("in/a.tiff", "in/c.tiff")
    run(server, prompt="Another reading.")
    run(server)
    assert server.requests == []


def test_a_missing_file_keeps_its_values_and_is_flagged_for_one_run(server):
    os.rename("in/a.tiff", "archived.tiff")
    run(server, ["in/a.tiff", "in/mistyped.tiff"], schema=SCHEMA)
    flagged = [(source, value, "No such file" in flags) for source, value, flags in rows()]
    assert flagged == [
        ("in/a.tiff", secret(2), True),
        ("in/b.tiff", secret(4), False),
        ("in/mistyped.tiff", "", True),
    ]
    run(server, schema=SCHEMA)
    assert rows() == FIRST_ROWS


def test_an_empty_folder_has_no_row_and_a_damaged_file_has_one(server):
    os.mkdir("empty")
    [document] = run(server, "empty", schema=SCHEMA)
    assert (len(document.errors), rows()) == (1, FIRST_ROWS)
    Path("in/torn.pdf").write_bytes(b"%PDF-1.4 and no more")
    run(server, schema=SCHEMA)
    shutil.copytree("in", "again")
    run(server, "again", schema=SCHEMA)
    assert [row[0] for row in rows()] == ["again/a.tiff", "again/b.tiff", "again/torn.pdf"]


@pytest.mark.parametrize("name", ["page-1-1.png", "page-1-boxes.jpg"])
@pytest.mark.parametrize("options", [{"draw": True}, {"prompt": "Again."}], ids=str)
def test_an_edited_picture_stays_and_stays_linked(server, name, options):
    picture = Path("out/a_files", name)
    picture.write_bytes(b"retouched")
    Path("out/a_files/page-2-boxes.jpg").unlink()
    before = visible()
    [document] = run(server, "in/a.tiff", **options)
    assert (picture.read_bytes(), f"a_files/{name}" in document.json.read_text()) == (b"retouched", True)
    assert visible() == sorted([*before, "a_files/page-2-boxes.jpg"])


def test_a_new_picture_goes_beside_an_edited_one(server):
    Path("out/a_files/page-1-1.png").write_bytes(b"retouched")
    Path("out/a_files/page-9-9.png").write_bytes(b"mine")
    scan("in/a.tiff", 5)
    [document] = run(server, "in/a.tiff")
    assert "![](a_files/page-1-1-2.png)" in document.markdown.read_text()
    assert Image.open("out/a_files/page-1-1-2.png").size == (20, 20)
    assert [Path("out/a_files", name).read_bytes() for name in ("page-1-1.png", "page-9-9.png")] == [
        b"retouched",
        b"mine",
    ]
    assert ["page-1-1.png was edited" in warning for warning in document.warnings] == [True]


@pytest.mark.parametrize("options", [EVERYTHING, {}, {"pages": "2"}], ids=["same options", "none", "a page"])
def test_a_changed_file_leaves_none_of_its_old_text(server, options, caplog):
    run(server, prompt="Another reading.")
    run(server)
    scan("in/a.tiff", 3, 5)
    [document] = run(server, "in/a.tiff", **options)
    assert (holders(2), document.markdown.name, document.errors) == ([], "a.md", [])
    assert [page["elements"][1]["text"] for page in pages_of(document)] == [
        f"Ticket: {secret(n)}" for n in (3, 5)
    ]
    assert len([request for request in server.requests if "response_format" not in request.body]) == 1
    assert "'in/a.tiff' has changed, so its earlier results are replaced" in caplog.messages


def test_old_text_stays_only_in_what_the_user_edited_and_that_is_named(server):
    with Path("out/b.md").open("a") as file:
        file.write("My note.")
    run(server)
    scan("in/b.tiff", 5)
    [document] = run(server, "in/b.tiff")
    assert (holders(4), document.markdown.name) == (["out/b.md"], "b-2.md")
    assert ["out/b.md was edited" in warning for warning in document.warnings] == [True]


def test_a_changed_file_replaces_nothing_until_a_page_of_it_is_read(server):
    before = Path("out/a.md").read_text()
    scan("in/a.tiff", 5, 6)
    server.answer = lambda _: 500
    [document] = run(server, "in/a.tiff")
    assert ("earlier results stay" in document.errors[-1], Path("out/a.md").read_text()) == (True, before)
    server.answer = lambda request: answer(request) if request.image.width == 5 * 28 else 500
    [document] = run(server, "in/a.tiff")
    assert (document.pages, holders(2), holders(3)) == ([1], [], [])


def test_a_file_that_changes_during_the_run_is_not_mixed(server):
    def replace_file(request):
        scan("in/c.tiff", 7, 8, 9)
        return answer(request)

    scan("in/c.tiff", 5, 6)
    server.answer = replace_file
    [document] = run(server, "in/c.tiff", batch_size=1)
    assert (document.pages, len(document.errors)) == ([1], 1)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("change", ["content", "name", "content beside an edit"])
def test_a_run_that_is_killed_at_any_step_is_finished_by_the_next(server, monkeypatch, change):
    if change == "name":
        os.rename("in/b.tiff", "in/c.tiff")
    else:
        scan("in/b.tiff", 5)
    if change == "content beside an edit":
        Path("out/b.md").write_text("mine")
    shutil.copytree("out", "before")
    run(server, schema=SCHEMA)
    expected = {name: Path("out", name).read_bytes() for name in visible()}

    for last_step in itertools.count():
        shutil.rmtree("out")
        shutil.copytree("before", "out")
        steps = itertools.count()

        def mortal(operation, steps=steps, last_step=last_step):
            def perform(*arguments, **options):
                if next(steps) >= last_step:
                    raise Killed
                return operation(*arguments, **options)

            return perform

        with monkeypatch.context() as patch:
            for name in ("replace", "rename", "rmdir"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            patch.setattr(Path, "replace", lambda path, target: os.replace(path, target))
            try:
                run(server, "in/c.tiff" if change == "name" else "in/b.tiff", schema=SCHEMA)
                break
            except Killed:
                pass
        run(server, schema=SCHEMA)
        assert {name: Path("out", name).read_bytes() for name in visible()} == expected, last_step
        assert bool(holders(4)) == (change == "name"), last_step
    assert last_step > 10


@pytest.mark.parametrize("seed", range(4))
def test_after_any_moves_and_changes_the_folder_is_like_a_new_one(server, seed):
    chance = random.Random(seed)
    tickets = itertools.count(5)
    contents = {"a": [2, 3], "b": [4]}
    inbox = "in"
    for step in range(6):
        name = chance.choice(sorted(contents))
        action = chance.choice(["change", "rename", "add", "move folder"])
        if action == "change":
            contents[name] = [*contents[name][1:], next(tickets)]
            scan(f"{inbox}/{name}.tiff", *contents[name])
        elif action == "rename":
            contents[f"new{step}"] = contents.pop(name)
            os.rename(f"{inbox}/{name}.tiff", f"{inbox}/new{step}.tiff")
        elif action == "add":
            contents[f"new{step}"] = [next(tickets), contents[name][0]]
            scan(f"{inbox}/new{step}.tiff", *contents[f"new{step}"])
        else:
            os.rename(inbox, f"in{step}")
            inbox = f"in{step}"
        run(server, inbox, **EVERYTHING)

    run(server, inbox, "fresh", **EVERYTHING)
    assert (visible(), sorted(rows())) == (visible("fresh"), sorted(rows("fresh")))
    for name in set(visible()) - {"fields.csv"}:
        assert Path("out", name).read_bytes() == Path("fresh", name).read_bytes()
    present = set(itertools.chain(*contents.values()))
    assert {number for number in range(2, next(tickets)) if holders(number)} == present


def test_a_csv_that_cannot_be_written_gives_status_1_and_the_documents(server, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stored_rows, "write_atomically", full)
    Path("schema.json").write_text('{"type": "object", "properties": {"ticket": {"type": "string"}}}')
    flags = [
        "--server",
        server.url,
        "--family=dots.ocr",
        "--prompt=Go.",
        "--no-check",
        "--schema=schema.json",
    ]
    result = CliRunner().invoke(app, ["parse", "model", "in", "-o", "out", *flags])
    assert (result.exit_code, result.stdout.split()) == (1, ["out/a.md", "out/b.md"])
    assert "error: cannot write fields.csv: No space left on device" in caplog.messages
    assert rows() == FIRST_ROWS


def test_no_page_is_sent_once_the_disk_is_full(server, monkeypatch):
    def fill_disk(request):
        monkeypatch.setattr(Path, "write_bytes", full)
        return answer(request)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    scan("in/c.tiff", *range(5, 12))
    server.answer = fill_disk
    [document] = run(server, "in/c.tiff", batch_size=1)
    assert (len(server.requests), document.pages) == (1, [])
    assert all("No space left" in error for error in document.errors)


def test_recorded_names_cannot_lead_out_of_the_folder(server):
    outside = shutil.copy("out/b.md", "notes.md")
    record = Path("out/.fastdeploy-vl/b/files.json")
    record.write_text(record.read_text().replace('"b.md"', '"../notes.md"'))
    Path("out/b.md").unlink()
    run(server)
    assert Path(outside).exists()


def test_a_folder_of_a_later_release_is_refused(server):
    Path("out/.fastdeploy-vl/.version").write_text('{"version": 99}')
    with pytest.raises(InputError, match="a later release"):
        run(server)


def test_each_name_is_looked_at_once_however_many_files_share_it(tmp_path, monkeypatch):
    looks = []
    open_slot = migration.open_slot
    monkeypatch.setattr(migration, "open_slot", lambda *place: looks.append(place) or open_slot(*place))
    sources = [tmp_path / str(number) / "scan.png" for number in range(50)]
    names = ["scan", *(f"scan-{number}" for number in range(2, 51))]
    for order in (1, -1):  # A later run finds each file's own name.
        catalog = Catalog(tmp_path / "out", sources, stored_rows.Rows(tmp_path / "out"))
        claims = [
            catalog.claim(source, source.parent.name, tmp_path / "out", source.stem)
            for source in sources[::order]
        ]
        assert [claim.slot.name for claim in claims] == names[::order]
    assert len(looks) < 3 * len(sources)


def test_a_run_looks_at_no_other_document(server, monkeypatch):
    looks = []
    open_slot = migration.open_slot
    monkeypatch.setattr(
        migration, "open_slot", lambda folder, name: looks.append(name) or open_slot(folder, name)
    )
    run(server, scan("in/c.tiff", 5))
    assert looks == ["c"]
