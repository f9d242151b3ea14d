"""Pages that are read from their PDF alone, those that send some regions, and those that go whole."""

import random

import pytest
from PIL import Image, ImageDraw, ImageFont

from fastdeploy_vl import InputError, parse, read_pages
from fastdeploy_vl.documents.reading import from_print
from tests.documents.reading_with import HEIGHT, WIDTH, cells, otsl, rule, runs, tag, text, write
from tests.documents.replaying import pages_of, replaying
from tests.documents.whole_documents import MODEL, WholeDocument

OPENING = """The ferry left the quay at seven, and reached the island
well before the fog had lifted from the outer sound."""
CLOSING = """Nobody on board had seen the new lighthouse before, so
the captain slowed down as we passed it on our way."""
TIMES = [
    ["Stop", "Arrives", "Fare"],
    ["Quay", "7.00", "2.50"],
    ["Island", "7.40", "4.00"],
    ["Cape", "8.15", "6.50"],
]
TIMES_MARKDOWN = """| Stop | Arrives | Fare |
| --- | --- | --- |
| Quay | 7.00 | 2.50 |
| Island | 7.40 | 4.00 |
| Cape | 8.15 | 6.50 |"""
LEFT = [
    "The harbour was dredged in the spring,",
    "and the silt was taken out to the bank,",
    "where the terns have nested ever since.",
    "Their numbers have doubled, and so the",
]
RIGHT = [
    "council has closed the bank to walkers",
    "from April until the middle of August,",
    "when the last of the young have flown.",
    "Boats must keep fifty metres away too.",
]


def one_line(lines):
    return " ".join(lines.split())


def read(tmp_path, content, *replies, model="granite-docling", **options):
    """Gives the page and the requests. They get these replies in turn, and then empty ones."""
    source = write(tmp_path / "a.pdf", content)
    waiting = list(replies)
    with replaying(lambda _: waiting.pop(0) if waiting else "") as server:
        [page] = read_pages(model, source, server=server.url, **{"read": "auto"} | options)
    assert page.error is None
    return page, server.requests


def plain(tmp_path, content):
    """Gives the Markdown of a page that must need no request."""
    page, requests = read(tmp_path, content)
    assert (page.read_by, page.problems, requests) == ("pdf", [], [])
    return page.markdown


def is_whole_page(request):
    return request.image.width / request.image.height == pytest.approx(WIDTH / HEIGHT, abs=0.01)


def goes_whole(tmp_path, content):
    page, requests = read(tmp_path, content)
    return page.read_by == "model" and any(map(is_whole_page, requests))


def picture(image, left, top, width, height):
    """Draws a grey image within the content stream."""
    header = f"/W {image.width} /H {image.height} /CS /G /BPC 8 /F /AHx"
    place = f"{width} 0 0 {height} {left} {HEIGHT - top - height} cm"
    return f"q {place} BI {header} ID {image.tobytes().hex()}> EI Q\n"


def lettering(*lines):
    image = Image.new("L", (600, 60 * len(lines)), 255)
    ImageDraw.Draw(image).multiline_text((10, 8), "\n".join(lines), 0, ImageFont.load_default(34), spacing=22)
    return image


def grid(rows, columns, x=35, y=86, width=80, height=20):
    level = [rule(x, y + height * row, x + width * columns, y + height * row) for row in range(rows + 1)]
    upright = [rule(x + width * each, y, x + width * each, y + height * rows) for each in range(columns + 1)]
    return "".join(level + upright)


@pytest.mark.parametrize("model", ["granite-docling", "dots.ocr", "PaddleOCR-VL", "deepseek-vl2"])
def test_a_plain_page_needs_no_request_and_no_download(tmp_path, model):
    content = text("A Day Out", 40, 70, "B", 16) + text(OPENING, 40, 100) + text(CLOSING, 40, 140)
    page, requests = read(tmp_path, content, model=model)
    assert page.markdown == f"## A Day Out\n\n{one_line(OPENING)}\n\n{one_line(CLOSING)}"
    assert (page.read_by, requests) == ("pdf", [])


