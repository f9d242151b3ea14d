"""DeepSeek-OCR's recipe, from the request to the files."""

import base64
import json
import logging

import numpy as np
import pytest
from PIL import Image, ImageDraw

from fastdeploy_vl import InputError, parse, read_pages
from fastdeploy_vl.documents.sources.opening import open_pages
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.engine.engine import Engine
from fastdeploy_vl.models.deepseek_ocr.recipe import DeepseekOcrRecipe
from fastdeploy_vl.models.deepseek_ocr.references import END_TOKEN
from fastdeploy_vl.models.recipe import Answer, Crop
from fastdeploy_vl.models.registry import served_recipe
from tests.documents import reading_with, sighted
from tests.documents import replaying as replay_module
from tests.documents.replaying import pages_of, replaying, shaded, write_pdf
from tests.documents.scripted import script_replies
from tests.server.serving import serving
from tests.support import checkpoint_of

MODEL = "deepseek-ai/DeepSeek-OCR"
PROMPT = "<|grounding|>Convert the document to markdown."
SMALL_VIEW = {"base_size": 512, "image_size": 512, "crop_mode": False}  # This is the authors' quickest.
RULE = {"ngram_size": 40, "window_size": 90, "whitelist_token_ids": [128821, 128822]}


def block(label, box, content=""):
    return f"<|ref|>{label}<|/ref|><|det|>[{list(box)}]<|/det|>\n{content}\n\n"


PAGE = (
    block("title", (50, 20, 950, 100), "# Tides")
    + block("text", (50, 120, 950, 200), "Low-water is at \\(t_0\\).")
    + block("equation", (50, 220, 450, 300), "\\[h = \\frac{a}{b}\\]")
    + block("table", (50, 400, 450, 900))
    + block("table_caption", (50, 320, 450, 380), "Piers\n\n<table><tr><td>A</td><td>B</td></tr></table>")
    + block("image", (500, 500, 999, 999))
    + END_TOKEN
)
MARKDOWN = (
    "# Tides\n\nLow-water is at $t_0$.\n\n$$\nh = \\frac{a}{b}\n$$\n\nPiers\n\n| A | B |\n| --- | --- |"
)


@pytest.fixture(autouse=True)
def server_habits(monkeypatch):
    """The replaying server answers /tokenize from `vocabulary`, and refuses the fields in `refused`."""
    habits = {"vocabulary": None, "refused": [], "look_ups": 0}
    chat = replay_module._Handler.do_POST

    def post(handler):
        if handler.path != "/tokenize":
            return chat(handler)
        body = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
        habits["look_ups"] += 1
        if habits["vocabulary"] is None:
            return handler._json(404, {"detail": "Not Found"})
        bos = [0] if body.get("add_special_tokens", True) else []
        return handler._json(200, {"tokens": [*bos, *habits["vocabulary"][body["prompt"]]]})

    send_json = replay_module._Handler._json

    def explained(handler, status, value):
        if status == 400:
            body = handler.server.replay.requests[-1].body
            field = next(name for name in habits["refused"] if name in body)
            value = {"error": {"message": f"{field}: extra inputs are not permitted"}}
        send_json(handler, status, value)

    monkeypatch.setattr(replay_module._Handler, "do_POST", post)
    monkeypatch.setattr(replay_module._Handler, "_json", explained)
    return habits


@pytest.mark.parametrize(
    ("name", "family"),
    [
        (MODEL, "deepseek-ocr"),
        ("deepseek-ai/DeepSeek-OCR-2", "deepseek-ocr"),
        ("deepseek_ocr:3b", "deepseek-ocr"),
        ("deepseek-ai/deepseek-vl2-tiny", "other"),
    ],
)
def test_the_served_name_tells_the_family(name, family):
    assert served_recipe(name).name == family


