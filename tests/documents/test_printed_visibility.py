"""A PDF page's record has what a reader can read, and sets watermarks and line numbers apart."""

import pytest

from tests.documents.printing import font, lines, lines_of, printed, stream, text

NAME = text("Marlowe Quint")
BAR = "38 396 80 14 re f "
SQUARES = text("n" * 9, size=14, y=398, font="Z")
DINGBATS = {"Z": font("ZapfDingbats")}
PROSE = [
    "Lock keepers oil the paddle gear each week so",
    "that it turns freely for many seasons, and we",
    "asked whether grease on the lower gates has a",
    "longer life in the rain than oil on the upper",
] * 3


def paragraph(rows=PROSE):
    return "".join(text(row, 70, 400 - 14 * index) for index, row in enumerate(rows))


def numbers(count, x=40, step=1, pitch=14):
    return "".join(text(str(n), x, 400 - pitch * (n - 1)) for n in range(step, count + 1, step))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"3 Tr {NAME}", []),
        (f"1 g {NAME}", []),
        (f"0.97 g {NAME}", []),
        (NAME + BAR, []),
        (f"{BAR} 0 0 0 1 k {NAME}", []),
        (f"0 0 0 1 k {BAR} 0 g {NAME}", []),
        (f"0.5 0 0 rg {BAR} 0.55 0.03 0 rg {NAME}", []),
        (f"0 0 9 9 re W n {NAME}", []),
        (text("Marlowe", x=900), []),
        (f"2 Tr {text('Marlowe', size=0.8)}", []),
        (f"{NAME} -2 Tc {SQUARES}", ["■" * 9]),
        (f"-2 Tc {SQUARES} 0 Tc {NAME}", ["■" * 9]),
        (NAME + SQUARES, ["■" * 9]),
        (NAME + text("#" * 12), ["#" * 12]),
        (f"{NAME} 1 g {BAR} 0 g {text('#' * 12)}", ["#" * 12]),
        (f"{NAME} {BAR} 1 g {text('WITHHELD', x=44)}", ["WITHHELD"]),
        (f"{BAR} {NAME} 1 g {text('WITHHELD', x=44, size=13)}", ["WITHHELD"]),
        (text("[(Marlowe) 3800 (#######)]"), ["#" * 7]),
    ],
)
def test_hidden_text_is_not_in_the_record(content, expected):
    record = printed(content, fonts=DINGBATS)
    assert lines_of(record.words) == expected
    assert not record.overlays


@pytest.mark.parametrize(
    "before", ["0.8 g", f"0 0.3 0.7 rg {BAR} 1 g", f"{BAR} 0.5 g", f"0 0.5 0 rg {BAR} 1 0 0 rg", "1 Tr 0.3 w"]
)
def test_pale_and_coloured_text_is_visible(before):
    assert lines(f"{before} {NAME}") == ["Marlowe Quint"]


def test_the_rest_of_a_partly_covered_number_is_not_sound():
    words = printed(text("pay 12500", font="C") + "82 396 30 14 re f").words
    assert [(word.text, word.sound) for word in words] == [("pay", True), ("12\ufffd", False)]


def test_a_hidden_layer_of_text_does_not_spoil_the_visible_one():
    assert lines(f"{NAME} 3 Tr {text('Something else')}") == ["Marlowe Quint"]


@pytest.mark.parametrize(
    ("actual", "drawn", "expected"),
    [
        ("Marlowe Quint", text("XXXX"), "XXXX"),
        ("Marlowe Quint", text("XX") + text("YY", x=60), "XX YY"),
        ("Marlowe", text("aaa", font="M"), "\ufffd" * 3),
        ("M", text("a", font="M"), "\ufffd"),
        ("ffi", text("a", font="M"), "ffi"),
        ("NORTH", text("NorTH"), "NORTH"),
    ],
)
def test_actual_text_counts_only_where_the_glyphs_bear_it_out(actual, drawn, expected):
    assert lines(f"/Span<</ActualText({actual})>>BDC {drawn} EMC", meanings={"a": "\ue123"}) == [expected]


def test_actual_text_on_a_layer_is_never_used():
    content = f"/OC<</ActualText(Marlowe)>>BDC {text('XXXXXXX')} EMC"
    assert set("".join(lines(content))) == {"\ufffd"}