@pytest.mark.parametrize("name", ["manual", "notice"])
def test_a_whole_document_is_the_same_without_the_model(name, tmp_path):
    document = WholeDocument(name)
    with replaying() as server:
        [parsed] = parse(MODEL, document.pdf, tmp_path, server=server.url, read="auto")
    # Only a model names the language of a block of code.
    expected = document.markdown.replace("```bash", "```").replace("```python", "```")
    assert (parsed.markdown.read_text(encoding="utf-8"), server.requests) == (expected, [])


@pytest.mark.parametrize("name", ["paper", "report"])
def test_a_page_whose_regions_get_no_answer_is_read_whole(name, tmp_path):
    document = WholeDocument(name)
    with replaying(document.answer) as server:
        [parsed] = parse(MODEL, document.pdf, tmp_path, server=server.url, read="auto")
    assert parsed.markdown.read_text(encoding="utf-8") == document.markdown
    for page in pages_of(parsed):
        assert (page["read_by"] == "model") == (page.get("checks", [{}])[0].get("kind") == "whole page")


@pytest.mark.parametrize("order", ["by columns", "backwards", "across"])
def test_columns_are_read_one_after_the_other_however_they_are_drawn(tmp_path, order):
    left = [text(line, 30, 100 + 13 * row, size=9) for row, line in enumerate(LEFT)]
    right = [text(line, 220, 100 + 13 * row, size=9) for row, line in enumerate(RIGHT)]
    across = [line for pair in zip(left, right, strict=True) for line in pair]
    drawn = {"by columns": left + right, "backwards": right + left, "across": across}[order]
    assert one_line(plain(tmp_path, "".join(drawn))) == " ".join(LEFT + RIGHT)


def columns_with_a_heading(left, right, right_font="R"):
    """Draws two columns, of which the second begins with a heading."""
    heading = text("Nesting season", 220, 100, "B", size=12)
    first_column = text("\n".join(left), 30, 100, size=9)
    return first_column + heading + text("\n".join(right), 220, 120, right_font, size=9)


def test_a_heading_may_open_the_second_column(tmp_path):
    left = [*LEFT[:3], "Their numbers have doubled in ten years."]
    right = ["The council closes the bank to walkers", *RIGHT[1:]]
    markdown = plain(tmp_path, columns_with_a_heading(left, right))
    assert markdown.split("\n\n") == [" ".join(left), "## Nesting season", " ".join(right)]


def test_a_heading_that_would_cut_a_sentence_in_two_goes_to_the_model(tmp_path):
    assert goes_whole(tmp_path, columns_with_a_heading(LEFT, RIGHT))


def test_code_under_a_heading_is_no_rest_of_a_sentence(tmp_path):
    code = ["nests = count(bank, year=2020)", "print(nests, file=report)"]
    page, requests = read(tmp_path, columns_with_a_heading(LEFT, code, "C"))
    assert [element.category for element in page.elements] == ["Text", "Section-header", "Code"]
    assert requests == []


def test_labels_and_values_that_are_drawn_apart_go_to_the_model(tmp_path):
    names = [f"Berth {letter}" for letter in "ABCDEFGHIJKL"]
    amounts = [f"{row}.50" for row in range(len(names))]
    assert goes_whole(tmp_path, text("\n".join(names), 40, 100) + text("\n".join(amounts), 200, 100))


@pytest.mark.parametrize("rules", [grid(4, 3), rule(35, 86, 275, 86) + rule(35, 106, 275, 106), ""])
def test_a_table_that_adds_up_needs_no_request(tmp_path, rules):
    content = text(OPENING, 40, 55) + rules + cells(TIMES) + text(CLOSING, 40, 200)
    assert plain(tmp_path, content) == f"{one_line(OPENING)}\n\n{TIMES_MARKDOWN}\n\n{one_line(CLOSING)}"


def test_a_table_of_two_rows_is_a_table(tmp_path):
    assert plain(tmp_path, cells(TIMES[:2])) == "\n".join(TIMES_MARKDOWN.splitlines()[:3])


def test_a_heading_between_two_tables_is_in_neither_or_in_doubt(tmp_path):
    content = cells(TIMES) + text("Sundays", 40, 185, "B", 14) + cells(TIMES, y=205)
    page, requests = read(tmp_path, content)
    assert requests
    assert "Sundays" in page.markdown


