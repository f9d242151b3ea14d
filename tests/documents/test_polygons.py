"""PP-DocLayoutV3's masks, from the detector's graph to the crops that are read and the JSON."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw

from fastdeploy_vl import CheckpointError, parse, read_pages
from fastdeploy_vl.models.paddleocr_vl import recipe
from fastdeploy_vl.models.paddleocr_vl.detections import filter_detections
from fastdeploy_vl.models.paddleocr_vl.detector import Detector
from fastdeploy_vl.models.paddleocr_vl.outlines import cut_out, polygons_of
from tests.documents.replaying import ending, pages_of, replaying
from tests.documents.sighted import drawn, raw_pdf

RECORDED = Path(__file__).parent / "recorded"
LABELS = json.loads((RECORDED / "paddlex.json").read_text())["labels"]
PAGES = json.loads((RECORDED / "paddlex-1.5.json").read_text())["pages"]
SIZE = (1000, 1000)
GRID = 200


def mask_from_runs(edges):
    cells = np.zeros(GRID * GRID, bool)
    for start, end in zip(edges[0::2], edges[1::2], strict=True):
        cells[start:end] = True
    return cells.reshape(GRID, GRID)


def filled(*shapes):
    page = Image.new("L", SIZE)
    for shape in shapes:
        ImageDraw.Draw(page).polygon(shape, fill=255)
    return page


def mask_of(*shapes):
    return np.asarray(filled(*shapes).resize((GRID, GRID), Image.Resampling.BOX)) > 127


def box_of(*shapes):
    return filled(*shapes).getbbox()


def kept_pixels(box, polygon, size=SIZE):
    return np.asarray(cut_out(Image.new("RGB", size), box, polygon))[..., 0] == 0


def kept_share(shape, box, polygon):
    """Tells how much of a shape's area is in a region's crop."""
    ink = np.asarray(filled(shape)) > 0
    left, top, right, bottom = box
    return (ink[top:bottom, left:right] & kept_pixels(box, polygon)).sum() / ink.sum()


def band(top, height, left=100, right=900, slope=0.0, arch=0):
    """Gives the outline of a paragraph that is skewed or arched."""
    xs = np.linspace(left, right, 30)
    ys = top + slope * (xs - 100) + arch * ((xs - 500) / 400) ** 2
    return [*zip(xs, ys, strict=True), *zip(xs[::-1], ys[::-1] + height, strict=True)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"angle {page['angle']}, bend {page['bend']}")
def test_the_regions_and_their_crops_are_those_of_paddlex(page):
    masks = np.array([mask_from_runs(edges) for edges in page["masks"]])
    found = filter_detections(np.float32(page["rows"]), LABELS, page["size"], masks)
    assert [(each.label, list(each.box)) for each in found] == [
        (each["label"], each["box"]) for each in page["regions"]
    ]

    ious = []
    for ours, theirs in zip(found, page["regions"], strict=True):
        our_pixels = kept_pixels(ours.box, ours.polygon, page["size"])
        their_pixels = kept_pixels(ours.box, theirs["polygon"], page["size"])
        assert their_pixels.sum() == pytest.approx(theirs["pixels"], rel=0.01)
        ious.append((our_pixels & their_pixels).sum() / (our_pixels | their_pixels).sum())
    # OpenCV simplifies an outline from other corners, and a single line is only four cells high.
    assert min(ious) > 0.9
    assert np.mean(ious) > 0.97
    assert any(each.polygon for each in found) == bool(page["angle"] or page["bend"])


@pytest.mark.parametrize("warp", [{"slope": 0.15}, {"slope": -0.15}, {"arch": 110}, {"arch": -110}], ids=str)
def test_a_crop_has_its_own_paragraph_and_not_its_neighbour(warp):
    shapes = [band(300, 100, **warp), band(415, 100, **warp)]
    boxes = [box_of(shape) for shape in shapes]
    polygons = polygons_of(boxes, [mask_of(shape) for shape in shapes], SIZE)
    for box, polygon, own, other in zip(boxes, polygons, shapes, shapes[::-1], strict=True):
        assert kept_share(other, box, None) > 0.2
        assert kept_share(other, box, polygon) < 0.02
        assert kept_share(own, box, polygon) > 0.96


def test_a_short_line_within_its_neighbour_s_box_is_kept():
    shapes = [band(300, 100, slope=0.2), band(420, 25, right=300, slope=0.2)]
    rows = np.float32([[LABELS.index("text"), 0.9, *box_of(shape), n] for n, shape in enumerate(shapes)])
    assert len(filter_detections(rows, LABELS, SIZE)) == 1
    assert len(filter_detections(rows, LABELS, SIZE, np.array([mask_of(shape) for shape in shapes]))) == 2


def test_a_mask_in_pieces_loses_none():
    pieces = [band(300, 100, slope=0.15), band(415, 20, right=400, slope=0.15)]
    [polygon] = polygons_of([box_of(*pieces)], [mask_of(*pieces)], SIZE)
    assert polygon
    assert min(kept_share(piece, box_of(*pieces), polygon) for piece in pieces) > 0.96


@pytest.mark.parametrize("shapes", [[], [band(300, 100, right=400, slope=0.15)]], ids=["empty", "partial"])
def test_a_mask_that_misses_its_region_cuts_nothing_off(shapes):
    assert polygons_of([box_of(band(300, 100, slope=0.15))], [mask_of(*shapes)], SIZE) == [None]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    masks=arrays(bool, (3, 9, 9), fill=st.nothing()),
    corners=arrays(int, (3, 4), elements=st.integers(-20, 120), fill=st.nothing()),
)
def test_any_masks_and_boxes_give_regions_that_can_be_cut_out(masks, corners):
    rows = np.float32([[LABELS.index("text"), 0.9, *box, order] for order, box in enumerate(corners)])
    for region in filter_detections(rows, LABELS, (100, 100), masks):
        assert region.polygon is None or len(region.polygon) >= 3
        assert kept_pixels(region.box, region.polygon, (100, 100)).any()


class Graph(paddle.nn.Layer):
    """Has V3's inputs and outputs, and always finds the same regions."""

    def __init__(self, rows, masks):
        super().__init__()
        self.rows = self.create_parameter(rows.shape)
        self.rows.set_value(rows)
        self.masks = self.create_parameter(masks.shape)
        self.masks.set_value(masks)

    def forward(self, im_shape, image, scale_factor):
        zero = 0 * (im_shape.sum() + image.sum() + scale_factor.sum())
        return self.rows + zero, paddle.full([1], self.rows.shape[0], "int32"), self.masks.astype("int32")


