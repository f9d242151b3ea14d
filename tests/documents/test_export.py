"""Tests how pages are joined, and how a document is exported as chunks and as CSV."""

import csv
import io
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.export.blocks import blocks_of, markdown_of
from fastdeploy_vl.documents.export.chunks import MAX_CHUNK_CHARACTERS, chunks_of
from fastdeploy_vl.documents.export.spreadsheets import as_csv, grid_of
from fastdeploy_vl.documents.records import PageResult


def pages(*contents):
    """Builds numbered pages. Each is given as a list of texts, or of (category, text) pairs."""
    built = []
    for number, items in enumerate(contents, 1):
        elements = []
        for index, item in enumerate(items):
            category, text = item if isinstance(item, tuple) else ("Text", item)
            elements.append(Element(category, text, (0, index, 9, index + 1)))
        built.append(PageResult(number, elements=elements))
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
    for between in ([], [PageResult(2, error="lost")]):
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


def through_csv(text):
    """Returns a cell's text as it is read back from a CSV file."""
    file = io.StringIO(as_csv([[text]]).decode("utf-8-sig"), newline="")
    [[cell]] = csv.reader(file)
    return cell


SPACES = [" ", "\N{NO-BREAK SPACE}", "\N{THIN SPACE}", "\N{NARROW NO-BREAK SPACE}", "\N{FIGURE SPACE}"]
NUMBERS = ["-5", "- 5", " -5 ", "-.5", "-1.5e-3", "-1'234.50", "-1,23,456.00", "-0.123 45", "\uff0d\uff15"]
PREFIXED_AMOUNTS = ["-€5", "-₹ 5", "-CHF 5", "-R$ 5,00", "-R$5,00", "-US$1,200", "-kr. 5", "-zł 5"]
SUFFIXED_AMOUNTS = ["-5 €", "-5€", "-5 EUR", "-5 kr", "-5,- €", "-5.-", "-1,2 Mio. €", "-500円", "-5 रुपये"]
MEASUREMENTS = ["+3.2 %", "-2 % p.a.", "-5 °C", "-12 kg", "-3 km/h", "-4 m²", "-9.8 m/s^2", "-5 ± 0.3"]
SIGNS = ["-", "+", "---", "++", "+/-", "+/- 5"]


@pytest.mark.parametrize("text", NUMBERS + PREFIXED_AMOUNTS + SUFFIXED_AMOUNTS + MEASUREMENTS + SIGNS)
def test_a_signed_amount_reaches_the_csv_as_it_is(text):
    assert through_csv(text) == text


REFERENCES = ["=A1", "-A1", "-E1", "-e1", "-$A$1", "-$A1", "-R$5", "-EUR5", "-R1C1", "-1:1", "-5 A1", "-5%A1"]
NAMES = ["-total", "-EUR4.70", "-5/kg", "-5%/a", "-5.-EUR", "-S/ 5"]
CALLS = ["@SUM(1)", "-SUM(1)", "-SUM (1)", "-5 SUM(1)", "-5+cmd|' /C calc'!A0", "-5 cmd|a!b"]
ARITHMETIC = ["=5", "=-5", "--5", "-1+1", "-1-1", "-1/2", "-2*3", "-10^3", "-1&1", "-1=1", "-1e3-1", "-(5)"]
TELEPHONE_NUMBERS = ["+49 30 1", "+1 555 0100", "+1-555-0100", "+44 (20) 7946"]


@pytest.mark.parametrize("text", REFERENCES + NAMES + CALLS + ARITHMETIC + TELEPHONE_NUMBERS)
def test_what_a_spreadsheet_would_evaluate_gets_an_apostrophe(text):
    assert through_csv(text) == f"'{text}"


@pytest.mark.parametrize("separator", [";", "\t", "\n", "\r"])
def test_an_amount_hides_no_formula_after_a_separator(separator):
    assert through_csv(f"-5 €{separator}=A1") == f"'-5 €{separator}'=A1"


@st.composite
def printed_amounts(draw):
    """Draws a signed amount in one of the ways that countries print them."""
    space = draw(st.sampled_from(SPACES))
    sign = draw(st.sampled_from(["-", "+", f"-{space}"]))
    group_separator, point = draw(
        st.sampled_from([("", "."), (",", "."), (".", ","), ("'", "."), (space, ",")])
    )
    number = f"{draw(st.integers(0, 10**12)):,}".replace(",", group_separator)
    if draw(st.booleans()):
        number += f"{point}{draw(st.integers(0, 99)):02}"
    form = draw(
        st.sampled_from(["#", "$#", "€ #", "CHF #", "R$ #", "#%", "# %", "# €", "# EUR", "# °C", "#kg"])
    )
    return sign + form.replace(" ", space).replace("#", number)


@settings(max_examples=500)
@given(printed_amounts())
def test_any_printed_amount_reaches_the_csv_as_it_is(amount):
    assert through_csv(amount) == amount


