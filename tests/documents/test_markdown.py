"""Tests the Markdown that is written for an element, and that none of it can become active."""

import re
import time
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.core.tables import INLINE_TAGS
from fastdeploy_vl.documents.export.blocks import NO_PICTURES, blocks_of, markdown_of
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.models.otsl import otsl_to_html

RENDERER = MarkdownIt("commonmark").enable("table")
RENDERER.validateLink = lambda url: True  # It stands for a renderer that has no guard of its own.
HARMLESS_TAGS = {
    *INLINE_TAGS,
    "p",
    "a",
    "code",
    "pre",
    "table",
    "thead",
    "tbody",
    "tr",
    "td",
    "th",
    "blockquote",
    "ul",
    "li",
    "h1",
    "h2",
    "hr",
}


def element(category, text):
    return Element(category, text, None)


def page_markdown(elements, *, margins=True, pictures=NO_PICTURES):
    """Returns the Markdown of a document of one page, without its final line break."""
    blocks = blocks_of([PageResult(1, elements=elements)], margins=margins, pictures=pictures)
    return "".join(markdown_of(blocks)).removesuffix("\n")


def markdown(category, text):
    return page_markdown([element(category, text)])


@pytest.mark.parametrize(
    ("category", "text", "expected"),
    [
        ("Title", " # Tom & Jerry, 1 < 2\n", "# Tom & Jerry, 1 < 2"),
        ("Text", "H<sub>2</sub>O, `vector<int>` and <div>", "H<sub>2</sub>O, `vector<int>` and &lt;div>"),
        ("Text", "```c\n#include <a.h>\n```", "```c\n#include <a.h>\n```"),
        (
            "Text",
            r"If \( a<b \), see \[1\] and [this](https://a.test)",
            r"If $a< b$, see \[1\] and [this](https://a.test)",
        ),
        ("Text", "`$x$`", "$x$"),
        ("Text", "So:\n<table><tr><td>a</td></tr></table>\nEnd", "So:\n\n| a |\n| --- |\n\nEnd"),
        *(
            ("Formula", form % r"\frac{a}{b}", "$$\n\\frac{a}{b}\n$$")
            for form in ["%s", "$$%s$$", "\\[ %s \\]", "$%s$", "`%s`", "\\(%s\\)", "$$ %s"]
        ),
        ("Formula", "\\[ a \\\\[2pt]\n\n b \\] and $$c$$", "$$\na \\\\[2pt]\nb\n$$\n\nand\n\n$$\nc\n$$"),
        ("Formula", "$a$ or $b$", "$a$ or $b$"),
        (
            "Table",
            "<table><tr><th>a|b</th><th>$x<y$</th></tr><tr><td>1<br/>2 &amp; 3</td></tr></table>",
            "| a\\|b | $x< y$ |\n| --- | --- |\n| 1<br>2 & 3 |  |",
        ),
        ("Table", "<table><caption>T</caption><tr><td>a</td></tr><tr><td>b</t", "T\n\n| a |\n| --- |\n| b |"),
        (
            "Table",
            "<table onload=x><tr><td COLSPAN='2' style='a'>a<b</td></tr></table>",
            '<table><tr><td colspan="2">a&lt;b</td></tr></table>',
        ),
        ("Table", "| a |\n|---|", "| a |\n|---|"),
        ("Text", "From $5 to $9, or 3$ and 4$.", r"From \$5 to \$9, or 3\$ and 4\$."),
        ("Text", "It costs $5 if $x^2 = 4$.", r"It costs \$5 if $x^2 = 4$."),
        ("Text", "Both $2n$ and $a$ stay.", "Both $2n$ and $a$ stay."),
        ("Text", "10~20 or 30~40, ~~not~~ `a~b`", r"10\~20 or 30\~40, ~~not~~ `a~b`"),
        ("Text", "600*400*20 is *large*", r"600\*400\*20 is *large*"),
        ("Table", r"<fcel>6*4*2<fcel>\(a*b*c\) (x)<nl>", "| 6\\*4\\*2 | $a*b*c$ (x) |\n| --- | --- |"),
        ("Table", r"<fcel>\(x^2\)<lcel><nl>", '<table><tr><td colspan="2">$x^2$</td></tr></table>'),
        ("Chart", "Year | Sales\n2020 | 5", "| Year | Sales |\n| --- | --- |\n| 2020 | 5 |"),
    ],
)
def test_blocks(category, text, expected):
    assert markdown(category, text) == expected