def test_a_page_is_asked_for_as_the_authors_do_and_written_whole(tmp_path):
    source = write_pdf(tmp_path / "sea.pdf", [500], height=500)
    with replaying(lambda _: PAGE) as server:
        [document] = parse(
            "m", source, tmp_path / "out", server=server.url, family="deepseek-ocr", check=False
        )
    [request] = server.requests
    assert (request.prompt, request.image.size) == (PROMPT, (1000, 1000))
    assert (request.body["vllm_xargs"], request.body["skip_special_tokens"]) == (RULE, False)
    assert "mm_processor_kwargs" not in request.body

    assert document.markdown.read_text().startswith(f"{MARKDOWN}\n\n![")
    assert not document.warnings
    boxes = {each["category"]: each["box"] for each in pages_of(document)[0]["elements"]}
    assert (boxes["Table"], boxes["Picture"]) == ([50, 400, 450, 900], [500, 500, 1000, 1000])
    with Image.open(tmp_path / "out/sea_files/page-1-6.png") as picture:
        assert picture.size == (500, 500)


@pytest.mark.parametrize("fixture", ["deepseek-ocr", "deepseek-ocr-2"])
def test_a_checkpoint_tells_the_family(fixture):
    assert served_recipe(str(checkpoint_of(fixture))) is DeepseekOcrRecipe


def test_our_engine_is_asked_alike_by_every_way_to_it(tmp_path, monkeypatch):
    asked, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda *given: asked.append(given[2]) or submit(*given))
    script_replies(monkeypatch, *[PAGE.removesuffix(END_TOKEN)] * 3)
    source = write_pdf(tmp_path / "a.pdf", [200])
    with serving("deepseek-ocr", mm_processor_kwargs=SMALL_VIEW) as served:
        [embedded] = read_pages(served.model, source)
        [remote] = read_pages(MODEL, source, server=served.url)
        upload = {"file": base64.b64encode(source.read_bytes()).decode()}
        [uploaded] = served.http.post("/v1/documents", json=upload).json()["pages"]
        cells = tuple(map(served.model.engine.processor.tokenizer.id_of, ["<td>", "</td>"]))
    assert "| A | B |" in embedded.markdown
    assert embedded.markdown == remote.markdown == uploaded["markdown"]
    assert [(each.ngram_size, each.window_size, each.whitelist_token_ids) for each in asked] == [
        (40, 90, cells)
    ] * 3


@pytest.mark.parametrize(
    ("vocabulary", "ids"),
    [({"<td>": [7], "</td>": [8]}, [7, 8]), ({"<td>": [1, 2], "</td>": [3, 2]}, [128821, 128822])],
)
def test_a_server_is_asked_once_for_the_ids_of_cells(tmp_path, server_habits, vocabulary, ids):
    server_habits["vocabulary"] = vocabulary
    source = write_pdf(tmp_path / "a.pdf", [100, 101])
    with replaying(lambda _: PAGE) as server:
        list(read_pages(MODEL, source, server=server.url, check=False, batch_size=1))
    assert [request.body["vllm_xargs"]["whitelist_token_ids"] for request in server.requests] == [ids, ids]
    assert server_habits["look_ups"] == 2


@pytest.mark.parametrize("refused", [["vllm_xargs"], ["logprobs"], ["vllm_xargs", "logprobs"]], ids=str)
def test_a_server_that_refuses_a_field_reads_without_it(tmp_path, server_habits, caplog, refused):
    server_habits["refused"] = refused
    source = write_pdf(tmp_path / "a.pdf", [100, 101, 102])
    with replaying(lambda request: 400 if request.body.keys() & refused else PAGE) as server:
        pages = list(read_pages(MODEL, source, server=server.url, check=False, batch_size=1))
    assert [page.markdown.startswith(MARKDOWN) for page in pages] == [True] * 3
    assert len(server.requests) == 3 + len(refused)
    assert server.requests[-1].body.keys() & {"vllm_xargs", "logprobs"} == {"vllm_xargs", "logprobs"} - {
        *refused
    }
    warnings = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert ["rule against repeats" in each.message for each in warnings] == [True] * ("vllm_xargs" in refused)