@pytest.mark.parametrize("matrix", ["0.8 0.6 -0.6 0.8 90 260", "1 0 0 1 70 320"])
@pytest.mark.parametrize("on_top", [True, False])
def test_a_watermark_is_set_apart_and_hides_nothing(matrix, on_top):
    watermark = f"q /Faint gs BT /F 60 Tf {matrix} Tm (DRAFT) Tj ET Q "
    record = printed(paragraph() + watermark if on_top else watermark + paragraph())
    assert lines_of(record.words) == PROSE
    assert lines_of(record.overlays) == ["DRAFT"]


def test_a_slanted_label_that_touches_other_text_is_no_watermark():
    record = printed(paragraph() + "BT /F 10 Tf 0.7 0.7 -0.7 0.7 90 380 Tm (January) Tj ET")
    assert "January" in lines_of(record.words)


def test_a_pale_title_and_a_slanted_label_are_no_watermarks():
    label = "BT /F 10 Tf 0.7 0.7 -0.7 0.7 90 90 Tm (January) Tj ET "
    record = printed(f"{paragraph()} {label} 0.7 g {text('Barley', y=440, size=40)}")
    assert lines_of(record.words) == [*PROSE, "January", "Barley"]


@pytest.mark.parametrize(
    ("margin", "count"),
    [
        (numbers(12), 12),
        (numbers(12, x=52), 12),
        (numbers(12, x=330), 12),
        (numbers(12, step=2), 6),
        (numbers(24), 24),
    ],
)
def test_line_numbers_are_set_apart(margin, count):
    record = printed(margin + paragraph())
    assert lines_of(record.words) == PROSE
    assert len(record.overlays) == count


def test_every_fifth_line_may_be_numbered():
    record = printed(numbers(24, step=5) + paragraph(PROSE * 2))
    assert [word.text for word in record.overlays] == ["5", "10", "15", "20"]


@pytest.mark.parametrize(
    "content",
    [
        numbers(12) + paragraph([row.capitalize() for row in PROSE]),
        numbers(12) + paragraph(["oats", "rye", "spelt"] * 4),
        numbers(9, pitch=28) + paragraph((PROSE * 2)[:18]),
        numbers(12)
        + paragraph()
        + "".join(f"30 {396 - 14 * n} m 300 {396 - 14 * n} l S " for n in range(12)),
        numbers(12, x=330) + paragraph([row.capitalize() for row in PROSE]),
    ],
    ids=["list", "first column", "items of two lines", "ruled table", "contents"],
)
def test_other_columns_of_numbers_stay_in_the_text(content):
    record = printed(content)
    assert not record.overlays
    assert "9" in [word.text for word in record.words]


def with_annotation(entries, content="", **options):
    appearance = stream(
        "BT /F 10 Tf 2 4 Td (Larch) Tj ET",
        f"/Subtype/Form/BBox[0 0 80 16]/Resources<</Font<</F {font('Helvetica')}>>>>",
    )
    annotation = f"<</Type/Annot/Rect[100 396 180 412]/AP<</N 7 0 R>>{entries}>>"
    catalog = "/AcroForm<</Fields[6 0 R]>>" + options.pop("catalog", "")
    objects = [annotation, appearance, "<</Type/OCG/Name(Notes)>>"]
    return lines(text("Wood") + content, page="/Annots[6 0 R]", catalog=catalog, objects=objects, **options)


FIELD = "/Subtype/Widget/FT/Tx/T(wood)/V(Larch)"


@pytest.mark.parametrize("entries", [FIELD, "/Subtype/FreeText/Contents(Other words)"])
def test_what_a_field_or_a_note_shows_is_text(entries):
    assert with_annotation(entries) == ["Wood", "Larch"]


@pytest.mark.parametrize("more", ["/F 2", "/F 32", "/Ff 8192"])
def test_a_hidden_field_or_a_password_is_not(more):
    assert with_annotation(FIELD + more) == ["Wood"]


def test_a_layer_that_is_switched_off_stays_hidden_on_a_page_with_fields():
    layer = f"/OC /Notes BDC {text('Marlowe', y=300)} EMC"
    catalog = "/OCProperties<</OCGs[8 0 R]/D<</OFF[8 0 R]>>>>"
    shown = with_annotation(FIELD, layer, catalog=catalog, resources="/Properties<</Notes 8 0 R>>")
    assert shown == ["Wood", "Larch"]


def test_a_page_whose_glyphs_would_cover_it_many_times_gives_no_words():
    heap = "".join(text(letter, x=0, y=40, size=500) for letter in "ABCDEFGHKMNOPQRSTUVWXYZ")
    assert not printed(heap + text("Title", y=480)).words
