"""The tasks that came with PaddleOCR-VL-1.5, and how its releases are told apart."""

import html
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from fastdeploy_vl import InputError, Predictor, parse, read_pages
from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.models.paddleocr_vl.recipe import PaddleOcrVlRecipe
from fastdeploy_vl.models.paddleocr_vl.releases import Release, release_of
from fastdeploy_vl.models.paddleocr_vl.spotting import SpottingRecipe, read_spotting
from fastdeploy_vl.models.recipe import Answer, Choices
from tests.documents.replaying import ending, pages_of, replaying, shaded, write_pdf
from tests.documents.scripted import script_replies
from tests.support import IMAGES, checkpoint_of, copy_checkpoint

PADDLEX = json.loads((Path(__file__).parent / "recorded/paddlex-1.5.json").read_text())
FRAME = (0, 0, 1000, 1000)


def tokens(*coordinates):
    return "".join(f"<|LOC_{value}|>" for value in coordinates)


def line(text, left=100, top=100, right=500, bottom=150):
    return text + tokens(left, top, right, top, right, bottom, left, bottom) + "\n"


def question_about(image, **options):
    page = Page(1, image)
    [question] = SpottingRecipe("Spotting:", options).questions(page, page.box)
    return question


@pytest.fixture
def later_checkpoint(tmp_path):
    folder = copy_checkpoint("paddleocr-vl", tmp_path)
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("'Assistant: '", "'Assistant:\\n'"))
    return folder


@pytest.mark.parametrize("case", PADDLEX["spotting"])
def test_the_lines_are_those_of_paddlex(case):
    elements, problems = read_spotting(Answer(case["reply"]), (0, 0, *case["size"]))
    assert ([each.text for each in elements], problems) == (case["rec_texts"], [])
    np.testing.assert_allclose([each.polygon for each in elements], case["rec_polys"], atol=0.5)


def test_the_image_is_doubled_as_in_paddlex():
    for size, sent in PADDLEX["spotting_sizes"]:
        assert list(question_about(Image.new("RGB", size)).image.size) == sent
    doubled = question_about(Image.open(IMAGES / "landscape.png").convert("RGB")).image
    assert np.asarray(doubled).ravel()[::4999].tolist() == PADDLEX["landscape_doubled"]


def test_the_user_s_limit_of_pixels_wins():
    options = question_about(Image.new("RGB", (50, 50)), max_pixels=500_000).options
    assert options == {"min_pixels": 112_896, "max_pixels": 500_000}


@pytest.mark.parametrize(
    "coordinates",
    [[], [1] * 7, [1] * 9, [1] * 7 + [1001]],
    ids=["none", "too few", "too many", "out of range"],
)
def test_a_line_with_broken_coordinates_keeps_its_text_and_spoils_no_other(coordinates):
    reply = f"Broken{tokens(*coordinates)}\n{line('Sound')}"
    elements, problems = read_spotting(Answer(reply), (0, 2000, 1000, 3000))
    assert [(each.text, each.box) for each in elements] == [
        ("Broken", None),
        ("Sound", (100, 2100, 500, 2150)),
    ]
    assert problems == ["1 line(s) have no usable position"]


def test_a_line_s_confidence_is_that_of_its_text():
    pieces = ["Tide", *[tokens(5)] * 8, "\n", "Ebb", *[tokens(7)] * 8]
    ends = np.cumsum([len(piece) for piece in pieces]).tolist()
    logprobs = [math.log({"Tide": 0.9, "Ebb": 0.5}.get(piece, 0.1)) for piece in pieces]
    elements, _ = read_spotting(Answer("".join(pieces), ends=ends, logprobs=logprobs), FRAME)
    assert [each.confidence for each in elements] == [0.9, 0.5]


