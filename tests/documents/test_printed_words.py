"""The words of a PDF page: their characters, styles, spaces and lines."""

import pickle

import pytest

from fastdeploy_vl.documents.sources.printed import Shift
from fastdeploy_vl.documents.store.page_cache import _content_of
from tests.documents.printing import font, lines, lines_of, page_of, printed, stream, text

HEBREW = dict(zip("abcdef", "אבגדהו", strict=True))


def link(left, right, address):
    return f"/Annots[<</Subtype/Link/Rect[{left} 396 {right} 410]/A<</S/URI/URI({address})>>>>]"


@pytest.mark.parametrize(
    ("drawn", "expected"),
    [
        (r"[(M) -111 (\310) 444 (uller)]", "Müller"),
        (r"[(cafe) 444 (\302) -111 ( noir)]", "café noir"),
        (r"[(na) 28 (\310) 305 (\365ve)]", "naïve"),
        (r"[(un) -389 (\302) 444 (ecole)]", "un école"),
        (r"2^3 and `a", "2^3 and \u2018a"),
        (r"of\256ce", "office"),
    ],
)
def test_accents_are_composed_and_ligatures_expanded(drawn, expected):
    assert lines(text(drawn)) == [expected]


@pytest.mark.parametrize(
    ("meaning", "expected"),
    [
        ("²", "²"),
        ("½", "½"),
        ("\uff0c", "\uff0c"),
        ("\u2212", "\u2212"),
        ("\u2f08", "人"),
        ("\u2ed3", "长"),
        ("\ufee3", "\u0645"),
        ("\ufefb", "\u0644\u0627"),
        ("\u0644\u0627", "\u0644\u0627"),
        ("\U0001d465", "\U0001d465"),
    ],
)
def test_only_presentation_forms_are_normalised(meaning, expected):
    assert lines(text("a", font="M"), meanings={"a": meaning}) == [expected]


def test_raised_and_lowered_marks_are_attached_words():
    words = printed(
        "BT /F 10 Tf 40 400 Td (10) Tj /F 7 Tf 4 Ts (6) Tj /F 10 Tf 0 Ts ( H) Tj /F 7 Tf -2 Ts (2) Tj ET"
    ).words
    assert [(word.text, word.shift, word.attached) for word in words] == [
        ("10", Shift.NONE, False),
        ("6", Shift.RAISED, True),
        ("H", Shift.NONE, False),
        ("2", Shift.LOWERED, True),
    ]


def test_a_superior_glyph_that_is_mapped_to_a_plain_digit_is_raised():
    superior = font("Helvetica", "/Encoding<</Differences[97/twosuperior]>>/ToUnicode 5 0 R")
    words = printed(text("10a"), fonts={"F": superior}, meanings={"a": "2"}).words
    assert [(word.text, word.shift) for word in words] == [("10", Shift.NONE), ("2", Shift.RAISED)]


def test_only_a_hyphen_after_a_letter_at_a_lines_end_is_hyphenation():
    content = text("pre- and long-") + text("term 14-", y=388) + text("inspec~", y=376, font="M")
    words = printed(content, meanings={"~": "\xad"}).words
    assert [word.text for word in words if word.hyphenated] == ["long-", "inspec-"]


def test_a_soft_hyphen_that_is_not_drawn_is_dropped():
    blank = font("Helvetica", "/Encoding<</Differences[126/space]>>/ToUnicode 5 0 R")
    assert lines(text("[(in~) 278 (side)]"), fonts={"F": blank}, meanings={"~": "\xad"}) == ["inside"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("3 Tc " + text("ANNUAL REPORT"), "ANNUAL REPORT"),
        ("3 Tc " + text("[(ANNUAL) -300 (REPORT)]"), "ANNUAL REPORT"),
        (text("[(set) -160 (very) -160 (tightly)]"), "set very tightly"),
        ("-1.3 Tc " + text("drawn close together"), "drawn close together"),
        (text("[(un ) 278 (printed)]"), "unprinted"),
        (text("[(1) -400 (2) -400 (3) -400 (4) -400 (5)]"), "1 2 3 4 5"),
        ("BT /F 10 Tf 1 0 .33 1 40 400 Tm [(tilt) -200 (it)] TJ ET", "tilt it"),
    ],
)
def test_spaces_are_those_that_are_printed(content, expected):
    assert lines(content) == [expected]