@settings(max_examples=500)
@given(
    printed_amounts(),
    st.sampled_from(["", " "]),
    st.sampled_from("+-*/^&=<>:|!"),
    st.sampled_from(["1", "A1", "$B$2", "SUM(1)", "cmd|a!b", '"a"']),
)
def test_any_amount_with_an_operation_gets_an_apostrophe(amount, space, operator, operand):
    text = space.join([amount, operator, operand])
    assert through_csv(text) == f"'{text}"


@settings(max_examples=1000)
@given(st.sampled_from("-+"), st.text("15.,eAm $€%-+/()|!=;\t", max_size=6))
def test_no_signed_cell_without_an_apostrophe_has_a_call_or_starts_with_a_reference(sign, rest):
    cell = through_csv(sign + rest)
    if not cell.startswith("'"):
        assert not set(cell) & set("()|!=;\t")
        assert not re.match(r"[-+ ]+\$?[A-Za-z]+\$?\d+(?![\d.,])", cell)


@pytest.mark.parametrize("unit", ["1", "1,", " ", " 123", "a", "a.", "-", "+/-", "€", "\u0e3f", "\u09f3"])
def test_time_is_linear_however_long_a_cell_looks_like_an_amount(unit):
    def seconds(count):
        start = time.process_time()
        for prefix in ("-", "-1"):
            as_csv([[f"{prefix}{unit * count}("]])
        return time.process_time() - start

    assert seconds(20_000) < 30 * seconds(2000) + 0.2  # Quadratic time would be 100 times as long.


def joined_rows(*contents):
    """Returns the rows of the one table that the pages hold, in the notation of `table`."""
    [block] = blocks_of(pages(*contents), margins=False)
    return [" ".join(cell.text for cell in row) for row in block.rows]


@pytest.mark.parametrize("marked_as_header", [False, True])
@pytest.mark.parametrize(
    "rows_by_page",
    [
        [["Ticket 2.50"] * 3, ["Ticket 2.50"] * 3, ["Ticket 2.50"]],
        [["Ticket 2.50"], ["Ticket 2.50"]],
        [["Ticket 2.50", "Coffee 3"], ["Ticket 2.50", "Tea 2"]],
        [["Ticket paid"] * 2, ["Ticket paid"] * 2],
        [["Ticket paid"], ["Ticket paid"]],
        [["Ticket paid", "Coffee open"], ["Ticket paid", "Ticket paid"]],
        [["Ada 1990", "Bob 1985"], ["Ada 1990", "Eve 2001"]],
        [["01.03.2024 open", "02.03.2024 shut"], ["01.03.2024 open"]],
    ],
)
def test_a_row_of_data_that_starts_two_pages_is_not_taken_for_a_header(rows_by_page, marked_as_header):
    contents = [[table(*rows, header=marked_as_header)] for rows in rows_by_page]
    assert joined_rows(*contents) == [row for rows in rows_by_page for row in rows]


@pytest.mark.parametrize("marked_as_header", [False, True])
@pytest.mark.parametrize(
    "header", ["Item Price", "Item 2024", "Item 2023/24", "Item 31.12.2024", "Item £'000"]
)
def test_a_repeated_header_goes_and_the_equal_rows_under_it_stay(header, marked_as_header):
    page = [table(header, "Ticket 2.50", "Ticket 2.50", header=marked_as_header)]
    assert joined_rows(page, page, page) == [header] + ["Ticket 2.50"] * 6


def test_a_header_alone_at_the_end_of_a_page_is_not_repeated():
    rows = joined_rows([table("Item Price")], [table("Item Price", "Ticket 2.50")])
    assert rows == ["Item Price", "Ticket 2.50"]


def test_a_repeated_header_goes_with_its_row_of_column_numbers():
    header = "<tr><th>Item<th>Price<tr><th>1<th>2"
    page = [("Table", f"<table>{header}<tr><td>Ticket<td>2.50</table>")]
    assert joined_rows(page, page) == ["Item Price", "1 2", "Ticket 2.50", "Ticket 2.50"]


def test_equal_rows_stay_when_every_row_is_marked_as_a_header():
    page = [("Table", "<table><tr><th>Item<th>Price<tr><th>Ticket<th>2.50</table>")]
    assert joined_rows(page, page) == ["Item Price", "Ticket 2.50", "Ticket 2.50"]


@pytest.mark.parametrize(
    "element",
    [
        table(*["Ticket 2.50"] * 30),
        ("Table", "<fcel>Ticket<fcel>2.50<nl>" * 30),
        ("Text", "| Ticket | 2.50 |\n|---|---|\n" + "| Ticket | 2.50 |\n" * 29),
        ("Chart", "Ticket | 2.50\n" * 30),
    ],
    ids=["html", "otsl", "pipes", "chart"],
)
def test_every_export_keeps_all_equal_rows(element):
    blocks = list(blocks_of(pages([element], [element]), margins=False))
    csv_files = [as_csv(grid_of(rows)) for block in blocks for rows in block.tables()]
    assert b"".join(csv_files) == b'"Ticket","2.50"\r\n' * 60
    assert "".join(markdown_of(blocks)).count("Ticket") == 60
    assert sum(chunk["text"].count("Ticket") for chunk in chunks_of(blocks, "a.pdf")) == 60