def test_spotting_gives_each_line_its_box_and_polygon(tmp_path):
    reply = (
        "High tide"
        + tokens(100, 200, 900, 100, 920, 250, 120, 350)
        + "\n"
        + line(r"\(h^{2}\) <script>", top=120)
    )
    shaded((500, 200)).save(source := tmp_path / "sign.png")
    with replaying(lambda _: reply) as server:
        [document] = parse("PaddleOCR-VL-1.5-0.9B", source, tmp_path, server=server.url, task="spotting")
    [request] = server.requests
    assert (request.prompt, request.image.size) == ("Spotting:", (1000, 400))
    assert request.body["mm_processor_kwargs"] == {"min_pixels": 112_896, "max_pixels": 1_605_632}
    assert request.body["skip_special_tokens"] is False
    assert pages_of(document)[0]["elements"][0] == {
        "category": "Text",
        "text": "High tide",
        "box": [50, 20, 460, 70],
        "picture": None,
        "polygon": [[50, 40], [450, 20], [460, 50], [60, 70]],
    }
    assert document.markdown.read_text().startswith("High tide\n\n$h^{2}$")
    assert "<script" not in document.markdown.read_text()
    assert not document.warnings


def test_a_pdf_s_lines_stay_apart(tmp_path):
    texts = ["The harbour opened in 1887 and", "ships arrive every morning."]
    source = write_pdf(tmp_path / "a.pdf", [300], texts=[texts])
    reply = line(texts[0], 60, 130, 830, 220) + line(texts[1], 60, 280, 720, 370)
    with replaying(lambda _: reply) as server:
        [page] = read_pages("PaddleOCR-VL-1.6", source, server=server.url, task="spotting")
    assert ([each.text for each in page.elements], page.problems) == (texts, [])


def test_the_drawing_shows_a_line_s_polygon_and_not_its_box(tmp_path):
    shaded((600, 600)).save(source := tmp_path / "sign.png")
    with replaying(lambda _: "Tide" + tokens(100, 100, 900, 700, 900, 900, 100, 300)) as server:
        [document] = parse(
            "PaddleOCR-VL-1.5", source, tmp_path, server=server.url, task="spotting", draw=True
        )
    with Image.open(tmp_path / pages_of(document)[0]["drawing"]) as drawing:
        saturation = drawing.convert("HSV").getchannel("S")
    assert saturation.getpixel((300, 240)) > 100  # This is the middle of the polygon's upper side.
    assert saturation.getpixel((300, 538)) < 20  # This is on the box's lower side.


def test_a_reply_that_is_cut_off_keeps_its_lines():
    with replaying(lambda _: [line("Whole"), "Part<|LOC_5|><|LOC_", ending("length")]) as server:
        [page] = read_pages("PaddleOCR-VL-1.6", IMAGES / "page.png", server=server.url, task="spotting")
    assert [(each.text, bool(each.box)) for each in page.elements] == [("Whole", True), ("Part", False)]
    assert "cut off" in page.problems[0]


def test_a_server_that_cannot_spot_is_flagged():
    with replaying(lambda _: "High tide\nLow tide") as server:
        [page] = read_pages("PaddleOCR-VL", IMAGES / "page.png", server=server.url, task="spotting")
    assert [(each.text, each.box) for each in page.elements] == [("High tide", None), ("Low tide", None)]
    assert page.problems == ["the reply has no positions; spotting needs PaddleOCR-VL-1.5 or later"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"task": "text"}, "High\nLow"), ({"prompt": "Spotting:"}, line("High") + line("Low").strip())],
)
def test_coordinates_stay_only_in_the_reply_to_the_user_s_own_prompt(options, expected):
    with replaying(lambda _: line("High") + line("Low")) as server:
        [page] = read_pages(
            "PaddleOCR-VL-1.5", IMAGES / "tiny.png", server=server.url, check=False, **options
        )
    assert [each.text for each in page.elements] == [expected]


def test_the_embedded_engine_spots_and_reads_a_seal(later_checkpoint, monkeypatch):
    script_replies(monkeypatch, line("Tide", 0, 0, 1000, 1000), "Harbour Office")
    with Predictor(later_checkpoint, device="cpu") as predictor:
        [spotted] = read_pages(predictor, IMAGES / "tiny.png", task="spotting", check=False)
        [seal] = read_pages(predictor, IMAGES / "tiny.png", task="seal", check=False)
    assert [(each.text, each.box) for each in spotted.elements] == [("Tide", (0, 0, *spotted.image.size))]
    assert seal.markdown == "Harbour Office"