def test_chinese_has_no_space_around_numbers_unless_one_is_typed():
    content = text("[(a) -250 (12) -250 (b) -150 (c d)]", font="M")
    assert lines(content, meanings=dict(zip("abcd", "第条总则", strict=True))) == ["第12条总 则"]


@pytest.mark.parametrize("again", [text("Total due", x=40.3), text("[(To) 1 (tal due)]", x=41)])
def test_text_that_is_drawn_twice_is_there_once(again):
    content = text("Total due") + again
    words = printed(content).words
    assert [(word.text, word.bold) for word in words] == [("Total", True), ("due", True)]


@pytest.mark.parametrize(
    ("from_the_left", "expected"),
    [
        ("fed cba", "אבג דהו"),
        (".fed 12.5% cba", "אבג 12.5% דהו."),
        ("fed -250 cba", "אבג -250 דהו"),
        ("fed 250- cba", "אבג -250 דהו"),
        ("fed NEW YORK cba", "אבג NEW YORK דהו"),
        (r"\(fed\) cba", "אבג (דהו)"),
        (r"\)fed\( cba", "אבג (דהו)"),
        ("THE WORDS fed cba ARE HEBREW", "THE WORDS אבג דהו ARE HEBREW"),
    ],
)
def test_right_to_left_text_is_in_reading_order(from_the_left, expected):
    assert lines(text(from_the_left, font="M"), meanings=HEBREW) == [expected]


def test_a_thai_mark_stays_with_its_letter():
    [word] = printed(text("[(a) 600 (^b)]", font="M"), meanings={"a": "ก", "^": "\u0e34", "b": "น"}).words
    assert (word.text, word.sound) == ("กิน", True)


def test_a_vowel_that_is_drawn_before_its_consonant_needs_the_pdfs_word_for_its_order():
    meanings = {"a": "\u093f", "b": "क"}
    syllable = text("ab", font="M")
    [bare] = printed(syllable, meanings=meanings).words
    [vouched] = printed(f"/Span<</ActualText<FEFF0915093F>>>BDC {syllable} EMC", meanings=meanings).words
    assert not bare.sound
    assert (vouched.text, vouched.sound) == ("कि", True)


def test_size_is_measured_after_all_matrices():
    form = stream(
        "BT /F 2 Tf 3 0 0 3 10 90 Tm (Large) Tj ET", "/Subtype/Form/BBox[0 0 99 99]/Matrix[2 0 0 2 0 0]"
    )
    record = printed("1.5 0 0 1.5 0 0 cm /X Do", resources="/XObject<</X 6 0 R>>", objects=[form])
    [word] = record.words
    assert word.size / record.pixels_per_point == pytest.approx(18)


@pytest.mark.parametrize(
    ("name", "before", "expected"),
    [
        ("Times-Roman", "", ""),
        ("Times-BoldItalic", "", "bold italic"),
        ("ABCDEF+CMBX10", "", "bold"),
        ("CMTI10", "", "italic"),
        ("Courier", "", "fixed_pitch"),
        ("Helvetica", "2 Tr 0.3 w", "bold"),
        ("Helvetica", "1 0 0.25 1 -90 0 cm", "italic"),
    ],
)
def test_styles(name, before, expected):
    [word] = printed(f"{before} {text('Sample')}", fonts={"F": font(name)}).words
    assert [style for style in ("bold", "italic", "fixed_pitch") if getattr(word, style)] == expected.split()


def test_pitch_is_measured_where_the_name_says_nothing():
    even = font("F7", f"/FirstChar 97/LastChar 122/Widths[{' 600' * 26}]")
    [word] = printed(text("mile"), fonts={"F": even}).words
    assert word.fixed_pitch


def test_a_font_with_ideographs_has_no_fixed_pitch():
    [word] = printed(text("a12", font="M"), meanings={"a": "第"}).words
    assert not word.fixed_pitch


@pytest.mark.parametrize(
    ("line", "page", "expected"),
    [
        ("82 403 m 112 403 l S", "", ["sixty"]),
        ("82 402.7 30 0.6 re f", "", ["sixty"]),
        (
            "",
            "/Annots[<</Subtype/StrikeOut/Rect[82 397 112 409]/QuadPoints[82 409 112 409 82 397 112 397]>>]",
            ["sixty"],
        ),
        ("82 398.5 m 112 398.5 l S", "", []),
        ("10 403 m 400 403 l S", "", []),
    ],
)
def test_only_a_line_through_the_letters_strikes_them(line, page, expected):
    words = printed(f"{text('within sixty days', font='C')} 0.5 w {line}", page=page).words
    assert [word.text for word in words] == ["within", "sixty", "days"]
    assert [word.text for word in words if word.struck] == expected


