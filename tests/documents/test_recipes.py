"""granite-docling's DocTags, and PaddleOCR-VL's layout detector."""

import json
import logging
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import paddle
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastdeploy_vl import CheckpointError, InputError, Predictor, parse, read_pages
from fastdeploy_vl.checkpoint import hub
from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core import host
from fastdeploy_vl.documents.export.blocks import page_markdown
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.models.paddleocr_vl import detections
from fastdeploy_vl.models.paddleocr_vl.detector import Detector
from fastdeploy_vl.models.paddleocr_vl.detector_process import child_variables
from fastdeploy_vl.models.paddleocr_vl.recipe import trim_margins
from fastdeploy_vl.models.recipe import Answer, Crop
from fastdeploy_vl.models.registry import FAMILIES, recipe_of
from fastdeploy_vl.models.smolvlm.doctags import read_doctags
from tests.documents.replaying import pages_of, replaying, shaded
from tests.documents.sighted import drawn, raw_pdf
from tests.support import IMAGES, REAL_DOCLING, assert_recorded, cases_of, checkpoint_of, greedy

DOCLING, PADDLEX = (
    json.loads((Path(__file__).parent / f"recorded/{name}.json").read_text())
    for name in ("docling", "paddlex")
)
LABELS = PADDLEX["labels"]


def doctags(reply):
    return read_doctags(Answer(reply), (0, 0, *DOCLING["size"]))[0]


def test_doctags_give_the_items_that_docling_core_reads():
    by_box = {each.box: each for each in doctags(DOCLING["reply"])}
    assert len(by_box) == len(DOCLING["items"])
    for item in DOCLING["items"]:
        element = by_box[tuple(item["box"])]
        assert element.category.lower().replace("-", "_") == item["label"]
        # docling-core keeps the model's spaces in a formula.
        assert item["text"].replace("{ R } { 2 }", "{R}{2}").replace("frac ", "frac") in element.text
        found = re.findall(r'<t[dh](?: rowspan="(\d)")?(?: colspan="(\d)")?>([^<]*)', element.text)
        cells = [[text, int(rows or 1), int(columns or 1)] for rows, columns, text in found]
        assert cells == [cell[:3] for cell in item.get("cells", [])]


def test_doctags_keep_both_captions_of_a_picture_without_a_place():
    place = "<loc_10><loc_10><loc_90><loc_20>"
    reply = f"<picture><caption>{place}One</caption><caption>{place}Two</caption></picture>"
    assert [each.text for each in doctags(reply) if each.category == "Caption"] == ["One", "Two"]


def test_doctags_become_markdown():
    blocks = page_markdown(PageResult(1, elements=doctags(DOCLING["reply"])), margins=False).split("\n\n")
    assert blocks[:4] == ["# Tides", "## Readings", "### March", "Low water was 0.6 m."]
    assert blocks[4:6] == ["- Check the gauge.\n- Wait.", "1. Enter.\n2. Moor."]
    assert blocks[6].startswith('<table><tr><th rowspan="2">Gauge</th><th colspan="2">Level</th></tr>')
    assert "<tr><th>Pier</th><td>4.8</td>" in blocks[6]
    code, formula = "```python\nif low:\n    wait()\n```", "$$\nh = \\frac{R}{2}\n$$"
    assert blocks[7:] == ["Table 1. Levels", formula, code, "Figure 1. Range", "Measured at noon."]


@given(st.integers(0, len(DOCLING["reply"])))
def test_doctags_that_are_cut_anywhere_keep_their_whole_elements_and_show_no_tag(cut):
    elements, whole = doctags(DOCLING["reply"][:cut]), doctags(DOCLING["reply"])
    assert sum(each not in whole for each in elements) <= 1
    assert not re.search(r"<(loc|[a-z]+cel|ched|_|/?text)", "".join(each.text for each in elements))


@pytest.mark.download
def test_granite_docling_takes_the_steps_of_transformers():
    case = cases_of("granite-docling")["page"]
    with Predictor(REAL_DOCLING, dtype="float32", device="cpu") as predictor:
        reply = predictor.chat(case["messages"], greedy(case), mm_processor_kwargs=case["processor_kwargs"])
    assert_recorded(reply, case)
    assert reply.finish_reason == "stop"


def test_the_regions_are_those_of_paddlex():
    for page in PADDLEX["pages"]:
        kept, found = detections.filter_detections(np.float32(page["rows"]), LABELS, page["size"]), []
        for group in detections.joined(kept):
            size, lefts = detections.stacked(boxes := [list(each.box) for each in group])
            found.append({"label": group[0].label, "boxes": boxes, "size": list(size), "lefts": lefts})
        assert found == page["regions"]