def test_pictures_and_margins():
    header = element("Page-header", "Top")
    text = element("Text", "a")
    page = [header, element("Picture", ""), text]
    assert (
        page_markdown(page, margins=False, pictures={(1, 1): "my (1)/p.png"})
        == "![](my%20%281%29/p.png)\n\na"
    )
    assert page_markdown(page, margins=True) == "Top\n\na"


@pytest.mark.parametrize(
    ("reply", "rows"),
    [
        ("<fcel>A<lcel><nl><fcel>b<ecel><nl>", ['<td colspan="2">A</td>', "<td>b</td><td></td>"]),
        (
            "<fcel>A<lcel><fcel>1<nl><ucel><xcel><fcel>2<nl>",
            ['<td rowspan="2" colspan="2">A</td><td>1</td>', "<td>2</td>"],
        ),
        ("<fcel>a<ecel><ecel><nl><fcel>b<nl><fcel>c<nl>", ["<td>a</td>", "<td>b</td>", "<td>c</td>"]),
        (
            "<fcel>a<nl><fcel>b<fcel><x> & y<fc",
            ["<td>a</td><td></td>", "<td>b</td><td>&lt;x&gt; &amp; y</td>"],
        ),
        ("<lcel><ucel><nl>", ["<td></td><td></td>"]),
    ],
)
def test_otsl(reply, rows):
    assert otsl_to_html(reply) == f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>"


@given(st.lists(st.sampled_from(["<fcel>x", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<nl>"]), max_size=25))
def test_any_otsl_fills_a_rectangle_and_keeps_its_text(tokens):
    table = otsl_to_html("<fcel>x" + "".join(tokens))
    cells = re.findall(r'<td(?: rowspan="(\d+)")?(?: colspan="(\d+)")?>', table)
    assert table.count("x") == 1 + tokens.count("<fcel>x")
    slot_count = sum(int(rows or 1) * int(columns or 1) for rows, columns in cells)
    assert slot_count % table.count("<tr>") == 0


class Audit(HTMLParser):
    """Fails on any tag, attribute or link that could be active."""

    def handle_starttag(self, tag, attributes):
        assert tag in HARMLESS_TAGS
        for name, value in attributes:
            assert name in ("colspan", "rowspan", "class", "href", "title")
            assert name != "href" or value.startswith(("https://", "#"))


TAG_FRAGMENTS = [
    "<script>a</script>",
    "<img src=x onerror=a>",
    "<b onclick=a>",
    "&lt;svg&gt;",
    "<javascript:a>",
    "<",
    "svg>",
]
LINK_FRAGMENTS = [
    "[a](javascript:a)",
    "[a]",
    "(javascript:a)",
    ": javascript:a",
    "![a](https://a.test)",
    "[a](https://a.test)",
]
DELIMITERS = ["`", "```", "\n```\n", "~~~", "$", "$$", "\\", "\\[", "\\]", "!"]
SEPARATORS = ["\n", "\n\n", "\r", "|", "> ", "- ", " ", "<br>"]
TABLE_FRAGMENTS = ["<table><tr><td colspan=2>", "<td>", "</table>", "<fcel>", "<lcel>"]
ATTACKS = TAG_FRAGMENTS + LINK_FRAGMENTS + DELIMITERS + SEPARATORS + TABLE_FRAGMENTS

elements = st.builds(
    element,
    st.sampled_from(["Text", "Table", "Formula", "Chart"]),
    st.lists(st.sampled_from(ATTACKS), max_size=9).map("".join),
)


@settings(max_examples=500)
@given(st.lists(elements, min_size=1, max_size=3))
def test_no_markup_becomes_active_or_swallows_what_follows(page):
    rendered = RENDERER.render(page_markdown([*page, element("Text", "End")]))
    Audit().feed(rendered)
    assert rendered.endswith("<p>End</p>\n")


def test_latex_makes_no_links():
    assert markdown("Formula", r"\href{javascript:a}{b}") == "$$\n\\mathrm{href}{javascript:a}{b}\n$$"


@pytest.mark.parametrize("category", ["Text", "Table", "Formula"])
@pytest.mark.parametrize(
    "unit", [r"\[ x_", r"\( ", "$$ $ ", "` ", "\n```", "<table ", "<td>", "~~a ", "[a](", "<fcel>"]
)
def test_time_is_linear_however_many_delimiters_stay_open(category, unit):
    def seconds(count):
        start = time.process_time()
        markdown(category, f"{unit}word " * count)
        return time.process_time() - start

    assert seconds(8000) < 30 * seconds(800) + 0.2  # Quadratic time would be 100 times as long.
