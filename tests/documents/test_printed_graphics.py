"""The rules, shades, pictures and checkboxes of a PDF page."""

import time

import pytest

from tests.documents.printing import in_points, lines_of, printed, stream, text

LABEL = text("Sesame", x=56)
SQUARE = "0.6 w 40 399 9 9 re S "


def assert_boxes(boxes, expected):
    assert sorted(map(in_points, boxes)) == [pytest.approx(box, abs=1.1) for box in sorted(expected)]


@pytest.mark.parametrize(
    "content",
    [
        "40 300 m 200 300 l S",
        "40 299.7 160 0.6 re f",
        "40 300 m 120 300 l S 120.5 300 m 200 300 l S",
        "[2 2] 0 d 40 300 m 200 300 l S",
        "0.9 G 0 w 40 300 m 200 300 l S",
        "0.7 g 40 250 160 100 re f 1 G 40 300 m 200 300 l S",
        "40 0 160 500 re W n 0 300 m 420 300 l S",
        "q 160 0 0 0.6 40 299.7 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 00> EI Q",
    ],
)
def test_a_rule_is_found_however_it_is_drawn(content):
    assert_boxes(printed(content).rules, [(40, 300, 200, 300)])


@pytest.mark.parametrize("content", ["40 200 100 50 re S", "39.5 199.5 101 51 re 40.5 200.5 99 49 re f*"])
def test_a_frame_gives_its_four_sides(content):
    record = printed(content)
    rules = sorted(record.rules, key=lambda rule: (rule[2] - rule[0] > 9, rule))
    sides = [(40, 200, 40, 250), (140, 200, 140, 250), (40, 250, 140, 250), (40, 200, 140, 200)]
    assert [in_points(rule) for rule in rules] == [pytest.approx(side, abs=1.1) for side in sides]
    assert not record.shades


def test_a_rule_inside_a_form_xobject_is_placed_by_its_matrices():
    form = stream("0 10 m 80 10 l S", "/Subtype/Form/BBox[0 0 99 99]/Matrix[2 0 0 1 0 0]")
    record = printed("1 0 0 1 40 290 cm /X Do", resources="/XObject<</X 6 0 R>>", objects=[form])
    assert_boxes(record.rules, [(40, 300, 200, 300)])


@pytest.mark.parametrize(
    "content",
    [
        "1 G 40 300 m 200 300 l S",
        "40 300 m 200 300 l S 1 g 30 290 200 20 re f",
        "40 300 m 200 340 l S",
        "0.7 g 40 250 160 50 re f 40 299 160 1 re f",
    ],
)
def test_what_does_not_show_as_a_level_line_is_no_rule(content):
    assert not printed(content).rules


def test_only_fills_that_show_are_shades():
    cell = "0.9 g 40 300 100 40 re f 44 304 90 12 re f "
    white = "1 g 40 200 100 40 re f "
    covered = "0 0 1 rg 40 100 100 40 re f 1 g 30 90 130 60 re f "
    clipped = "0.5 g 200 300 50 40 re W n 0 0 420 500 re f"
    assert_boxes(
        printed(cell + white + covered + clipped).shades, [(40, 300, 140, 340), (200, 300, 250, 340)]
    )


def test_a_picture_has_the_box_that_shows():
    def image(grey, y):
        return f"q 100 0 0 80 40 {y} cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID {grey}> EI Q "

    record = printed(f"0 0 90 500 re W n {image('80', 300)} {image('ff', 100)}")
    assert_boxes(record.pictures, [(40, 300, 90, 380)])


@pytest.mark.parametrize(
    ("tick", "ticked"),
    [("", False), ("42 403 m 44 401 l 48 407 l S ", True), (text("X", 41.8, 400.7, size=8), True)],
)
def test_a_square_beside_text_is_a_checkbox(tick, ticked):
    record = printed(SQUARE + tick + LABEL)
    assert [checkbox.ticked for checkbox in record.checkboxes] == [ticked]
    assert (lines_of(record.words), record.rules) == (["Sesame"], [])


@pytest.mark.parametrize(
    "content",
    [
        SQUARE,
        f"q 1 0 0 rg 40 399 9 9 re B Q {LABEL}",
        f"q 1 0 0 rg 40 385 9 9 re B Q {text('Rye', 56, 386)} {SQUARE} {LABEL}",
        f"{SQUARE} 49 399 80 9 re S {LABEL}",
        f"1 G {SQUARE} {LABEL}",
    ],
    ids=["no label", "legend", "white key in a legend", "table cell", "not drawn"],
)
def test_other_squares_are_not(content):
    assert not printed(content).checkboxes


@pytest.mark.parametrize(("state", "ticked"), [("Yes", True), ("Off", False)])
def test_a_forms_checkbox_has_its_state(state, ticked):
    widget = (
        f"<</Subtype/Widget/FT/Btn/T(a)/Rect[40 399 49 408]/V/{state}/AS/{state}/AP<</N<</Yes 7 0 R>>>>>>"
    )
    objects = [widget, stream("2 2 5 5 re f", "/Subtype/Form/BBox[0 0 9 9]")]
    record = printed(
        SQUARE + LABEL, page="/Annots[6 0 R]", catalog="/AcroForm<</Fields[6 0 R]>>", objects=objects
    )
    assert [checkbox.ticked for checkbox in record.checkboxes] == [ticked]


def test_a_point_has_its_real_size_on_a_page_with_a_user_unit():
    record = printed(text("Poster"), page="/UserUnit 2")
    assert record.pixels_per_point == pytest.approx(2)
    assert record.words[0].size == pytest.approx(40)


def test_time_grows_no_faster_than_the_number_of_paths_and_glyphs():
    def seconds(count):
        places = [(20 + index * 7 % 380, 20 + index * 13 % 457) for index in range(count)]
        content = "".join(f"{x} {y} 9 9 re S {text('ab', x, y, size=2)}" for x, y in places)
        start = time.process_time()
        printed(content)
        return time.process_time() - start

    # Quadratic work would take 64 times as long.
    assert seconds(2400) < 30 * seconds(300)