def test_a_link_ends_before_the_punctuation_after_it():
    words = printed(text("see here.", font="C"), page=link(63, 89, "https://example.org/a")).words
    assert [(word.text, word.link, word.attached) for word in words] == [
        ("see", "", False),
        ("here", "https://example.org/a", False),
        (".", "", True),
    ]


def test_a_links_address_is_part_of_a_pages_key():
    plain, one, other = (
        _content_of(page_of(text("see here"), page=page))
        for page in ("", link(55, 89, "https://example.org/a"), link(55, 89, "https://example.org/b"))
    )
    assert one != other
    assert plain[2:] == [["see", "here"], "[]"]


@pytest.mark.parametrize(
    ("name", "meaning", "expected"),
    [
        ("SymbolMT", "\uf0b7", "•"),
        ("SymbolMT", "\uf0b3", "≥"),
        ("ABCDEF+Wingdings-Regular", "\uf0a7", "▪"),
        ("ABCDEF+Wingdings-Regular", "ü", "✓"),
        ("ABCDEF+Wingdings-Regular", "\uf0fd", "☒"),
        ("ABCDEF+Webdings", "a", "\ufffd"),
    ],
)
def test_symbol_fonts_are_decoded(name, meaning, expected):
    fonts = {"F": type3({"a": "0 0 600 700"}, f"/BaseFont/{name}/ToUnicode 5 0 R")}
    assert lines(text("a"), fonts=fonts, meanings={"a": meaning}, objects=blocks({"a": "0 0 600 700"})) == [
        expected
    ]


def type3(shapes, more="", unit=0.001):
    """Gives a font with a block for each letter. Its glyphs are the objects that `blocks` gives."""
    procedures = "".join(f"/{letter} {number} 0 R" for number, letter in enumerate(shapes, 6))
    names = "".join(f"{ord(letter)}/{letter} " for letter in shapes)
    return (
        f"<</Type/Font/Subtype/Type3/FontBBox[0 -300 700 800]/FontMatrix[{unit} 0 0 {unit} 0 0]"
        f"/CharProcs<<{procedures}>>/Encoding<</Differences[{names}]>>"
        f"/FirstChar 97/LastChar 122/Widths[{' 650' * 26}]{more}>>"
    )


def in_type3(shapes, unit=0.001):
    fonts = {"F": type3(shapes, "/ToUnicode 5 0 R", unit)}
    return {"fonts": fonts, "meanings": {letter: letter for letter in shapes}, "objects": blocks(shapes)}


def test_a_type3_font_without_a_character_map_is_not_sound():
    shapes = dict.fromkeys("ace", "0 0 600 500")
    [word] = printed(text("ace"), fonts={"F": type3(shapes)}, objects=blocks(shapes)).words
    assert not word.sound


def blocks(shapes):
    streams = []
    for corners in shapes.values():
        left, bottom, right, top = map(int, corners.split())
        streams.append(stream(f"650 0 {corners} d1 {left} {bottom} {right - left} {top - bottom} re f"))
    return streams


@pytest.mark.parametrize(("corners", "sound"), [("0 0 600 500", True), ("0 -250 600 450", False)])
def test_a_font_whose_glyphs_cannot_be_its_letters_is_not_sound(corners, sound):
    shapes = dict.fromkeys("ace", corners)
    [word] = printed(text("ace"), **in_type3(shapes)).words
    assert (word.text, word.sound) == ("ace" if sound else "\ufffd" * 3, sound)


def test_a_type3_font_that_has_only_a_dash_keeps_its_size():
    options = in_type3({"a": "0 240 600 290"}) | {"meanings": {"a": "\u2212"}}
    [word] = printed(text("a"), **options).words
    [letter] = printed(text("a")).words
    assert (word.text, word.size) == ("\u2212", pytest.approx(letter.size))


def test_a_type3_font_with_units_of_its_own_has_its_real_size():
    shapes = dict.fromkeys("bdh", "0 0 600 700")
    [word] = printed(text("bdh", size=0.1), **in_type3(shapes, unit=0.1)).words
    assert (word.text, word.size) == ("bdh", pytest.approx(20, rel=0.05))