class Graph(paddle.nn.Layer):
    """The detector's contract. Its boxes are in thousandths of the page, and need all three inputs."""

    def __init__(self, rows):
        super().__init__()
        self.rows = self.create_parameter([len(rows), len(rows[0])])
        self.rows.set_value(np.float32(rows))

    def forward(self, im_shape, image, scale_factor):
        sides = paddle.flip(im_shape / scale_factor, 1).tile([1, 2]) * paddle.ceil(image.max())
        rows = paddle.concat([self.rows[:, :2], self.rows[:, 2:6] * sides / 1000, self.rows[:, 6:]], 1)
        return rows, paddle.full([1], self.rows.shape[0], "int32")


REGIONS = [  # in reading order
    ("header", [100, 10, 900, 40], "Tides | 12"),
    ("doc_title", [100, 60, 800, 120], "Tides"),
    ("paragraph_title", [100, 140, 700, 185], "2.1 Readings"),
    ("table", [100, 200, 600, 400], "<fcel>A<fcel>B<nl><fcel>1<fcel>2<nl>"),
    ("image", [100, 420, 500, 590], None),
    ("display_formula", [100, 620, 400, 700], "\\[x^{2}\\]"),
    ("text", [100, 720, 300, 900], "The end."),
]


@pytest.fixture(scope="module", params=[2, 3], ids=["V2", "V3"])
def detector(request, tmp_path_factory):
    folder, columns = tmp_path_factory.mktemp("detector"), 10 - request.param
    rows = [[LABELS.index(label), 0.9, *box, place, 0] for place, (label, box, _) in enumerate(REGIONS)]
    rows = [row[:columns] for row in [*rows[::-1], [22, 0.2, 600, 720, 900, 900, 9, 0]]]
    shapes = {"im_shape": [None, 2], "image": [None, 3, 800, 800], "scale_factor": [None, 2]}
    inputs = [paddle.static.InputSpec(shape, "float32", name) for name, shape in shapes.items()]
    paddle.jit.save(paddle.jit.to_static(Graph(rows), inputs, full_graph=True), str(folder / "inference"))
    steps = [
        {"type": "Resize", "target_size": [800, 800], "keep_ratio": False, "interp": 2},
        {"type": "NormalizeImage", "norm_type": "none", "mean": [0, 0, 0], "std": [1, 1, 1]},
        {"type": "Permute"},
    ]
    (folder / "inference.yml").write_text(json.dumps({"Preprocess": steps, "label_list": LABELS}))
    return folder


def test_pixels_are_prepared_as_in_paddlex(detector):
    image = Image.open(IMAGES / "landscape.png").convert("RGB")
    inputs = Detector(detector).inputs(image)
    assert inputs["image"].flatten()[::4999] * 255 == pytest.approx(PADDLEX["landscape_pixels"], abs=1.01)
    assert inputs["scale_factor"][0] == pytest.approx([800 / image.height, 800 / image.width])
    assert list(trim_margins(Image.open(IMAGES / "page.png").convert("RGB")).size) == PADDLEX["page_trimmed"]


def test_the_detector_s_graph_never_runs_in_the_caller_s_process(detector, monkeypatch):
    """Paddle would hold the GIL for the whole page."""
    monkeypatch.setattr(paddle.inference, "create_predictor", lambda _: pytest.fail("it was loaded here"))
    with ThreadPoolExecutor(1) as pool:
        opened = pool.submit(Detector, detector).result()
    found = opened.find(Image.new("RGB", (1000, 1000), "white"))
    assert [(each.label, list(each.box)) for each in found] == [(label, box) for label, box, _ in REGIONS]


@pytest.mark.parametrize(
    ("flags", "given", "expected"),
    [
        ({"AuthenticAMD", "avx2"}, None, "5"),
        ({"AuthenticAMD", "avx2"}, "4", "4"),
        ({"AuthenticAMD", "avx"}, None, None),
        ({"GenuineIntel", "avx2", "avx512f"}, None, None),
    ],
    ids=["AMD", "chosen by the user", "AMD without AVX2", "Intel"],
)
def test_mkl_is_told_to_use_avx2_only_on_amd(monkeypatch, flags, given, expected):
    monkeypatch.setattr(host, "cpu_flags", lambda: flags)
    monkeypatch.delenv("MKL_DEBUG_CPU_TYPE", raising=False)
    if given:
        monkeypatch.setenv("MKL_DEBUG_CPU_TYPE", given)
    assert child_variables().get("MKL_DEBUG_CPU_TYPE") == expected


