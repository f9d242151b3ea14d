"""What a model leaves out or invents is mended or flagged, on a scan by its ink as on a PDF by its words."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from fastdeploy_vl import parse
from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.reading.draft import MAX_SECOND_READINGS
from fastdeploy_vl.documents.reading.ink.geometry import inserted
from fastdeploy_vl.documents.sources.opening import open_pages
from tests.documents.replaying import ending, pages_of, replaying, shaded
from tests.documents.sighted import NAMES, Sheet, drawn, prose, raw_pdf, stream

LAYOUTS = ["granite-docling", "dots.ocr"]


def scan_of(pdf, turn=0):
    with open_pages(pdf, 200) as pages:
        pages.render(1).image.rotate(turn, expand=True).save(scan := pdf.with_suffix(".png"))
    return scan


@pytest.fixture(params=["pdf", "scan"])
def written(request, tmp_path):
    return lambda sheet: (scan_of if request.param == "scan" else lambda pdf: pdf)(
        sheet.write(tmp_path / "a.pdf")
    )


def kinds(page):
    return [check["kind"] for check in page.get("checks", [])]


@pytest.mark.parametrize("model", NAMES)
def test_a_page_that_was_read_well_costs_one_request(written, model):
    page = (sheet := Sheet.in_columns()).read(written(sheet), model)
    assert (page["paragraphs"], page["problems"], kinds(page), len(sheet.images)) == (sheet.texts, [], [], 1)


@pytest.mark.parametrize("model", LAYOUTS)
@pytest.mark.parametrize("missed", [{0}, {3, 4}, {2, 7}, {4, 5, 6, 7}], ids=str)
def test_what_is_missing_is_added_in_its_order(written, model, missed):
    sheet = Sheet.in_columns(missed=missed)
    source = written(sheet)
    page = sheet.read(source, model)
    assert (page["paragraphs"], page["problems"]) == (sheet.texts, [])
    requests = kinds(page).count("second reading")
    assert requests == len(sheet.images) - 1
    # The PDF's words need no request.
    assert requests == 0 if source.suffix == ".pdf" else 1 <= requests <= len(missed)


def test_a_crop_takes_few_tiles_and_tokens_and_its_box_is_the_pages(tmp_path):
    whole = (sheet := Sheet.in_columns()).read(
        source := scan_of(sheet.write(tmp_path / "a.pdf")), check=False
    )
    page = (sheet := Sheet.in_columns(missed={5})).read(source)
    crop = sheet.requests[1]
    assert (crop.image.size, crop.body["mm_processor_kwargs"]["size"]) == (
        (1024, 512),
        {"longest_edge": 1024},
    )
    assert crop.body["max_tokens"] < 1000
    assert page["elements"][5]["box"] == pytest.approx(whole["elements"][5]["box"], abs=5)


def test_without_checking_nothing_is_asked_again(tmp_path):
    page = (sheet := Sheet.in_columns(missed={0})).read(sheet.write(tmp_path / "a.pdf"), check=False)
    assert (page["paragraphs"], len(sheet.images)) == (sheet.texts[1:], 1)


@pytest.mark.parametrize("model", LAYOUTS)
def test_after_a_runaway_the_rest_is_read(written, model):
    page = (sheet := Sheet.in_columns(runs_away_in=2)).read(written(sheet), model)
    assert page["paragraphs"] == sheet.texts
    assert any("and so on" in check["before"] for check in page["checks"])


@pytest.mark.parametrize("missed", [{0}, {3}, {6, 7}], ids=str)
def test_a_plain_transcription_gets_the_pdfs_missing_words(tmp_path, missed):
    page = (sheet := Sheet.in_columns(missed=missed)).read(sheet.write(tmp_path / "a.pdf"), "PaddleOCR-VL")
    assert " ".join(page["paragraphs"]) == " ".join(sheet.texts)


@pytest.mark.parametrize("model", LAYOUTS)
def test_text_on_bare_paper_is_dropped(written, model):
    page = (sheet := Sheet.in_columns(invents="Printed by us")).read(written(sheet), model)
    assert page["paragraphs"] == sheet.texts
    assert [(check["kind"], check["before"]) for check in page["checks"]] == [("dropped", "Printed by us")]


@pytest.mark.parametrize("says", ["Something else altogether " * 12, "Hm"], ids=["too much", "too little"])
def test_a_second_reading_that_does_not_suit_its_ink_is_not_used(tmp_path, says):
    sheet = Sheet.in_columns(
        missed={1}, says={1: " ".join(f"{word}{n}" for n, word in enumerate(says.split()))}
    )
    page = sheet.read(scan_of(source := sheet.write(tmp_path / "a.pdf")))
    assert page["paragraphs"] == [sheet.texts[0], *sheet.texts[2:]]
    assert "could not be read" in page["problems"][-1]
    sheet.images = []
    page = sheet.read(source)
    assert (page["paragraphs"], page["problems"], kinds(page)[-1]) == (sheet.texts, [], "text layer")


def test_a_paragraph_of_a_scan_that_lacks_most_of_its_lines_is_flagged(tmp_path):
    sheet = Sheet([(prose(n, 6, 60), 20, 460 - 110 * n) for n in range(4)])
    sheet.says[2] = sheet.texts[2][:110]
    assert "could not be read" in sheet.read(scan_of(sheet.write(tmp_path / "a.pdf")))["problems"][-1]


def test_nothing_is_taken_from_a_second_reading_that_loops(tmp_path):
    sheet = Sheet.in_columns(missed={1, 2, 3})
    sheet.says = {1: sheet.texts[1][::-1], 2: sheet.texts[3], 3: sheet.texts[3]}
    first = next(each for each in sheet.read(scan_of(sheet.write(tmp_path / "a.pdf")))["checks"])
    assert (first["kind"], first["after"], first["box"][3] - first["box"][1] > 400) == (
        "second reading",
        "",
        True,
    )


PICTURE = json.dumps([{"bbox": [0, 0, 1100, 1350], "category": "Picture"}])


@pytest.mark.parametrize(
    ("model", "reply"), [("PaddleOCR-VL", ""), ("dots.ocr", "[]"), ("dots.ocr", PICTURE)]
)
def test_a_page_that_is_read_as_nothing_is_flagged_after_bounded_retries(tmp_path, model, reply):
    sheet = Sheet([(prose(n, 1, 12), 20 + 135 * (n % 3), 460 - 60 * (n // 3)) for n in range(24)])
    with replaying(lambda _: reply) as server:
        [document] = parse(
            model, scan_of(sheet.write(tmp_path / "a.pdf")), tmp_path, server=server.url, **NAMES[model]
        )
    assert "could not be read" in document.warnings[0]
    assert 1 < len(server.requests) <= 3 + MAX_SECOND_READINGS


def test_a_failed_second_reading_keeps_the_first_and_is_tried_by_the_next_run(tmp_path):
    source = scan_of((sheet := Sheet.in_columns(missed={7})).write(tmp_path / "a.pdf"))
    with replaying(lambda request: 500 if sheet.images else sheet.answer(request)) as server:
        [document] = parse("granite-docling", source, tmp_path, server=server.url)
        assert "a second reading failed" in document.warnings[0]
        assert sheet.texts[6] in document.markdown.read_text()
        server.answer = sheet.answer
        [document] = parse("granite-docling", source, tmp_path, server=server.url)
    assert (document.warnings, sheet.texts[7] in document.markdown.read_text()) == ([], True)


@pytest.mark.parametrize("model", NAMES)
def test_slight_differences_take_the_pdfs_spelling(tmp_path, model):
    sheet = Sheet.in_columns(says={0: "Invoice 2047 for Harbor Supply comes to 98.60 in all"})
    sheet.paragraphs[0] = "Invoice 2041 for Harbour\nSupply comes to 98.50 in all", 30, 430
    page = sheet.read(sheet.write(tmp_path / "a.pdf"), model)
    assert (page["paragraphs"], len(sheet.images)) == (sheet.texts, 1)
    changes = [(check["before"], check["after"]) for check in page["checks"]]
    assert changes == [("2047", "2041"), ("Harbor", "Harbour"), ("98.60", "98.50")]


@pytest.mark.parametrize(
    "wrong", [{"a": "o"}, {chr(n): chr(n + 1) for n in range(97, 122)}], ids=["one", "all"]
)
def test_a_font_with_a_wrong_character_map_is_not_trusted(tmp_path, wrong):
    pairs = " ".join(f"<{n:02x}> <{ord(wrong.get(chr(n), chr(n))):04x}>" for n in range(32, 127))
    codes = "1 begincodespacerange <00> <ff> endcodespacerange"
    table = f"begincmap {codes} 95 beginbfchar {pairs} endbfchar endcmap"
    source = (sheet := Sheet.in_columns()).write(
        tmp_path / "a.pdf", font="/ToUnicode 6 0 R", more_objects=[stream(table)]
    )
    with open_pages(source, 144) as pages:
        assert "a" not in "".join(word.text for word in pages.render(1).words)
    assert sheet.read(source)["paragraphs"] == sheet.texts


SECRET = drawn("Agent Marlowe owes 7731 crowns", 30, 100)
HIDDEN = {
    "invisible": f"q 3 Tr {SECRET} Q",
    "white": f"q 1 g {SECRET} Q",
    "transparent": f"q /Clear gs {SECRET} Q",
    "clipped": f"q 0 0 5 5 re W n {SECRET} Q",
    "off the page": drawn("Agent Marlowe owes 7731 crowns", 30, -100),
    "under black": f"{SECRET} 25 95 200 18 re f",
    "under white": f"{SECRET} 1 g 25 95 200 18 re f",
    "on black": f"25 95 200 18 re f {SECRET}",
    "under a label": f"{SECRET} 25 95 200 18 re f 1 g {drawn('REDACTED REDACTED REDACTED', 30, 100)}",
}


@pytest.mark.parametrize("content", HIDDEN.values(), ids=HIDDEN)
def test_hidden_text_reaches_no_file_and_no_server(tmp_path, content):
    sheet = Sheet.in_columns()
    assert sheet.read(sheet.write(tmp_path / "a.pdf", content))["paragraphs"][:4] == sheet.texts[:4]
    files = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    everything = repr([files, [(each.body, each.prompt) for each in sheet.requests]])
    assert not [word for word in ("Agent", "Marlowe", "owes", "7731 ", "crowns") if word in everything]


def test_the_same_text_is_found_where_it_shows(tmp_path):
    page = (sheet := Sheet.in_columns()).read(sheet.write(tmp_path / "a.pdf", SECRET))
    assert "Agent Marlowe owes 7731 crowns" in page["paragraphs"]


def test_only_our_own_server_gets_the_words_as_a_prediction(tmp_path):
    (sheet := Sheet.in_columns()).read(source := sheet.write(tmp_path / "a.pdf"))
    assert sheet.requests[0].body["prediction"] == {"type": "content", "content": " ".join(sheet.texts)}
    with replaying(sheet.answer) as server:
        parse("granite-docling", source, tmp_path / "other", server=server.url)
    assert "prediction" not in server.requests[0].body


def test_a_missed_footer_stays_out_of_the_markdown_and_costs_no_request(tmp_path):
    page = (sheet := Sheet.in_columns()).read(
        sheet.write(tmp_path / "a.pdf", drawn("Harbour notes, page 7", 150, 20, 9))
    )
    assert (page["paragraphs"], len(sheet.images)) == (sheet.texts, 1)
    assert [each["text"] for each in page["elements"] if each["category"] == "Page-footer"] == [
        "Harbour notes, page 7"
    ]


def test_a_blank_page_is_not_sent_but_a_faint_line_and_a_photograph_are(tmp_path):
    paper = Image.fromarray(np.random.default_rng(0).normal(235, 3, (1400, 1000)).astype(np.uint8))
    ImageDraw.Draw(paper).ellipse((300, 300, 302, 302), 60)
    paper.filter(ImageFilter.SMOOTH).save(tmp_path / "1.jpg")
    ImageDraw.Draw(faint := Image.new("L", (1001, 1400), 255)).text((99, 99), "Turn over", 200, font_size=24)
    faint.save(tmp_path / "2.png")
    shaded((1002, 1400)).save(tmp_path / "3.png")
    with replaying(lambda _: "Turn over") as server:
        documents = parse(
            "model", [raw_pdf(tmp_path / "0.pdf", ""), tmp_path], tmp_path / "out", server=server.url
        )
    assert [each.markdown.read_text() for each in documents] == ["", "", "Turn over\n", "Turn over\n"]
    assert server.widths() == [1001, 1002]


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_turned_scan_is_read_upright(tmp_path, turn):
    source = (sheet := Sheet.in_columns()).write(tmp_path / "a.pdf")
    upright = Image.open(scan_of(source)).copy()
    page = sheet.read(scan_of(source, turn))
    assert [image.tobytes() == upright.tobytes() for image in sheet.images] == [True]
    assert (page["rotation"], page["width"], page["paragraphs"]) == (turn, upright.width, sheet.texts)


def test_a_turned_pdf_is_checked_against_its_words(tmp_path):
    page = (sheet := Sheet.in_columns(missed={5})).read(sheet.write(tmp_path / "a.pdf", page="/Rotate 90"))
    assert (page["rotation"], page["paragraphs"], page["problems"]) == (270, sheet.texts, [])


@pytest.mark.parametrize("scale", [0.45, 0.8])
def test_boxes_are_right_when_the_server_has_resized_the_page(written, scale):
    right = (sheet := Sheet.in_columns()).read(source := written(sheet), "dots.ocr", check=False)
    page = (sheet := Sheet.in_columns(seen_scale=scale)).read(source, "dots.ocr")
    assert (page["paragraphs"], len(sheet.images)) == (sheet.texts, 1)
    found, expected = ([each["box"] for each in own["elements"]] for own in (page, right))
    assert np.abs(np.subtract(found, expected)).max() <= 10


@pytest.mark.parametrize(("logprob", "confidence", "doubted"), [(-0.1, 0.905, False), (-1, 0.368, True)])
def test_the_models_confidence_is_recorded(tmp_path, logprob, confidence, doubted):
    shaded((300, 300)).save(source := tmp_path / "a.png")
    event = {"choices": [{"delta": {"content": "Word "}, "logprobs": {"content": [{"logprob": logprob}]}}]}
    with replaying(lambda _: [event, event, ending("stop")]) as server:
        [page] = pages_of(parse("model", source, tmp_path, server=server.url)[0])
    [element] = page["elements"]
    assert (element["confidence"], "doubt" in element, bool(page["problems"])) == (
        confidence,
        doubted,
        doubted,
    )


def test_a_photograph_without_text_says_so(tmp_path):
    shaded((1100, 1350)).save(source := tmp_path / "a.png")
    with replaying(lambda _: PICTURE) as server:
        [document] = parse("dots.ocr", source, tmp_path, server=server.url, **NAMES["dots.ocr"])
    assert document.warnings == ["page 1: the page is not blank, but no text was found on it"]


def test_second_readings_that_run_out_are_a_flag(tmp_path, monkeypatch):
    monkeypatch.setattr("fastdeploy_vl.documents.reading.draft.MAX_SECOND_READINGS", 1)
    sheet = Sheet.in_columns(missed={0, 7})
    page = sheet.read(scan_of(sheet.write(tmp_path / "a.pdf")))
    assert len(sheet.images) == 2
    assert "second readings" in page["problems"][-1]


def test_a_heading_further_down_stays_with_its_text():
    left = Element("Text", "left", (0, 0, 90, 100))
    heading = Element("Section-header", "## Next", (0, 120, 40, 130))
    wide = Element("Text", "wide", (0, 140, 200, 200))
    right = Element("Text", "right", (110, 0, 200, 100))
    assert inserted([left, heading, wide], [right]) == [left, right, heading, wide]


def test_a_tall_screenshot_is_read_in_pieces_that_cut_no_line(tmp_path):
    image = Image.new("L", (500, 5000), 255)
    for top in range(20, 4950, 45):
        ImageDraw.Draw(image).text((20, top), prose(top, 1), 0, font_size=28)
    image.save(source := tmp_path / "a.png")
    with replaying(lambda request: f"Height {request.image.height}.") as server:
        [page] = pages_of(parse("model", source, tmp_path, server=server.url, check=False)[0])
    tops, bottoms = zip(*(each["box"][1::2] for each in page["elements"]), strict=True)
    assert (tops, bottoms[-1], len(tops)) == ((0, *bottoms[:-1]), 5000, 4)
    assert np.asarray(image)[list(tops)].min() == 255


def test_a_description_of_a_scan_does_not_pass_for_its_text(tmp_path):
    shaded((300, 300)).save(source := tmp_path / "a.png")
    with replaying(lambda _: "The text on this page is an invoice.") as server:
        [document] = parse("model", source, tmp_path, server=server.url)
    assert document.warnings == ["page 1: element 1: the model described the page instead of copying it"]


@pytest.mark.parametrize(
    ("size", "font_size", "sent"),
    [
        ((1700, 2200), 28, (1536, 2048)),  # Letter
        ((2200, 1700), 28, (2048, 1536)),
        ((1700, 2200), 17, (1700, 2200)),  # Small print keeps the fourth column of tiles.
        ((1654, 2339), 60, (1654, 2339)),  # A4 has three already, and large print gets no fewer.
        ((1900, 2200), 28, (1900, 2200)),
    ],
)
def test_a_scan_is_squeezed_only_to_spare_a_strip_of_tiles(size, font_size, sent, tmp_path):
    scan = Image.new("RGB", size, "white")
    for row in range(12):
        line = "Judging by the light, the tide is high"
        ImageDraw.Draw(scan).text((200, 200 + 100 * row), line, "black", font_size=font_size)
    scan.save(tmp_path / "scan.png")
    with replaying(lambda _request: "<doctag></doctag>") as server:
        parse("granite-docling", tmp_path / "scan.png", tmp_path / "out", server=server.url)
    assert server.requests[0].image.size == sent