@pytest.mark.parametrize(
    ("options", "prompt", "reply", "text"),
    [
        ({"task": "text"}, "Free OCR.", f"# Tides\n\nWords.{END_TOKEN}", "# Tides\n\nWords."),
        ({"prompt": "<image>\\nFree OCR. "}, "Free OCR.", block("text", (1, 2, 30, 40), "Words."), "Words."),
        ({"task": "figure"}, "Parse the figure.", "A rising line.", "A rising line."),
        ({"prompt": "<image>\n<|grounding|>OCR this image."}, None, block("text", (1, 2, 30, 40)), "text"),
        ({"prompt": "Find a."}, None, block("a", (1, 2, 3, 4)), block("a", (1, 2, 3, 4)).strip()),
    ],
    ids=["text", "the authors' spelling", "figure", "lines", "own"],
)
def test_tasks_and_prompts(tmp_path, options, prompt, reply, text):
    shaded((300, 200)).save(source := tmp_path / "a.png")
    with replaying(lambda _: reply) as server:
        [page] = read_pages(MODEL, source, server=server.url, check=False, **options)
    [request] = server.requests
    assert request.prompt == (prompt or options["prompt"].removeprefix("<image>\n"))
    assert request.body["vllm_xargs"] == RULE
    assert ([each.text for each in page.elements], page.problems) == ([text], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"task": "table"}, "text, figure"), ({"layout_model": "folder"}, "takes no layout model")],
)
def test_options_of_other_families_are_refused(tmp_path, options, message):
    with replaying() as server, pytest.raises(InputError, match=message):
        parse(MODEL, write_pdf(tmp_path / "a.pdf", [100]), tmp_path, server=server.url, **options)


@pytest.mark.parametrize(
    ("box", "size"),
    [
        ((100, 100, 500, 130), (640, 640)),
        ((100, 100, 1100, 130), (1280, 640)),
        ((100, 100, 1100, 1000), (1280, 1280)),
        ((0, 0, 1200, 1700), (1280, 1920)),
    ],
)
def test_a_crop_fills_whole_tiles_and_its_boxes_lead_back_to_the_page(box, size):
    image = Image.new("RGB", (1200, 1700), "white")
    ImageDraw.Draw(image).rectangle((200, 105, 399, 124), "black")
    recipe = DeepseekOcrRecipe(PROMPT, {})
    question = recipe.crop_question(Page(1, image), Crop(box, line_height=20))
    assert question.image.size == size

    ink = Image.fromarray(np.asarray(question.image.convert("L")) < 128).getbbox()
    assert (ink[2] - ink[0]) / (ink[3] - ink[1]) == pytest.approx(10, abs=0.6)
    seen = [round(999 * edge / side) for edge, side in zip(ink, size * 2, strict=True)]
    [element], _ = recipe.elements(Answer(block("text", seen, "Ink")), question.region)
    assert element.box == pytest.approx((200, 105, 400, 125), abs=3)


def test_lettering_is_asked_for_as_plain_text():
    recipe = DeepseekOcrRecipe(PROMPT, {})
    crop = Crop((10, 10, 90, 40), line_height=20, lettering=True)
    question = recipe.crop_question(Page(1, shaded((300, 200), "RGB")), crop)
    [element], problems = recipe.elements(Answer("EXIT"), question.region)
    assert (question.prompt, element.text, element.box, problems) == ("Free OCR.", "EXIT", crop.box, [])


class GroundedSheet(sighted.Sheet):
    def _reply(self, request, found):
        sides = request.image.size * 2
        return "".join(
            block("text", [round(999 * edge / side) for edge, side in zip(box, sides, strict=True)], text)
            for text, box in found
        )


def test_a_paragraph_that_is_missed_on_a_scan_is_read_from_a_crop(tmp_path):
    sheet = GroundedSheet.in_columns(missed={2})
    with open_pages(sheet.write(tmp_path / "a.pdf"), 200) as pages:
        pages.render(1).image.save(scan := tmp_path / "scan.png")
    with replaying(sheet.answer) as server:
        [page] = read_pages(MODEL, scan, server=server.url)
    assert ([each.text for each in page.elements], page.problems) == (sheet.texts, [])
    assert [request.image.size for request in server.requests[1:]] == [(640, 640)]


