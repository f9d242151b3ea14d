"""Joined pages, chunks, tables, folders, several servers and streaming."""

import csv
import io
import json
import threading

import pytest
from typer.testing import CliRunner

from fastdeploy_vl import FastDeployVLError, InputError, parse, read_pages
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.documents.backends import remote
from fastdeploy_vl.documents.export.blocks import blocks_of, markdown_of
from fastdeploy_vl.documents.export.chunks import MOST_CHARACTERS, chunks_of
from fastdeploy_vl.documents.export.spreadsheets import as_csv
from tests.documents.replaying import by_width, replaying, write_pdf


def pages(*each):
    """Each page is a list of texts, or of (category, text)."""
    pairs = [[one if isinstance(one, tuple) else ("Text", one) for one in page] for page in each]
    return [
        {
            "page": number,
            "elements": [
                {"category": c, "text": t, "box": [0, n, 9, n + 1]} for n, (c, t) in enumerate(page)
            ],
        }
        for number, page in enumerate(pairs, 1)
    ]


def markdown(*each, **options):
    return "".join(markdown_of(blocks_of(pages(*each), **{"margins": False} | options))).strip()


def table(*rows, header=False):
    cells = [
        "".join(f"<{tag}>{text}</{tag}>" for text in row.split())
        for n, row in enumerate(rows)
        for tag in ["th" if header and not n else "td"]
    ]
    return "Table", f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>"


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        ("The tide rose and", "fell again.", "The tide rose and fell again."),
        ("It is inter-", "national.", "It is international."),
        ("A well-known and well-", "known port.", "A well-known and well-known port."),
        ("Of the Franco-", "German kind.", "Of the Franco-German kind."),
        ("It rose for many days and for many nights until it had reached", "Paris.", "reached Paris."),
        ("潮水在三月上涨了很多天而且一直没有退下去的", "迹象。", "退下去的迹象。"),
        ("It is well-", "known.", "It is well-known."),
        ("Total due: 120.00", "paid by card", None),
        ("Sold on the web", "eBay order 12", None),
        ("The tide rose.", "it fell.", None),
        ("Kind regards", "Chapter two", None),
        ("# Tides", "and more", None),
        ("The steps are", "a) measure", None),
        ("Write to us at", "www.example.com", None),
    ],
)
def test_paragraphs_across_pages(first, second, joined):
    assert markdown([first], [second]).endswith(joined or f"{first}\n\n{second}")


def test_margins_footnotes_and_markers_follow_a_joined_paragraph():
    each = (
        ["It rose and", ("Footnote", "1 Twice."), ("Page-footer", "1")],
        [("Page-header", "Tides"), "rose and"],
        ["fell.", "Then."],
    )
    assert markdown(*each) == "It rose and rose and fell.\n\n1 Twice.\n\nThen."
    assert markdown(*each, margins=True, markers=True).split("\n\n") == [
        *("<!-- page 1 -->", "It rose and rose and fell.", "1 Twice.", "1"),
        *("<!-- page 2 -->", "Tides", "<!-- page 3 -->", "Then."),
    ]


def test_nothing_is_joined_over_a_page_that_is_missing():
    first, _, third = pages(["It rose and"], [], ["fell."])
    for between in ([], [{"page": 2, "error": "lost"}]):
        assert "and fell" not in "".join(markdown_of(blocks_of([first, *between, third], margins=False)))