def test_a_damaged_graph_is_named(detector, tmp_path):
    folder = shutil.copytree(detector, tmp_path / "damaged")
    (folder / "inference.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"inference\.json is not a graph"):
        Detector(folder)


def test_the_death_of_the_detector_s_process_costs_one_page(detector, monkeypatch):
    others, send, killed = set(psutil.Process().children()), Connection.send, []

    def kill_at_the_first_page(connection, request):
        if isinstance(request, dict) and not killed:
            [process] = set(psutil.Process().children()) - others
            killed.append(process.environ())
            process.kill()
        send(connection, request)

    monkeypatch.setattr(Connection, "send", kill_at_the_first_page)
    with replaying(lambda _request: "Text") as server:
        files = [IMAGES / "page.png"] * 3
        pages = list(read_pages("PaddleOCR-VL", files, server=server.url, layout_model=detector))
    [error] = [page.error for page in pages if page.error]
    assert error == "the layout detector stopped: its process was killed, perhaps for lack of memory"
    assert ["# Text" in page.markdown for page in pages if not page.error] == [True, True]
    assert child_variables().items() <= killed[0].items()


def test_paddleocr_vl_reads_a_pages_regions_as_a_batch(detector, tmp_path, monkeypatch):
    shaded((2000, 1000)).rotate(90, expand=True).save(source := tmp_path / "a.png")
    replies, together = (
        {2 * (box[3] - box[1]): text for _, box, text in REGIONS},
        threading.Barrier(6, timeout=30),
    )
    monkeypatch.setattr(
        hub, "fetch_files", lambda name, files: {"PaddlePaddle/PP-DocLayoutV2": detector}[name]
    )
    with replaying(lambda request: (together.wait(), replies[request.image.height])[1]) as server:
        [document] = parse("PaddleOCR-VL-0.9B", source, tmp_path, server=server.url)
    table, picture = "| A | B |\n| --- | --- |\n| 1 | 2 |", "![](a_files/page-1-5.png)"
    blocks = ["# Tides", "## 2.1 Readings", table, picture, "$$\nx^{2}\n$$", "The end.\n"]
    assert (document.markdown.read_text(), document.warnings) == ("\n\n".join(blocks), [])
    boxes = [[left, 2 * top, right, 2 * bottom] for _, (left, top, right, bottom), _ in REGIONS]
    assert [each["box"] for each in pages_of(document)[0]["elements"]] == boxes
    asked = {request.image.height: request for request in server.requests}
    assert [asked[height].prompt for height in (400, 160, 360)] == [
        "Table Recognition:",
        "Formula Recognition:",
        "OCR:",
    ]
    assert asked[360].body["mm_processor_kwargs"] == {"min_pixels": 112896, "max_pixels": 1003520}


def test_the_detector_s_regions_of_sound_text_need_no_request(detector, tmp_path):
    texts = [
        drawn("Tides", 110, 890, 40),
        drawn("2.1 Readings", 110, 830, 24),
        drawn("The end.", 110, 200, 24),
    ]
    # Text that runs sideways in the body makes the page's layout the detector's to tell.
    sideways = "q 0 1 -1 0 250 430 cm " + drawn("Fish", 0, 0, 20) + "Q\n"
    source = raw_pdf(tmp_path / "a.pdf", "".join(texts) + sideways, size=(1000, 1000))
    asked = {}
    for read in ("model", "auto"):
        with replaying(lambda _: "") as server:
            [page] = read_pages("PaddleOCR-VL", source, server=server.url, layout_model=detector, read=read)
        asked[read] = sum(request.prompt == "OCR:" for request in server.requests)
    assert (asked["model"] - asked["auto"], page.read_by) == (3, "pdf+model")
    assert page.markdown.startswith("# Tides\n\n## 2.1 Readings")


def test_without_the_detector_a_page_is_one_region_and_that_is_said_once(tmp_path, monkeypatch, caplog):
    def unreachable(name, _files):
        raise CheckpointError(f"no {name}")

    monkeypatch.setattr(hub, "fetch_files", unreachable)
    caplog.set_level(logging.INFO, "fastdeploy_vl")
    files = [IMAGES / "shape.png", IMAGES / "tiny.png"]
    with replaying() as server:
        documents = parse("PaddleOCR-VL-1.5", files, tmp_path, server=server.url)
        assert [pages_of(each)[0]["problems"] for each in documents] == [[], []]
        assert (caplog.text.count("as one region"), "PP-DocLayoutV3" in caplog.text) == (1, True)
        with pytest.raises(CheckpointError, match=r"inference\.yml"):
            parse("PaddleOCR-VL", files, tmp_path, server=server.url, layout_model=tmp_path)
        with pytest.raises(InputError, match="one region"):
            parse("PaddleOCR-VL", files, tmp_path, server=server.url, layout_model=tmp_path, task="table")


@pytest.mark.parametrize(
    ("crop", "given", "edge"),
    [
        (Crop((0, 0, 300, 40), 30), {}, 512),
        (Crop((0, 0, 600, 400), 30), {}, 1024),
        (Crop((0, 0, 1400, 400), 30), {}, None),
        (Crop((0, 0, 300, 40)), {}, None),
        (Crop((0, 0, 300, 40), 30), {"size": {"longest_edge": 1536}}, 1536),
    ],
)
def test_smolvlm_reads_a_crop_on_as_few_tiles_as_it_needs(crop, given, edge):
    kind = recipe_of(open_checkpoint(checkpoint_of("smolvlm"), FAMILIES))
    question = kind("Transcribe", given).crop_question(Page(1, shaded((1400, 400), "RGB")), crop)
    assert (kind.name, question.options) == ("other", {"size": {"longest_edge": edge}} if edge else {})
