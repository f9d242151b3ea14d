"""Tests that text from a PDF's words shows as it is printed, and goes on across columns and pages."""

import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_vl.core.tables import Cell
from fastdeploy_vl.documents.export.spreadsheets import grid_of
from tests.documents import test_markdown
from tests.documents.layouts import line, markdown, rendered


def shown(*elements):
    return html.unescape(re.sub("<[^>]+>", "", rendered(elements))).strip()


@pytest.mark.parametrize(
    "text",
    [
        "**bold**, *italic*, the *n*th, `code`, ~~struck~~ and [a link](https://a.test/a_b~c)",
        "在~~六十~~三十天内, ~~10\\~20~~",
        "15$^{2}$, $^{a}$15 and H$_{2}$O for \\$5 or \\$9",
        r"\[x = 1\] and \[a\_b\]",
        r"Use `\title{<x>}` here",
        "```tex\n\\title{<x>} $a$ [b](c)\n```",
        "````\n```\n<a>\n```\n````",
    ],
)
def test_markup_reaches_the_markdown_as_it_is(text):
    assert markdown([line(text, size=10)]) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\<Your title> and \<b> and \<table>\<td>a", "<Your title> and <b> and <table><td>a"),
        (r"\\title{\<x>} and \\url{\<y>} for \$5", r"\title{<x>} and \url{<y>} for $5"),
        (r"`\url{<x>}` or `a[0](<b)` at [this](https://a.test)", r"\url{<x>} or a[0](<b) at this"),
        (r"`\url{a}` and `$<x>$`", r"\url{a} and $<x>$"),
        (r"``a`<x>`` and \[1\](b) and \[2\]: c", "a`<x> and [1](b) and [2]: c"),
    ],
)
def test_printed_signs_show_as_text(text, expected):
    assert shown(line(text, size=10)) == expected


@pytest.mark.parametrize("span", ["", ' colspan="2"'])
@pytest.mark.parametrize(
    "text", ["<Your title>", r"\url{<x>}", "__init__ *a* `b` ~~c~~", "[a](https://a.test)"]
)
def test_a_printed_cell_shows_as_text(text, span):
    table = f"<table><tr><td{span}>{html.escape(text)}</td></tr></table>"
    assert shown(line(table, category="Table", size=10)) == text


def test_a_printed_cell_keeps_its_tags_and_math():
    cell = r"15<sup>2</sup> H<sub>2</sub> <s>60</s><br>$\frac{a_1}{b}$"
    table = line(f"<table><tr><td>{cell}</td></tr></table>", category="Table", size=10)
    assert markdown([table]) == f"| {cell} |\n| --- |"


def test_in_a_csv_marks_stay_apart_and_struck_text_stays_struck():
    cells = ["15<sup>2</sup>", "<sup>1</sup>15", "<s>60</s> 30"]
    assert list(grid_of([[Cell(text) for text in cells]])) == [["15^2", "^1 15", "~~60~~ 30"]]


FRAGMENTS = [*test_markdown.ATTACKS, "`<img src=x>`", "``", "\\<", "````\n", "\n````"]
printed_elements = st.builds(
    line,
    st.tuples(st.sampled_from(["", "- "]), *[st.sampled_from(["", *FRAGMENTS])] * 6).map("".join),
    left=st.sampled_from([100, 140, 180]),
    category=st.sampled_from(["Text", "Table", "List-item", "Footnote"]),
    size=st.sampled_from([None, 10]),
)


@settings(max_examples=500)
@given(st.lists(printed_elements, min_size=1, max_size=4))
def test_no_printed_or_indented_markup_becomes_active(page):
    page_html = test_markdown.RENDERER.render(markdown([*page, line("End")]))
    test_markdown.Audit().feed(page_html)
    assert page_html.endswith("<p>End</p>\n")


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        ("It was **very**", "*high* today.", "It was **very** *high* today."),
        ("Call `open`", "[and wait](https://a.test).", "Call `open` [and wait](https://a.test)."),
        ("See [this](https://a.test)", "~~or~~ that.", "See [this](https://a.test) ~~or~~ that."),
        ("The tide$^{4}$", "rose.", "The tide$^{4}$ rose."),
        ("So $x = 1$", "holds.", "So $x = 1$ holds."),
        ("It is **inter-**", "**national** law.", "It is **international** law."),
        ("It rose.$^{4}$", "it fell.", None),
        ("**It rose.**", "*it fell.*", None),
        ("**Kind regards**", "**Chapter two**", None),
    ],
)
def test_paragraphs_with_markup_at_a_page_break(first, second, joined):
    assert markdown([line(first, size=10)], [line(second, size=10)]) == (joined or f"{first}\n\n{second}")


UNFINISHED = "The boats stayed in the harbour for the whole of that week because"


def test_a_paragraph_goes_on_in_the_next_column():
    between = [line("1 A note.", 1250, 100, 480, category="Footnote"), line("APPENDIX", 50, 700, 900)]
    page = [line(UNFINISHED, 1100, 100, 480), *between, line("it blew.", 200, 520, 900)]
    assert markdown(page) == f"{UNFINISHED} it blew.\n\n1 A note.\n\nAPPENDIX"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Sold by", line("eastern boats Ltd.", 200, 520, 900)),
        (UNFINISHED, line("cod herring plaice", 200, 520, 900)),
        (UNFINISHED, line("it blew.", 1100, 520, 900)),
        (UNFINISHED, line("it blew.", 1150, 100, 480)),
    ],
)
def test_labels_cells_and_paragraphs_of_one_column_stay_apart(first, second):
    assert markdown([line(first, 1100, 100, 480), second]) == f"{first}\n\n{second.text}"


def table(first_row, top, right=900, **typeset):
    cells = "".join(f"<td>{text}</td>" for text in first_row.split())
    text = f"<table><tr>{cells}</tr><tr><td>Honey</td><td>Gate</td></tr></table>"
    return line(text, top, right=right, height=200, category="Table", **typeset)


AT_FOOT = table("Stall Place", 1050, size=10, column_edges=(300,))


@pytest.mark.parametrize(
    ("first_page", "second_page", "count"),
    [
        ([AT_FOOT], [table("Toys Yard", 150)], 1),
        ([AT_FOOT], [table("Toys Yard", 150, right=700)], 2),
        ([AT_FOOT], [table("Toys Yard", 150, right=700, size=10, column_edges=(305,))], 1),
        ([AT_FOOT], [table("Risk Level", 150, size=10, column_edges=(600,))], 2),
        ([AT_FOOT], [table("Stall Place", 150, size=10, column_edges=(600,))], 1),
        ([AT_FOOT], [table("Stall Place", 800)], 2),
        ([table("Stall Place", 200)], [table("Stall Place", 150)], 2),
        ([table("Stall Place", 200)], [line("Table 1 (continued)", 200), table("Stall Place", 250)], 1),
        (
            [table("Stall Place", 600), line("Notes.", 900, height=400, category="Footnote")],
            [table("Toys Yard", 150)],
            1,
        ),
    ],
)
def test_only_a_table_that_goes_on_is_joined(first_page, second_page, count):
    assert rendered(first_page, second_page).count("<table>") == count