@pytest.mark.parametrize(
    ("second", "tables"),
    [
        ([table("Gauge High", "Ramp 4.7", header=True)], ["Gauge Pier Ramp"]),
        ([table("Ramp 4.7", "Quay 4.1", header=True)], ["Gauge Pier Ramp Quay"]),
        ([("Caption", "Table 1 (continued)"), table("Ramp 4.7")], ["Gauge Pier Ramp"]),
        (["| Gauge | High |\n|---|---|\n| Ramp | 4.7 |\n\nThat is all."], ["Gauge Pier Ramp"]),
        ([table("Ship Flag", "Ada NO", header=True)], ["Gauge Pier", "Ship Ada"]),
        ([table("Ramp EUR4.70")], ["Gauge Pier Ramp"]),
        ([table("Region 2024", "North 7", header=True)], ["Gauge Pier", "Region North"]),
        ([table("Account 12345678")], ["Gauge Pier", "Account"]),
        (["## Continued operations", table("Gauge High", "Ramp 4.7")], ["Gauge Pier", "Gauge Ramp"]),
        ([table("Ramp 4.7 0.6")], ["Gauge Pier", "Ramp"]),
        ([("Caption", "Table 2"), table("Ramp 4.7")], ["Gauge Pier", "Ramp"]),
    ],
)
def test_tables_across_pages(second, tables):
    blocks = blocks_of(pages([table("Gauge High", "Pier 4.8", header=True)], second), margins=False)
    assert [" ".join(row[0].text for row in rows) for block in blocks for rows in block.tables()] == tables


def test_chunks_are_cut_at_headings_and_keep_tables_whole():
    long, rows = "The sea is wide. " * 300, [f"Gauge{n} {n}" for n in range(400)]
    each = (
        [("Title", "# Tides"), ("Section-header", "## March"), long, table(*rows[:200])],
        [table(*rows[200:]), "## April\nCalm.\n\n# Ships\nFew."],
    )
    chunks = list(chunks_of(blocks_of(pages(*each), margins=False), "a.pdf"))
    assert [chunk["headings"] for chunk in chunks] == [["Tides", "March"]] * 4 + [
        ["Tides", "April"],
        ["Ships"],
    ]
    assert chunks[0]["text"].startswith("# Tides\n\n## March\n\nThe sea")
    assert all(
        len(chunk["text"]) < MOST_CHARACTERS + 30 and chunk["text"].endswith(".") for chunk in chunks[:3]
    )
    assert (chunks[3]["text"].count("Gauge"), chunks[3]["pages"]) == (400, [1, 2])
    assert chunks[3]["boxes"] == [{"page": 1, "box": (0, 3, 9, 4)}, {"page": 2, "box": (0, 0, 9, 1)}]
    assert " ".join(chunk["text"] for chunk in chunks).split() == markdown(*each).split()


def test_a_chunk_of_joined_pages_has_its_own_pages():
    sentences = "The sea is wide. " * 200
    blocks = blocks_of(pages([f"{sentences}It rose and"], [f"fell. {sentences}"]), margins=False)
    assert [chunk["pages"] for chunk in chunks_of(blocks, "a.pdf")] == [[1], [1, 2], [2], [2]]


def test_a_pipe_table_keeps_cells_beyond_its_header():
    [block] = blocks_of(pages(["| a | b |\n|---|---|\n| **1.50** | x \\| y | z |"]), margins=False)
    assert [cell.text for cell in block.rows[1]] == ["1.50", "x | y", "z"]
    assert block.markdown().endswith("| z |")


def test_text_stays_text_in_a_spreadsheet():
    formulas = ["=1+1", "+49 30 1", "-A1", "@SUM(A1)", " =1", "\t=1", "\uff1d1", "-1+1"]
    [row] = csv.reader(io.StringIO(as_csv([[*formulas, "a;=1", "-5.2%", "-", 'é\n"']]).decode("utf-8-sig")))
    assert [cell[0] for cell in row[: len(formulas)]] == ["'"] * len(formulas)
    assert row[len(formulas) :] == ["a;'=1", "-5.2%", "-", 'é\n"']
    assert as_csv([["007", -5, 1.5, None, True, [1]]]) == b'"007",-5,1.5,"","true","[1]"\r\n'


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
        "files: 3 read (6 pages), 0 flagged, 1 failed, 1 skipped",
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
    assert "few of the PDF's words" in page.problems[0]