@pytest.mark.parametrize("meaning", ["\ue123", "\x07"])
def test_a_private_or_control_code_is_not_sound(meaning):
    words = printed(text("good bXd", font="M"), meanings={"X": meaning}).words
    assert [(word.text, word.sound) for word in words] == [("good", True), ("b\ufffdd", False)]


def test_a_hyphen_that_is_mapped_to_another_sign_is_not_sound():
    [word] = printed(text("253-2850", font="M"), meanings={"-": "="}).words
    assert not word.sound


@pytest.mark.parametrize("drawn", [r"fine of\256ce", r"line \256ne"])
def test_only_the_word_with_a_ligature_that_lost_a_letter_is_not_sound(drawn):
    broken = font("Helvetica", "/ToUnicode 5 0 R")
    words = printed(text(drawn), fonts={"F": broken}, meanings={"\xae": "f"}).words
    assert [word.sound for word in words] == [True, False]


def test_a_line_ends_at_a_wide_gap_and_at_a_rule():
    content = text("[(one two) -1600 (three)]") + text("12 34", y=380, font="C") + "55 376 m 55 390 l S"
    assert lines(content) == ["one two", "three", "12", "34"]


def test_a_rule_parts_two_cells_that_touch_but_not_a_label_that_it_crosses():
    cells = text("12", font="C") + text("34", x=52, font="C")
    assert lines(cells + text("1,250", y=380, font="C") + "0.4 w 52 370 m 52 420 l S") == [
        "12",
        "34",
        "1,250",
    ]


def test_lines_keep_the_order_in_which_they_are_drawn():
    assert lines(text("lower", y=100) + text("upper")) == ["lower", "upper"]


def test_what_is_drawn_late_joins_its_line():
    first = text("[(area of m) -500 ( in all)]", font="C")
    late = text("2", x=94, y=404, size=7, font="C") + text(r"\267", x=26)
    assert lines(first + text("next line", y=386) + late) == ["• area of m2 in all", "next line"]


def test_columns_that_are_drawn_line_by_line_stay_apart():
    rows = [
        text("left column text", y=y, font="C") + text("right column text", 146, y, font="C")
        for y in (400, 388, 376)
    ]
    assert lines("".join(rows)) == ["left column text", "right column text"] * 3


def test_a_drop_cap_joins_its_word():
    content = (
        text("O", y=376, size=44)
        + text("nce upon", x=76)
        + text("a time", 76, 388)
        + text("there was", 76, 376)
    )
    words = printed(content).words
    assert lines_of(words) == ["Once upon", "a time", "there was"]
    assert words[0].size == words[1].size


def test_text_on_a_row_of_underscores_is_read_by_itself():
    assert lines(text("_" * 30) + text("Ada", x=50) + text("1815", x=150)) == ["Ada", "1815"]


@pytest.mark.parametrize(("matrix", "page", "turn"), [("0 1 -1 0", "", 90), ("1 0 0 1", "/Rotate 90", 270)])
def test_turned_text_is_read_along_its_line(matrix, page, turn):
    words = printed(f"BT /F 10 Tf {matrix} 90 90 Tm (net income) Tj ET", page=page).words
    assert [(word.text, word.turn, word.line) for word in words] == [("net", turn, 0), ("income", turn, 0)]


def test_glyphs_in_vertical_writing_mode_are_one_upright_line():
    system = "/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>"
    glyphs = f"<</Type/Font/Subtype/CIDFontType2/BaseFont/Helvetica{system}>>"
    entries = f"/Encoding/Identity-V/DescendantFonts[{glyphs}]/ToUnicode 5 0 R"
    vertical = f"<</Type/Font/Subtype/Type0/BaseFont/Helvetica{entries}>>"
    content = "BT /F 12 Tf 200 400 Td <002400250026> Tj ET"
    [word] = printed(content, fonts={"F": vertical}, meanings=dict(zip("$%&", "ABC", strict=True))).words
    assert (word.text, word.turn) == ("ABC", 0)


def test_a_page_can_be_sent_to_another_process():
    page = page_of(text("see here") + "40 300 m 200 300 l S", page=link(55, 89, "https://example.org"))
    assert pickle.loads(pickle.dumps(page.printed)) == page.printed
