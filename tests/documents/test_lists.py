"""Tests that lists are nested as they are printed, by what a Markdown parser makes of them."""

import pytest

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.export.blocks import blocks_of, markdown_of
from tests.documents.layouts import RENDERER, chunks, line, markdown, numbered


def items(*texts_and_lefts, width=300):
    """Builds a column of items from texts and their left edges."""
    pairs = zip(texts_and_lefts[::2], texts_and_lefts[1::2], strict=True)
    return [
        line(text, 300 + 30 * row, left, left + width, category="List-item")
        for row, (text, left) in enumerate(pairs)
    ]


def depths(text):
    """Returns the depth of each list item that a parser finds."""
    return [token.level // 2 for token in RENDERER.parse(text) if token.type == "list_item_open"]


def test_items_are_tight_and_indented_as_commonmark_needs():
    page = items(
        "9. Open:", 100, "- a) top", 140, "- hinge", 180, "- b) floor", 141, "10. Shut", 90, "- [x] ok", 140
    )
    expected = "9. Open:\n   - a) top\n     - hinge\n   - b) floor\n10. Shut\n    - [x] ok"
    assert markdown(page) == expected
    assert depths(expected) == [0, 1, 2, 1, 0, 1]
    assert [chunk["text"] for chunk in chunks(page)] == [expected]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (items("- a", 100, "- b", 106, "- c", 98), [0, 0, 0]),
        (items("- a", 100, "- b", 130, "- c", 160, "- d", 100), [0, 1, 2, 0]),
        (items("- a", 130, "- b", 100, "- c", 130), [0, 0, 1]),
        (items("- vii. a", 110, "- viii. b", 100, "- ix. c", 120), [0, 0, 0]),
        (items("- a", 100, "4. b", 130, "5. c", 130), [0, 1, 1]),
        (items("1. a", 100, "1. b", 130, "2. c", 130, "2. d", 100), [0, 1, 1, 0]),
        (items("1. a", 100, "- a) b", 100, "- i) c", 100, "- b) d", 100, "2. e", 100), [0, 1, 2, 1, 0]),
        (items("- h) a", 100, "- i) b", 100), [0, 0]),
        (items("1. a:", 100, "- b", 100, "- c", 100, "2. d", 100), [0, 1, 1, 0]),
        (items("- a", 100, "1. b", 100), [0, 0]),
    ],
)
def test_depths(page, expected):
    assert depths(markdown(page)) == expected


def test_without_boxes_the_markers_nest():
    page = [Element("List-item", text, None) for text in ("1. a", "- a) b", "- b) c", "2. d")]
    assert depths(markdown(page)) == [0, 1, 1, 0]


def test_right_to_left_items_are_indented_from_the_right():
    edges = [(700, 900), (300, 860), (750, 860), (200, 900)]
    page = [line("- שלום", 300 + 30 * row, *edge, category="List-item") for row, edge in enumerate(edges)]
    assert depths(markdown(page)) == [0, 1, 1, 0]


@pytest.mark.parametrize("on_next_page", [False, True])
@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (["- c", 580, "- d", 550], [1, 0]),
        (["- c", 550, "- d", 580], [0, 1]),
        (["- c", 550, "- d", 550], [0, 0]),
    ],
)
def test_a_list_goes_on_in_the_next_column_or_page(rest, expected, on_next_page):
    first = items("- a", 100, "- b", 130)
    pages = [first, items(*rest)] if on_next_page else [first + items(*rest)]
    assert depths(markdown(*pages)) == [0, 1, *expected]


def test_a_page_of_nothing_but_inner_items_stays_inside():
    assert depths(markdown(items("- a", 100, "- b", 130), items("- c", 130, "- d", 130))) == [0, 1, 1, 1]


def test_footnotes_and_page_markers_do_not_end_a_list():
    first = [*items("10. a", 100, "- a) b", 140), line("A note.", 1200, category="Footnote")]
    blocks = blocks_of(numbered(first, items("- b) c", 200, "11. d", 160)), margins=False, markers=True)
    text = "".join(markdown_of(blocks))
    assert depths(text) == [0, 1, 1, 0]
    assert "<p>A note.</p>" in RENDERER.render(text)


@pytest.mark.parametrize(("left", "expected"), [(100, [0, 0]), (130, [0, 1])])
def test_only_an_indented_paragraph_belongs_to_the_list(left, expected):
    outer, _, inner = items("- a", 100, "", 0, "- b", 130)
    assert depths(markdown([outer, line("More.", 330, left), inner])) == expected


def test_a_chunk_that_begins_inside_a_list_is_no_code():
    page = items("10. Outer", 100, *[f"- {'word ' * 150}", 140] * 4)
    assert [depths(chunk["text"]) for chunk in chunks(page)] == [[0, 1, 1], [0, 0]]