def test_a_seal_is_read_as_a_task():
    with replaying(lambda _: "Harbour Office") as server:
        [page] = read_pages("PaddleOCR-VL-1.5", IMAGES / "shape.png", server=server.url, task="seal")
        with pytest.raises(InputError, match="does not tell its version"):
            list(read_pages("PaddleOCR-VL", IMAGES / "shape.png", server=server.url, task="seal"))
    assert [request.prompt for request in server.requests] == ["Seal Recognition:"]
    assert (page.markdown, page.problems) == ("Harbour Office", [])


@pytest.mark.parametrize("task", ["seal", "spotting"])
def test_the_first_release_is_refused_the_later_tasks(task, tmp_path):
    with pytest.raises(InputError, match=rf"{task} needs PaddleOCR-VL-1\.5 or later"):
        parse(checkpoint_of("paddleocr-vl"), IMAGES / "tiny.png", tmp_path, task=task)


@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("PaddlePaddle/PaddleOCR-VL-1.5", Release.LATER),
        ("PaddleOCR-VL-1.6-0.9B", Release.LATER),
        ("paddleocr_vl_1_6", Release.LATER),
        ("paddleocr-vl:v1.5", Release.LATER),
        ("PaddleOCR-VL-0.9B", Release.UNKNOWN),
        ("PaddlePaddle/PaddleOCR-VL", Release.UNKNOWN),
        ("paddleocr-vl-1-8bit", Release.UNKNOWN),
        ("model", Release.UNKNOWN),
    ],
)
def test_a_served_name_tells_only_a_later_release(name, release, tmp_path):
    assert release_of(name, tmp_path / name) is release


def test_the_chat_template_tells_the_release_whatever_the_name(later_checkpoint):
    assert release_of("PaddleOCR-VL-1.5", checkpoint_of("paddleocr-vl")) is Release.FIRST
    assert release_of("fine-tuned", later_checkpoint) is Release.LATER

    template = later_checkpoint / "chat_template.jinja"
    (later_checkpoint / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    assert release_of("fine-tuned", later_checkpoint) is Release.LATER


def test_the_keys_of_saved_pages_are_unchanged(later_checkpoint):
    """The keys hold these reprs, so a change would read every page again."""
    choices = Choices("PaddleOCR-VL-1.5", "table", None, {}, None, False, later_checkpoint)
    assert repr(PaddleOcrVlRecipe.from_choices(choices)) == (
        "PaddleOcrVlRecipe(prompt='Table Recognition:', options={}, category='Table', detector=None)"
    )
    assert repr(Element("Text", "Tide", None)) == (
        "Element(category='Text', text='Tide', box=None, confidence=None, doubt='', typeset=None)"
    )


def test_a_dense_page_of_equal_cells_is_no_runaway():
    chance = random.Random(0)
    places = [(50 * column, 20 * row + chance.randint(0, 1)) for row in range(49) for column in range(19)]
    reply = "".join(line("0.00", x, y, x + 40, y + 15) for x, y in places)
    with replaying(lambda _: [reply, ending("stop")]) as server:
        [page] = read_pages("PaddleOCR-VL-1.6", IMAGES / "page.png", server=server.url, task="spotting")
    assert (len(page.elements), page.problems) == (len(places), [])


def test_a_later_release_is_not_told_to_be_later():
    with replaying(lambda _: "High tide") as server:
        [page] = read_pages("PaddleOCR-VL-1.6", IMAGES / "page.png", server=server.url, task="spotting")
    assert page.problems == ["the reply has no positions"]


def test_lines_show_as_they_are_printed():
    texts = ["# 5 items", "---", "***", "___", "1. a*b*c", "- 4", "* x", "> 3", "<b>x</b>", "`a`", "-5", "#5"]
    reply = "".join(line(text, top=50 * row, bottom=50 * row + 40) for row, text in enumerate(texts))
    with replaying(lambda _: reply) as server:
        [page] = read_pages("PaddleOCR-VL-1.6", IMAGES / "page.png", server=server.url, task="spotting")
    assert MarkdownIt().render(page.markdown).splitlines() == [
        f"<p>{html.escape(text)}</p>" for text in texts
    ]