def test_the_last_row_of_a_table_is_no_footer(tmp_path):
    rows = [["Month", "Trips"], ["May", "118"], ["June", "124"], ["Total", "242"]]
    assert plain(tmp_path, text(OPENING, 40, 100) + cells(rows, y=410)).endswith("| Total | 242 |")


def test_a_doubtful_table_is_sent_alone(tmp_path):
    # One text runs over two columns, which no rule parts.
    content = (
        text(OPENING, 40, 50)
        + cells(TIMES)
        + text("Closed for the whole winter", 125, 180)
        + text("Pier", 40, 180)
    )
    page, requests = read(tmp_path, content + text(CLOSING, 40, 230), otsl(TIMES, (0, 0, WIDTH, HEIGHT)))
    assert (page.read_by, page.problems, [is_whole_page(each) for each in requests]) == (
        "pdf+model",
        [],
        [False],
    )
    assert "<tr><td>Island</td><td>7.40</td><td>4.00</td></tr>" in page.markdown
    assert '<tr><td>Pier</td><td colspan="2">Closed for the whole winter</td></tr>' in page.markdown
    assert page.markdown.endswith(one_line(CLOSING))


FRACTION = (
    runs(150, 170, ("I", "v"), ("R", " = "))
    + runs(176, 163, ("I", "d"))
    + rule(173, 167, 184, 167)
    + runs(177, 177, ("I", "t"))
    + runs(188, 170, ("R", "+ 2"))
)


def test_a_formula_is_sent_alone(tmp_path):
    reply = tag("formula", r"v = \frac{d}{t} + 2", (0, 0, WIDTH, HEIGHT))
    page, [request] = read(tmp_path, text(OPENING, 40, 110) + FRACTION + text(CLOSING, 40, 220), reply)
    formula = "$$\nv = \\frac{d}{t} + 2\n$$"
    assert page.markdown == f"{one_line(OPENING)}\n\n{formula}\n\n{one_line(CLOSING)}"
    assert (page.read_by, page.problems, is_whole_page(request)) == ("pdf+model", [], False)


def test_a_misread_formula_sends_the_whole_page(tmp_path):
    reply = tag("formula", r"v = \frac{d}{t} + 7", (0, 0, WIDTH, HEIGHT))
    page, requests = read(tmp_path, text(OPENING, 40, 110) + FRACTION, reply)
    assert (page.read_by, is_whole_page(requests[1]), "7" in page.markdown) == ("model", True, False)


def test_a_misread_formula_in_one_row_is_taken_from_the_print(tmp_path):
    formula = runs(150, 170, ("I", "y"), ("R", " = 61 + "), ("I", "x"), ("^", "2"))
    reply = tag("formula", "y = 161 + x^2", (0, 0, WIDTH, HEIGHT))
    page, requests = read(tmp_path, text(OPENING, 40, 110) + formula, reply)
    assert (page.markdown.endswith("$$\ny = 61 + x^2\n$$"), page.problems, len(requests)) == (True, [], 1)


def test_lettering_in_a_picture_is_sent_alone(tmp_path):
    sign = "No dogs beyond this gate, please"
    content = text(OPENING, 40, 110) + picture(lettering(sign), 40, 160, 300, 30) + text(CLOSING, 40, 240)
    page, [request] = read(tmp_path, content, tag("text", sign, (0, 0, WIDTH, HEIGHT)))
    assert page.markdown == f"{one_line(OPENING)}\n\n{sign}\n\n{one_line(CLOSING)}"
    assert (page.read_by, page.problems, is_whole_page(request)) == ("pdf+model", [], False)


def test_a_picture_without_lettering_needs_no_request(tmp_path):
    photo = picture(Image.radial_gradient("L").resize((64, 64)), 100, 150, 150, 100)
    page, requests = read(tmp_path, text(OPENING, 40, 110) + photo + text(CLOSING, 40, 290))
    assert ([element.category for element in page.elements], requests) == (["Text", "Picture", "Text"], [])


def test_a_scan_with_a_typed_stamp_goes_whole(tmp_path):
    scan = picture(lettering(*["The minutes were read and approved"] * 10), 0, 0, WIDTH, HEIGHT)
    assert goes_whole(tmp_path, scan + text("Received on 3 May", 250, 490))


