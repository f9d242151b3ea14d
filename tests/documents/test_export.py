"""Tests how pages are joined, and how a document is exported as chunks and as CSV."""

import csv
import io

import pytest

from fastdeploy_vl.documents.export.blocks import blocks_of, markdown_of
from fastdeploy_vl.documents.export.chunks import MAX_CHUNK_CHARACTERS, chunks_of
from fastdeploy_vl.documents.export.spreadsheets import as_csv


def pages(*contents):
    """Builds numbered pages. Each is given as a list of texts, or of (category, text) pairs."""
    built = []
    for number, items in enumerate(contents, 1):
        elements = []
        for index, item in enumerate(items):
            category, text = item if isinstance(item, tuple) else ("Text", item)
            elements.append({"category": category, "text": text, "box": [0, index, 9, index + 1]})
        built.append({"page": number, "elements": elements})
    return built


def markdown(*contents, margins=False, markers=False):
    blocks = blocks_of(pages(*contents), margins=margins, markers=markers)
    return "".join(markdown_of(blocks)).strip()


def table(*rows, header=False):
    """Builds a table element from rows whose cells are separated by spaces."""
    html_rows = []
    for index, row in enumerate(rows):
        tag = "th" if header and index == 0 else "td"
        cells = "".join(f"<{tag}>{text}</{tag}>" for text in row.split())
        html_rows.append(f"<tr>{cells}</tr>")
    return "Table", f"<table>{''.join(html_rows)}</table>"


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
    contents = (
        ["It rose and", ("Footnote", "1 Twice."), ("Page-footer", "1")],
        [("Page-header", "Tides"), "rose and"],
        ["fell.", "Then."],
    )
    assert markdown(*contents) == "It rose and rose and fell.\n\n1 Twice.\n\nThen."
    assert markdown(*contents, margins=True, markers=True).split("\n\n") == [
        "<!-- page 1 -->",
        "It rose and rose and fell.",
        "1 Twice.",
        "1",
        "<!-- page 2 -->",
        "Tides",
        "<!-- page 3 -->",
        "Then.",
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
    long = "The sea is wide. " * 300
    rows = [f"Gauge{n} {n}" for n in range(400)]
    contents = (
        [("Title", "# Tides"), ("Section-header", "## March"), long, table(*rows[:200])],
        [table(*rows[200:]), "## April\nCalm.\n\n# Ships\nFew."],
    )
    chunks = list(chunks_of(blocks_of(pages(*contents), margins=False), "a.pdf"))
    headings = [chunk["headings"] for chunk in chunks]
    assert headings == [["Tides", "March"]] * 4 + [["Tides", "April"], ["Ships"]]
    assert chunks[0]["text"].startswith("# Tides\n\n## March\n\nThe sea")
    for chunk in chunks[:3]:
        assert len(chunk["text"]) < MAX_CHUNK_CHARACTERS + 30
        assert chunk["text"].endswith(".")
    assert chunks[3]["text"].count("Gauge") == 400
    assert chunks[3]["pages"] == [1, 2]
    assert chunks[3]["boxes"] == [{"page": 1, "box": (0, 3, 9, 4)}, {"page": 2, "box": (0, 0, 9, 1)}]
    assert " ".join(chunk["text"] for chunk in chunks).split() == markdown(*contents).split()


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
