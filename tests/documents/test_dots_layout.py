import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.models.dots_ocr.layout import read_layout

SIZE = 1000, 1000
TRICKY = ["\\frac{a}{b}", '{"bbox": [1]}', '"}, {', "}]", "\\", '"', "\n", "é😀", "a ", '", "category": "']
corners = st.lists(st.integers(0, 400), min_size=2, max_size=2).map(lambda xy: [*xy, xy[0] + 5, xy[1] + 9])
texts = st.lists(st.sampled_from(TRICKY), max_size=4).map("".join)
records = st.fixed_dictionaries({"bbox": corners, "category": st.just("Formula")}, optional={"text": texts})


def read(reply):
    return read_layout(reply, SIZE, SIZE)


@settings(max_examples=40)
@given(st.lists(records, min_size=1, max_size=3, unique_by=lambda r: tuple(r["bbox"])), st.booleans())
def test_every_whole_element_survives_a_cut_anywhere(page, ascii_only):
    written = [json.dumps(record, ensure_ascii=ascii_only) for record in page]
    reply = f"[{', '.join(written)}]"
    wanted = [Element("Formula", record.get("text", ""), tuple(record["bbox"])) for record in page]
    ends = [len("[" + ", ".join(written[: count + 1])) for count in range(len(page))]
    assert (read(reply).elements, read(reply).problems) == (wanted, [])
    for cut in range(len(reply)):
        layout, whole = read(reply[:cut]), sum(end <= cut for end in ends)
        assert layout.problems
        assert layout.elements[:whole] == wanted[:whole]
        for partial in layout.elements[whole:]:
            assert len(layout.elements) == whole + 1
            assert partial.box in (wanted[whole].box, None)  # its box may have been yet to come
            assert wanted[whole].text.startswith(partial.text)


def test_boxes_are_scaled_truncated_ordered_and_kept_on_the_page():
    reply = '[{"bbox": [10, 10, 99, 55]}, {"bbox": [300, 20, -5, "8"]}]'
    assert [e.box for e in read_layout(reply, (112, 56), (100, 200)).elements] == [
        (8, 35, 88, 196),
        (0, 28, 100, 71),
    ]


@pytest.mark.parametrize(
    "box", ["[1, 2, 3]", "null", "[1, 2, 3, NaN]", '[1, 2, 3, "x"]', "[1, 2, 3, [4]]", "[1e999, 1, 1, 1]"]
)
def test_a_bad_box_costs_only_itself(box):
    layout = read(f'[{{"bbox": {box}, "text": "a"}}, {{"bbox": [1, 2, 3, 4], "text": "b"}}]')
    assert layout.elements == [Element("Text", "a", None), Element("Text", "b", (1, 2, 3, 4))]
    assert "unusable box" in layout.problems[0]


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('say "hi" now', 'say "hi" now'),
        (r"\alpha + \frac{1}{2}", r"\alpha + \frac{1}{2}"),
        ("\\ud800", "\ufffd"),
    ],
)
def test_broken_strings_and_missing_commas(written, text):
    layout = read(
        f'[{{"bbox": [1, 2, 3, 4], "category": "Title", "text": "{written}"}} {{"bbox": [5, 6, 7, 8]}}]'
    )
    assert layout.elements == [Element("Title", text, (1, 2, 3, 4)), Element("Text", "", (5, 6, 7, 8))]


@pytest.mark.parametrize("form", ["[%s]", "%s", '{"layout": [%s]}', "```json\n[%s]\n```"])
def test_forms_of_a_clean_reply(form):
    layout = read(form % '{"bbox": [1, 2, 3, 4], "category": "Picture"}')
    assert (layout.elements, layout.problems) == ([Element("Picture", "", (1, 2, 3, 4))], [])


def test_a_blank_page_plain_text_and_repeats():
    assert (read("[]").elements, read("[]").problems) == ([], [])
    assert read("Just words.").elements == [Element("Text", "Just words.", None)]
    same = [{"bbox": [1, 2, 3, y], "text": "Yes"} for y in (4, 4, 5, 6, 7, 8, 9)]
    assert (len((layout := read(json.dumps(same))).elements), len(layout.problems)) == (6, 1)


@pytest.mark.parametrize(
    ("category", "written", "expected"),
    [
        ("Formula", r"a \times \rho + \nu \frac{1}{\beta}", r"a \times \rho + \nu \frac{1}{\beta}"),
        ("Text", r"So $\theta \neq 0$.\nuse it\tnow", "So $\\theta \\neq 0$.\nuse it\tnow"),
        ("Formula", r"$$\nu = \\alpha\n$$", "$$\nu = \\alpha\n$$"),
    ],
)
def test_latex_survives_single_backslashes_and_so_do_real_line_breaks(category, written, expected):
    [element] = read(f'[{{"bbox": [0, 0, 9, 9], "category": "{category}", "text": "{written}"}}]').elements
    assert element.text == expected