@pytest.mark.parametrize(
    "garbled", ["Ïðèâåò ìèð", "the o!ce is closed", "it costs `250 a day", "cafÃ© au lait"]
)
def test_characters_that_look_wrongly_mapped_go_to_the_model(tmp_path, garbled):
    line = text(garbled, 40, 160)
    assert goes_whole(tmp_path, text(OPENING, 40, 110) + line)


def test_a_page_that_fails_the_audit_goes_to_the_model(tmp_path, monkeypatch):
    written = from_print._written
    monkeypatch.setattr(from_print, "_written", lambda *given: written(*given)[1:])
    page, requests = read(tmp_path, text(OPENING, 40, 110) + text(CLOSING, 40, 160))
    assert (page.read_by, len(requests), one_line(OPENING) in page.markdown) == ("model", 1, True)


@pytest.mark.parametrize("options", [{"read": "model"}, {"check": False}, {"prompt": "Say it in French."}])
def test_these_options_always_mean_the_model(tmp_path, options):
    page, requests = read(tmp_path, text(OPENING, 40, 110), tag("text", one_line(OPENING)), **options)
    assert (page.read_by, len(requests)) == ("model", 1)


def test_hidden_text_stays_hidden(tmp_path):
    bar = f"0 g 38 {HEIGHT - 164} 120 14 re f\n"
    page, requests = read(tmp_path, text(OPENING, 40, 110) + text("Ada Byron paid", 40, 160) + bar)
    assert "Byron" not in page.markdown + repr([request.body for request in requests])
    assert one_line(OPENING) in page.markdown


def test_a_sideways_page_is_turned(tmp_path):
    page, requests = read(tmp_path, f"0 1 -1 0 {HEIGHT - 20} 0 cm " + text(OPENING, 40, 160))
    assert (page.markdown, page.rotation, requests) == (one_line(OPENING), 90, [])


def test_short_lines_are_not_run_together(tmp_path):
    items = [
        "Bring a coat and a pair of boots for the crossing",
        "Leave the car in the upper field",
        "Be at the quay by half past six",
    ]
    markdown = plain(tmp_path, text(f"{one_line(OPENING)[:70]}.", 40, 80) + text("\n".join(items), 40, 110))
    assert markdown.split("\n\n")[1:] == items


def test_a_hanging_indent_keeps_its_entries_apart(tmp_path):
    entries = [
        (
            "Marsh, T. Tides of the northern sounds, with tables.",
            "Second edition, with a new preface and maps, 1998.",
        ),
        ("Reed, O. Ferries and their landings, a short history.", "Privately printed."),
    ]
    content = "".join(
        text(first, 40, 100 + 26 * row) + text(second, 52, 113 + 26 * row)
        for row, (first, second) in enumerate(entries)
    )
    assert plain(tmp_path, content).split("\n\n") == [" ".join(entry) for entry in entries]


def test_a_hyphen_before_a_conjunction_stays(tmp_path):
    lines = (
        "The timetable is different during the busy pre-\nand post-season weeks, when the ferry runs twice."
    )
    assert "pre- and post-season" in plain(tmp_path, text(lines, 40, 100))


def test_the_last_lines_of_widely_spaced_columns_are_no_footers(tmp_path):
    columns = [
        text(line, x, 443 + 16 * row)
        for x, lines in [(20, LEFT), (220, RIGHT)]
        for row, line in enumerate(lines)
    ]
    assert one_line(plain(tmp_path, "".join(columns))) == " ".join(LEFT + RIGHT)


def test_a_page_number_between_the_columns_is_a_footer(tmp_path):
    columns = text("\n".join(LEFT), 20, 410) + text("\n".join(RIGHT), 242, 410)
    page, requests = read(tmp_path, columns + text("7", 213, 451))
    assert (one_line(page.markdown), requests) == (" ".join(LEFT + RIGHT), [])
    assert (page.elements[-1].category, page.elements[-1].text) == ("Page-footer", "7")


