"""DeepSeek-OCR's grounded replies, whole and broken. All of them were written for these tests."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_vl.documents.backends.runaways import RepetitionGuard
from fastdeploy_vl.models.deepseek_ocr.layout import read_layout, read_lines
from fastdeploy_vl.models.deepseek_ocr.references import END_TOKEN
from fastdeploy_vl.models.recipe import Answer, Ending

FRAME = (0, 0, 999, 999)  # So a box's pixels are its coordinates.
BOX = (10, 20, 300, 40)
OTHER = (10, 50, 300, 90)
THIRD = (10, 100, 300, 120)
TABLE = "<table><tr><td>Pier</td><td>Depth</td></tr><tr><td>North</td><td>4</td></tr></table>"
NO_BOX = "an element has no usable box"


def ref(label, *boxes):
    return f"<|ref|>{label}<|/ref|><|det|>{[list(box) for box in boxes or [BOX]]}<|/det|>\n"


def read(reply, reader=read_layout):
    elements, problems = reader(Answer(reply), FRAME)
    return [(each.category, each.text, each.box) for each in elements], problems


@pytest.mark.parametrize(
    ("label", "content", "category", "text"),
    [
        ("title", "# Harbour report  ", "Title", "# Harbour report"),
        ("title", "Harbour\nreport", "Title", "# Harbour report"),
        ("sub_title", "### 2.1 Tides", "Section-header", "### 2.1 Tides"),
        ("sub_title", "3. Piers ", "Section-header", "## 3. Piers"),
        ("text", "## Piers", "Section-header", "## Piers"),
        ("text", "# load the tides", "Text", "\\# load the tides"),
        ("text", "So \\(a +\nb\\) holds.", "Text", "So \\(a + b\\) holds."),
        ("text", "\\[ x = 1 \\]", "Formula", "x = 1"),
        ("text", "```html\n<table><td>a</td>\n```", "Code", "```html\n<table><td>a</td>\n```"),
        ("equation", "\\[\nh = a \\\\[2pt] + b\n\\]", "Formula", "h = a \\\\[2pt] + b"),
        ("equation", "\\[a\\]\n\\[b\\]", "Formula", "\\begin{gathered} a \\\\ b \\end{gathered}"),
        ("equation", "\\[ a \\] (3)", "Formula", "a \\quad (3)"),
        ("equation", "\\[a\\] or \\[b\\]", "Formula", "\\[a\\] or \\[b\\]"),
        ("equation 1", "\\[a\\]", "Formula", "a"),
        ("image_caption", "<center>Figure 1: The quay </center>", "Caption", "Figure 1: The quay"),
        ("figure_title", "Table 2", "Caption", "Table 2"),
        ("table", TABLE, "Table", TABLE),
        (
            "table",
            "<table><tr><td>t &amp;gt; 0 &amp; u</td>",
            "Table",
            "<table><tr><td>t &gt; 0 &amp; u</td>",
        ),
        ("table", "A</td><td>B</td></tr></table>", "Table", "<table><tr><td>A</td><td>B</td></tr></table>"),
        ("table", "| a | b |\n| - | - |", "Text", "| a | b |\n| - | - |"),
        ("image", " ", "Picture", ""),
        ("side_note", f"A label that is new.{END_TOKEN}", "Text", "A label that is new."),
    ],
)
def test_each_label_gives_its_element(label, content, category, text):
    assert read(ref(label) + content + "\n\n") == ([(category, text, BOX)], [])


@pytest.mark.parametrize(
    "order",
    [
        "{caption}Table 1\n\n{table}{html}\n\n{note}In m.",
        "{table}{caption}Table 1\n\n{html}\n\n{note}In m.",
        "{table}{caption}{note}Table 1\n\n{html}\n\nIn m.",
        "{table}{caption}Table 1\n\n{note}{html}\n\nIn m.",
    ],
)
def test_a_table_and_its_caption_get_their_own_boxes_in_any_order(order):
    reply = order.format(
        caption=ref("table_caption"), table=ref("table", OTHER), note=ref("table_footnote", THIRD), html=TABLE
    )
    expected = [("Caption", "Table 1", BOX), ("Table", TABLE, OTHER), ("Footnote", "In m.", THIRD)]
    assert read(reply) == (expected, [])


def test_a_table_without_content_lends_its_box_to_no_other():
    reply = f"{ref('table')}{ref('text', OTHER)}Words.\n\n{ref('table_caption', THIRD)}{TABLE}"
    assert read(reply) == ([("Text", "Words.", OTHER), ("Table", TABLE, THIRD)], ["a table has no content"])


def test_a_list_is_cut_into_its_items():
    elements, _ = read(ref("text") + "To do:  \n- Dredge\nthe channel\n  - by May\n2) Paint\n\nThat is all.")
    assert [element[:2] for element in elements] == [
        ("Text", "To do:"),
        ("List-item", "- Dredge\nthe channel\n  - by May"),
        ("List-item", "2) Paint"),
        ("Text", "That is all."),
    ]
    formula = "So\n\\[\na\n- b\n\\]"
    assert read(ref("text") + formula) == ([("Text", formula, BOX)], [])


def test_a_list_that_will_be_judged_by_its_ink_stays_whole():
    reply = f"{ref('text')}- a\n- b\n\n{ref('text', OTHER)}- c\n- d\n\n<|ref|>"
    in_crop, _ = read_layout(Answer(reply), FRAME, is_crop=True)
    cut_off, _ = read_layout(Answer(reply, Ending.CUT_OFF), FRAME)
    assert [each.text for each in in_crop] == ["- a\n- b", "- c\n- d"]
    assert [each.text for each in cut_off] == ["- a", "- b", "- c\n- d"]


def test_several_boxes_are_several_pictures_but_one_text():
    elements, _ = read(f"{ref('image', BOX, OTHER)}Quay\n\n{ref('text', OTHER, THIRD)}Once.")
    assert elements == [
        ("Picture", "", BOX),
        ("Picture", "", OTHER),
        ("Text", "Quay", (10, 20, 300, 90)),
        ("Text", "Once.", (10, 50, 300, 120)),
    ]


def test_boxes_are_scaled_into_their_frame_ordered_and_clipped():
    [element], _ = read_layout(Answer(ref("text", (999, 1005, 333, 0)) + "A"), (100, 50, 400, 250))
    assert element.box == (200, 50, 400, 250)


@pytest.mark.parametrize(
    ("reference", "box"),
    [
        ("<|ref|>text<|/ref|><|det|> [[10 20, 300.5, 40]]<|/det|>", BOX),
        ("<|ref|>text<|/ref|><|det|>[[10, 20, 300, 40]]", BOX),
        ("<|ref|>text<|/ref|>[10, 20, 300, 40]]<|/det|>", BOX),
        ("<|ref|>text<|det|>[[10, 20, 300, 40]]<|/det|>", BOX),
        ("text<|/ref|><|det|>[[10, 20, 300, 40]]<|/det|>", BOX),
        ("<|det|>[[10, 20, 300, 40]]<|/det|>", BOX),
        ("<|ref|>text<|/ref|>oops<|/ref|><|det|>[[10, 20, 300, 40]]<|/det|>", BOX),
        ("<|ref|>text<|/ref|><|det|>[[10, oops, 300, 40]]<|/det|>", None),
        ("<|ref|>text<|/ref|><|det|>[[10, -1, 300, 40]]<|/det|>", None),
        ("<|ref|>text<|/ref|><|det|>[[10, 20, 10, 40]]<|/det|>", None),
        ("<|ref|>text<|/ref|><|det|>[[10,", None),
        ("<|ref|>text<|/ref|><|/det|>", None),
        ("<|ref|>text", None),
    ],
)
def test_a_broken_reference_costs_at_most_its_box(reference, box):
    elements, problems = read(
        f"{ref('text', OTHER)}Before.\n\n{reference}\n5 ships.\n\n{ref('text', THIRD)}After."
    )
    assert elements == [("Text", "Before.", OTHER), ("Text", "5 ships.", box), ("Text", "After.", THIRD)]
    assert problems == ([] if box else [NO_BOX])


def test_a_reply_may_be_cut_anywhere():
    reply = f"{ref('text')}First words.\n\n{ref('sub_title', OTHER)}## Second"
    for end in range(reply.index("words.") + len("words."), len(reply) + 1):
        elements, _ = read(reply[:end])
        assert elements[0] == ("Text", "First words.", BOX)
        assert all("## Second".startswith(text) for _, text, _ in elements[1:]), reply[:end]


def test_a_reply_without_references_stands_for_the_whole_frame():
    assert read("# Tides\n\nWords.") == (
        [("Text", "# Tides\n\nWords.", FRAME)],
        ["the reply is plain text, not a layout"],
    )


def test_a_server_that_drops_special_tokens_costs_only_the_cells():
    reply = re.sub(r"<\|/?\w+\|>|</?t[dr]>", "", f"{ref('title')}# Tides\n\n{ref('table', OTHER)}{TABLE}")
    elements, [problem] = read(reply)
    assert elements == [("Title", "# Tides", BOX), ("Text", "PierDepthNorth4", OTHER)]
    assert "drops special tokens" in problem


def test_labels_that_are_the_pages_text_are_kept():
    reply = ref("Fares *") + ref("table", OTHER)
    assert read(reply, read_lines) == ([("Text", "Fares \\*", BOX), ("Text", "table", OTHER)], [])
    assert read(ref("Fares *")) == ([("Text", "Fares \\*", BOX)], [])


def test_confidence_leaves_out_the_references():
    pieces = [ref("text").strip(), "\nSure.", ref("text", OTHER).strip(), "\nUnsure."]
    ends = [len("".join(pieces[: count + 1])) for count in range(4)]
    elements, _ = read_layout(Answer("".join(pieces), ends=ends, logprobs=[-9, 0, -9, -1]), FRAME)
    assert [each.confidence for each in elements] == [1, 0.368]


PIECES = [
    *(
        "<|ref|>",
        "<|/ref|>",
        "<|det|>",
        "<|/det|>",
        "[[1, 2, 30, 40]]",
        "[[7,",
        "\n",
        "\n\n",
        " ",
        "# ",
        "```",
    ),
    *("<table>", "</table>", "<tr><td>", "</td>", "\\[", "\\]", "\\(", "<center>"),
    *map(ref, ["text", "image", "table", "table_caption", "table_footnote", "title", "equation", "seal"]),
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, "\nWORD\n", "\nWORD\n", "\nWORD\n"]), max_size=14))
def test_no_mixture_of_markers_loses_or_repeats_a_line(pieces):
    reply = "".join(pieces)
    for reader in (read_layout, read_lines):
        elements, _ = read(reply, reader)
        text = " ".join(text for _, text, _ in elements)
        assert text.count("WORD") == reply.count("WORD")
        assert "<|" not in text


def guarded(reply):
    guard = RepetitionGuard()
    guard.add(reply)
    guard.finish(cut_off=False)
    return guard


def test_a_block_that_repeats_while_its_box_moves_is_a_runaway():
    blocks = [f"{ref('text', (10, 3 * row, 300 + row % 7, 3 * row + 9))}No entry.\n\n" for row in range(300)]
    guard = guarded(f"{ref('title')}# Log\n\n" + "".join(blocks))
    assert guard.repeated
    elements, problems = read(guard.text)
    assert ({text for _, text, _ in elements}, problems) == ({"# Log", "No entry."}, [])
    assert len(elements) <= 3
    assert not guarded("".join(blocks[:60])).repeated


def random_words(count):
    chance = random.Random(0)
    return " ".join("".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 9))) for _ in range(count))


def test_a_loop_that_dodges_the_rule_against_repeats_is_a_runaway():
    sound = random_words(400)
    loop = "".join(f"{'0 ' * 9}{count} " for count in range(600))
    guard = guarded(f"{ref('text')}{sound} {loop}")
    assert guard.repeated
    assert sound in guard.text
    assert len(guard.text) < len(sound) + 2500


@pytest.mark.parametrize(
    "content",
    [
        random_words(1500),
        "".join(f"Chapter {number} {'. ' * 40}{7 * number}\n" for number in range(90)),
        "<table>" + "".join(f"<tr><td>{row}</td>{'<td></td>' * 12}</tr>" for row in range(70)) + "</table>",
        "\\begin{pmatrix}" + "".join(f"{'0 & ' * row}1{' & 0' * (39 - row)} \\\\ " for row in range(40)),
    ],
    ids=["prose", "contents", "form", "matrix"],
)
def test_a_long_block_that_a_page_can_have_is_no_runaway(content):
    assert len(content) > 6000
    assert not guarded(ref("text") + content).repeated


def test_the_pipes_of_markers_make_no_table():
    """A table may repeat its rows for much longer than other text."""
    guard = guarded(ref("image") * 40)
    assert guard.repeated
    assert read(guard.text) == ([("Picture", "", BOX)], [])