def test_a_pdfs_words_overrule_the_reply_in_lists_and_tables(tmp_path):
    rows = [["Pier", "Depth"], ["North", "4.5"], ["South", "7.0"]]
    content = reading_with.text("Harbour works", 40, 50, "B", 16) + reading_with.cells(rows)
    content += reading_with.text("- Dredge the channel\n- Paint the crane\n- Mend the quay", 40, 200)
    html = "".join(f"<tr><td>{pier}</td><td>{depth}</td></tr>" for pier, depth in rows).replace("4.5", "4.6")
    reply = block("title", (90, 70, 400, 110), "# Harbour works")
    reply += block("table", (90, 180, 400, 290), f"<table>{html}</table>")
    reply += block(
        "text", (90, 380, 400, 460), "- Dredge the channel  \n- Paint the crane  \n- Mend the quay"
    )
    with replaying(lambda _: reply) as server:
        [page] = read_pages(
            MODEL, reading_with.write(tmp_path / "a.pdf", content), server=server.url, read="model"
        )
    assert page.markdown == (
        "# Harbour works\n\n| Pier | Depth |\n| --- | --- |\n| North | 4.5 |\n| South | 7.0 |\n\n"
        "- Dredge the channel\n- Paint the crane\n- Mend the quay"
    )
    assert (page.problems, len(server.requests)) == ([], 1)


def read_reply(tmp_path, reply, model=MODEL, **options):
    shaded((999, 999)).save(source := tmp_path / "a.png")
    with replaying(lambda _: reply) as server:
        [page] = read_pages(model, source, server=server.url, family="deepseek-ocr", check=False, **options)
    return page


@pytest.mark.parametrize(
    ("model", "written", "meant"),
    [
        (MODEL, "An up- to- date chart of 2024- 03- 09.", "An up-to-date chart of 2024-03-09."),
        (MODEL, "Pre- and post- war|Low- water \\(ab- c\\)", "Pre- and post-war|Low-water \\(ab- c\\)"),
        (MODEL, "up- to- date Cl- ions, grade A- work", "up-to-date Cl- ions, grade A- work"),
        (MODEL, "Cl- ions, HCO3- ions and grade A- students", None),
        (MODEL, "The quay- see below", None),
        (MODEL, "A well-kept quay|up- to- date", None),
        (f"{MODEL}-2", "An up- to- date chart", None),
        ("unnamed", "An up- to- date chart", None),
    ],
)
def test_only_the_habitual_space_after_a_hyphen_goes(tmp_path, model, written, meant):
    reply = "".join(block("text", (1, 2, 30, 40), text) for text in written.split("|"))
    assert "|".join(each.text for each in read_reply(tmp_path, reply, model).elements) == (meant or written)


@pytest.mark.parametrize("model", [f"{MODEL}-2", "deepseek_ocr2", str(checkpoint_of("deepseek-ocr-2"))])
def test_version_2_is_not_asked_to_parse_a_figure(tmp_path, model):
    with pytest.raises(InputError, match="does not know the task figure"):
        read_reply(tmp_path, "A line.", model, task="figure")


def test_each_place_that_was_located_is_an_element(tmp_path):
    prompt = "Locate <|ref|>tide<|/ref|> in the image."
    page = read_reply(
        tmp_path, "<|ref|>tide<|/ref|><|det|>[[0, 0, 40, 9], [0, 50, 40, 90]]<|/det|>", prompt=prompt
    )
    assert [(each.text, each.box) for each in page.elements] == [
        ("tide", (0, 0, 40, 9)),
        ("tide", (0, 50, 40, 90)),
    ]
    assert page.problems == []
    assert read_reply(tmp_path, "None.", prompt=prompt).problems == ["the reply has no usable box"]


@pytest.mark.parametrize("cell", ["a<b and c>d", "R&D <b and c> d", "0<p or q=1>r", "x<a max>y"])
def test_a_cell_keeps_text_that_only_looks_like_a_tag(tmp_path, cell):
    table = f'<table border><tr><td align=left>{cell}</td><td><span lang="en">n</span></td></tr></table>'
    page = read_reply(tmp_path, block("table", (1, 2, 30, 40), table))
    assert page.markdown.replace("&lt;", "<") == f"| {cell} | n |\n| --- | --- |"