def test_the_heading_of_a_table_at_the_top_is_no_header(tmp_path):
    content = text("Winter timetable", 40, 20, "B") + cells(TIMES, y=38) + grid(4, 3, y=24)
    page, _ = read(tmp_path, content + text(CLOSING, 40, 150))
    assert [element.category for element in page.elements] == ["Section-header", "Table", "Text"]


def test_a_justified_line_with_very_wide_spaces_is_one_line(tmp_path):
    spread = "".join(text(word, x, 113) for word, x in [("well", 40), ("before", 140), ("the", 264)])
    first = "The ferry left the quay at seven, and reached the island"
    last = "fog had lifted from the outer sound and from the old pier."
    content = text(first, 40, 100) + spread + text(last, 40, 126)
    assert plain(tmp_path, content) == f"{first} well before the {last}"


def test_a_dash_that_wraps_is_no_bullet(tmp_path):
    first = "The ferry left the quay at seven, and reached the island"
    second = "well before the fog had lifted from the outer sound."
    content = text(first, 40, 100) + runs(40, 113, ("R", f"\\226 {second}"))
    assert plain(tmp_path, content) == f"{first} \u2013 {second}"


@pytest.mark.parametrize(
    ("end", "start", "expected"),
    [
        ("https://example.", "org/ferry", "https://example.org/ferry"),
        ("https:", "//example.org", "https://example.org"),
        ("https://example.org.", "Nobody", "https://example.org. Nobody"),
        ("arrival/depar-", "ture", "arrival/departure"),
        ("/var/ferry-", "times", "/var/ferry-times"),
    ],
)
def test_addresses_and_pairs_of_words_are_closed_up_rightly(tmp_path, end, start, expected):
    lines = f"The times of the ferry to the island are listed under {end}\n{start} on each day of the week."
    assert f"under {expected} on" in plain(tmp_path, text(lines, 40, 100))


def test_a_word_that_is_broken_in_two_ways_passes_the_audit(tmp_path):
    lines = """The harbour master has always kept to one prin-
ciple; he tells every captain about this princi-
ple and about the hours of the ferry to the cape."""
    assert plain(tmp_path, text(lines, 40, 100)).count("principle") == 2


def test_a_captioned_drawing_is_one_picture_with_its_boxes_and_labels(tmp_path):
    boxes = "0.5 w 50 350 70 30 re 280 350 70 30 re 50 280 70 30 re 280 280 70 30 re S\n"
    links = rule(120, 135, 280, 135) + "160 345 m 190 300 220 340 250 290 c S\n" + rule(120, 205, 280, 205)
    labels = cells([["Quay", "Island"], ["Cape", "Lock"]], x=70, y=138, width=230, height=70)
    caption = text("Figure 1: The routes of the ferry.", 120, 240)
    content = text(OPENING, 40, 80) + boxes + links + labels + caption + text(CLOSING, 40, 280)
    page, requests = read(tmp_path, content)
    assert [element.category for element in page.elements] == ["Text", "Picture", "Caption", "Text"]
    assert requests == []


def test_a_logo_above_the_columns_interrupts_none(tmp_path):
    logo = picture(Image.new("L", (40, 20), 90), 300, 20, 60, 30)
    page, _ = read(tmp_path, logo + text("\n".join(LEFT), 20, 100) + text("\n".join(RIGHT), 220, 100))
    assert page.elements[0].category == "Picture"


def test_a_wide_logo_beside_the_page_number_needs_no_request(tmp_path):
    logo = picture(lettering("Harbour Ferries of the North"), 200, 450, 180, 18)
    page, requests = read(tmp_path, text(OPENING, 40, 100) + logo + text("3", 360, 482))
    assert [element.category for element in page.elements] == ["Text", "Picture", "Page-footer"]
    assert requests == []


def test_cells_that_are_centred_in_their_rows_stay_apart(tmp_path):
    header = cells([["Option", "Meaning"]], y=100, width=70) + text("Default", 340, 100)
    retries = text("retries", 40, 120) + text("How often to try again", 110, 120) + text("3", 340, 120)
    meaning = "Factor by which the pause grows\nafter each failed attempt"
    backoff = text("backoff", 40, 143) + text(meaning, 110, 137) + text("2", 340, 143)
    assert plain(tmp_path, header + retries + backoff).splitlines()[2:] == [
        "| retries | How often to try again | 3 |",
        f"| backoff | {one_line(meaning)} | 2 |",
    ]