def write_detector(folder, rows, masks):
    shapes = {"im_shape": [None, 2], "image": [None, 3, 800, 800], "scale_factor": [None, 2]}
    inputs = [paddle.static.InputSpec(shape, "float32", name) for name, shape in shapes.items()]
    graph = paddle.jit.to_static(Graph(np.float32(rows), np.float32(masks)), inputs, full_graph=True)
    paddle.jit.save(graph, str(folder / "inference"))
    settings = {"Preprocess": [{"type": "Resize"}], "label_list": LABELS}
    (folder / "inference.yml").write_text(yaml.safe_dump(settings))
    return folder


# A skewed page, in reading order. The model knows each region by its colour.
REGIONS = [
    ("text", band(415, 100, slope=0.15), (0, 0, 140), "Lower, but first."),
    ("text", band(300, 100, slope=0.15), (0, 140, 0), "Upper."),
    ("seal", band(750, 150, left=700, right=850), (140, 0, 0), "Harbour Office"),
    ("image", band(650, 150, right=500, slope=0.15), (140, 140, 0), "Never read."),
]


@pytest.fixture(scope="module")
def opened_detector(tmp_path_factory):
    rows = [[LABELS.index(label), 0.9, *box_of(shape), n] for n, (label, shape, *_) in enumerate(REGIONS)]
    masks = [mask_of(shape) for _, shape, *_ in REGIONS]
    return Detector(write_detector(tmp_path_factory.mktemp("detector"), rows[::-1], masks[::-1]))


