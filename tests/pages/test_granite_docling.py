"""Whole pages on real weights. They take minutes, so only `make test-pages` runs them."""

from pathlib import Path

import pytest
from PIL import ImageFilter

from fastdeploy_vl import Predictor, parse
from fastdeploy_vl.documents.sources.opening import open_pages
from fastdeploy_vl.models.smolvlm.recipe import DoclingRecipe
from tests.documents.replaying import pages_of
from tests.support import REAL_DOCLING

REPORT = Path(__file__).parents[2] / "examples/report.pdf"
FACTS = ["Three gauges recorded", "| Ferry ramp | 4.75 | 0.68 | 4.07 |", "Prediction", "follows a cosine"]
FACTS += [r"h(t)=h_0+\frac{R}{2}\cos\frac{2\pi t}{T}", "- Check the nearest gauge."]


@pytest.fixture(scope="module")
def predictor():
    with Predictor(REAL_DOCLING) as opened:
        yield opened


def read(predictor, source, folder, **options):
    [document] = parse(predictor, source, folder, pages="1", **options)
    text = document.markdown.read_text().replace(" ", "")
    places = [text.index(fact.replace(" ", "")) for fact in FACTS]
    assert (places, document.errors, document.warnings) == (sorted(places), [], [])
    return pages_of(document)[0]


def test_a_pdf_takes_one_reading(predictor, tmp_path):
    checks = read(predictor, REPORT, tmp_path).get("checks", [])
    assert "second reading" not in [check["kind"] for check in checks]


def test_only_the_formula_and_the_scan_go_to_the_model(tmp_path):
    [document] = parse(REAL_DOCLING, REPORT, tmp_path, read="auto")
    text = document.markdown.read_text()
    assert [
        fact
        for fact in [*FACTS, "| Old lock | Float cleaned | 5 |"]
        if fact.replace(" ", "") not in text.replace(" ", "")
    ] == []
    assert (document.read_by, document.warnings) == ({1: "pdf+model", 2: "model"}, [])


def picture_of_report():
    with open_pages(REPORT, 200) as pages:
        return pages.render(1).image


def test_a_sideways_and_crooked_scan(predictor, tmp_path):
    image = picture_of_report().rotate(91.2, resample=3, expand=True, fillcolor="white")
    image.filter(ImageFilter.GaussianBlur(0.7)).save(scan := tmp_path / "scan.jpg", quality=60)
    assert read(predictor, scan, tmp_path)["rotation"] == 90


def test_what_the_first_reading_of_a_scan_lacks_is_read_from_a_crop(predictor, tmp_path, monkeypatch):
    elements = DoclingRecipe.elements

    def forgetful(recipe, answer, region):
        found, flaws = elements(recipe, answer, region)
        return (found[:4] + found[7:] if region.frame[:2] == (0, 0) else found), flaws

    monkeypatch.setattr(DoclingRecipe, "elements", forgetful)
    picture_of_report().save(scan := tmp_path / "scan.png")
    assert read(predictor, scan, tmp_path)["checks"][0]["kind"] == "second reading"