def test_each_card_has_its_own_text_under_its_heading(tmp_path):
    places = [(20, 80), (220, 80), (20, 190), (220, 190)]
    body = "\n".join(RIGHT[:3]).capitalize()
    cards = [text(f"Step {n}", x, y, "B", 12) + text(body, x, y + 24) for n, (x, y) in enumerate(places, 1)]
    page, _ = read(tmp_path, "".join(cards))
    assert [element.category for element in page.elements] == ["Section-header", "Text"] * 4
    assert [element.text[-1] for element in page.elements[::2]] == list("1234")


def test_code_at_the_foot_of_the_page_is_no_footer(tmp_path):
    listing = text("all: build\n\tmake_all $@", 40, 440, "C") + text(".PHONY: all", 40, 478, "C")
    page, _ = read(tmp_path, text(OPENING, 40, 100) + listing)
    assert [element.category for element in page.elements] == ["Text", "Code"]


def test_typed_rows_on_a_shade_are_code(tmp_path):
    shade = "0.93 g 35 320 300 60 re f 0 g\n"
    rows = cells([["int", "size,"], ["int", "level,"], ["char", "name"]], y=135, height=13).replace(
        "/R", "/C"
    )
    page, _ = read(tmp_path, text(OPENING, 40, 80) + shade + rows)
    assert [element.category for element in page.elements] == ["Text", "Code"]


def test_a_listing_that_spreads_its_tokens_gains_no_spaces(tmp_path):
    listing = "BT /C 10 Tf 0.8 Tc 40 350 Td [(configure --with) -170 (-kitchen) -170 (-sink)] TJ 0 Tc ET\n"
    assert "configure --with-kitchen-sink" in plain(tmp_path, text(OPENING, 40, 100) + listing)


def test_a_command_keeps_its_hyphen_at_the_end_of_a_line(tmp_path):
    first = runs(40, 100, ("R", "To choose another editor, you run "), ("C", "update-"))
    second = runs(40, 113, ("C", "alternatives"), ("R", " and pick one from its list."))
    assert "update-alternatives" in plain(tmp_path, first + second)


def test_a_large_bold_title_may_begin_in_lower_case(tmp_path):
    content = text("debian/rules", 40, 70, "B", 16) + text(OPENING, 40, 100)
    assert plain(tmp_path, content).startswith("## debian/rules\n")


@pytest.mark.parametrize("option", [{"device": "tpu"}, {"dtype": "int3"}])
def test_a_wrong_option_is_refused_though_no_page_needs_the_model(tmp_path, option):
    source = write(tmp_path / "a.pdf", text(OPENING, 40, 100))
    with pytest.raises(InputError, match=f"{next(iter(option))} must be"):
        parse(tmp_path, source, tmp_path / "out", read="auto", predictor_options=option)


def test_a_verse_is_no_footnote(tmp_path):
    verses = runs(40, 100, ("^", "1"), ("R", "The tide came in.")) + runs(
        40, 130, ("^", "2"), ("R", "It went out.")
    )
    page, _ = read(tmp_path, verses)
    assert [element.category for element in page.elements] == ["Text", "Text"]


@pytest.mark.parametrize("seed", range(25))
def test_any_arrangement_of_text_gives_each_word_once(tmp_path, seed):
    chance = random.Random(seed)
    words = (f"{first}{second}{third}" for first in "bdfgkmnp" for second in "aeiou" for third in "lrstvz")
    drawn = []
    content = ""
    for row in chance.sample(range(14), 9):
        for column in chance.sample(range(3), chance.randint(1, 3)):
            own = [next(words) for _ in range(chance.randint(1, 4))]
            drawn += own
            content += text(
                " ".join(own),
                30 + 125 * column,
                70 + 24 * row,
                chance.choice("RRB"),
                chance.choice([9, 10, 13]),
            )
        if chance.random() < 0.3:
            content += rule(30, 76 + 24 * row, 390, 76 + 24 * row)
    page, _ = read(tmp_path, content)
    found = "".join(character if character.isalpha() else " " for character in page.markdown).split()
    assert sorted(word for word in found if word in drawn) == sorted(drawn)