@pytest.fixture
def detector(opened_detector, monkeypatch):
    """Gives V3's hub id, which leads to one detector for all tests, since its process starts slowly."""
    name = "PaddlePaddle/PP-DocLayoutV3"
    monkeypatch.setattr(recipe, "_open_detector", {name: opened_detector}.__getitem__)
    return name


@pytest.fixture
def skewed(tmp_path):
    page = Image.new("RGB", SIZE, "white")
    for _, shape, colour, _ in REGIONS:
        ImageDraw.Draw(page).polygon(shape, fill=colour)
    page.save(tmp_path / "a.png")
    return tmp_path / "a.png"


def read_colours(request):
    colours = {colour for _, colour in request.image.convert("RGB").getcolors()}
    return " ".join(text for *_, colour, text in REGIONS if colour in colours)


@pytest.mark.parametrize("check", [True, False])
def test_a_skewed_page_is_read_once_with_its_seal_and_polygons(detector, skewed, check):
    with replaying(read_colours) as server:
        [document] = parse("PaddleOCR-VL-1.6-0.9B", skewed, skewed.parent, server=server.url, check=check)
        first = pages_of(document)
        document.json.unlink()
        parse("PaddleOCR-VL-1.6-0.9B", skewed, skewed.parent, server=server.url, check=check)
    assert sorted(request.prompt for request in server.requests) == ["OCR:", "OCR:", "Seal Recognition:"]
    assert pages_of(document) == first
    assert document.markdown.read_text().split("\n\n") == [
        "Lower, but first.",
        "Upper.",
        "![](a_files/page-1-3.png)",
        "Harbour Office",
        "![](a_files/page-1-4.png)\n",
    ]

    lower, upper, seal, picture = first[0]["elements"]
    assert (seal["category"], "polygon" in seal) == ("Picture", False)
    for element, (_, shape, *_) in zip((lower, upper, picture), (*REGIONS[:2], REGIONS[3]), strict=True):
        polygon = [tuple(corner) for corner in element["polygon"]]
        assert kept_share(shape, element["box"], polygon) > 0.96
        assert kept_pixels(element["box"], polygon).mean() < 0.85


def test_a_seal_stays_a_picture_if_the_model_may_not_know_seals(detector, skewed):
    with replaying(read_colours) as server:
        [page] = read_pages("PaddleOCR-VL-0.9B", skewed, server=server.url, layout_model=detector)
    assert [request.prompt for request in server.requests] == ["OCR:", "OCR:"]
    assert [each.text for each in page.elements] == ["Lower, but first.", "Upper.", "", ""]


def test_a_seal_whose_reading_is_cut_off_keeps_its_picture(detector, skewed):
    def answer(request):
        return read_colours(request) if request.prompt == "OCR:" else ["Harb", ending("length")]

    with replaying(answer) as server:
        [page] = read_pages("PaddleOCR-VL-1.5", skewed, server=server.url, layout_model=detector)
    assert (page.elements[2].category, page.elements[2].text) == ("Picture", "")
    assert page.problems == ["the reply was cut off at the limit of tokens"]


def test_a_seal_on_a_pdf_keeps_its_text_beside_the_printed_words(detector, tmp_path):
    seal = "0.55 0 0 rg 350 50 75 75 re f"
    content = drawn("Lower, but first.", 200, 235, 14) + drawn("Upper.", 200, 300, 14) + seal
    source = raw_pdf(tmp_path / "a.pdf", content, size=(500, 500))
    with replaying(lambda request: "" if request.prompt == "OCR:" else "Harbour Office") as server:
        [page] = read_pages("PaddleOCR-VL-1.5", source, server=server.url, read="model")
    assert {(each.category, each.text) for each in page.elements} == {
        ("Text", "Lower, but first."),
        ("Text", "Upper."),
        ("Picture", "Harbour Office"),
    }
    assert not page.problems


def test_a_detector_of_another_kind_is_refused(opened_detector, monkeypatch):
    monkeypatch.setattr(opened_detector, "_run_graph", lambda _: (np.ones((2, 10)), None))
    with pytest.raises(CheckpointError, match=r"neither PP-DocLayoutV2 nor V3.*\(2, 10\)"):
        opened_detector.find(Image.new("RGB", (50, 50)))
