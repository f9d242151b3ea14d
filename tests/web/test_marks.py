"""A page beside its text: what is marked, and what is said about it."""

import pytest

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.records import Cause, Doubt, Reader
from tests.server.serving import png
from tests.web.browsing import DESKTOP, ELEMENTS, PHONE, expect, expect_read, hand_over, is_in_sight, read_as

# Waiting for this lets the browser send the events that follow from scrolling.
NEXT_FRAME = "new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"


def test_pages_stand_beside_their_text_and_pointing_marks_both(page, pdf):
    hand_over(page, **{"report.pdf": pdf})
    expect_read(page, "3 of 3 pages read")
    first = page.locator(".page").first
    expect(first.locator("h1")).to_have_text("Tides <b onclick=a()>")
    expect(first.locator("th")).to_have_text(["Gauge", "High"])
    expect(first.locator(".element.doubtful mfrac")).to_be_visible()
    picture, text = (first.locator(part).bounding_box() for part in (".frame", ".page-text"))
    assert picture["x"] + picture["width"] < text["x"]
    first.locator(".region.doubtful").hover()
    expect(page.locator(".element.hovered")).to_contain_text("unsure")
    first.locator(".element").first.hover()
    marked = page.locator(".region.hovered").bounding_box()
    assert marked["x"] - picture["x"] == pytest.approx(10 / 278 * picture["width"], abs=0.5)
    page.mouse.move(0, 0)
    page.get_by_role("button", name="Download tables").press("Tab")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".element.selected")).to_contain_text("Gauge")
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 340


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_clicked_box_brings_its_own_text_into_sight(page, monkeypatch, viewport):
    lines = [
        Element("Text", f"Line {n}. " + "More words. " * 9, (20, 20 * n, 400, 20 * n + 16)) for n in range(30)
    ]
    read_as(monkeypatch, lambda _number: lines)
    page.set_viewport_size(viewport)
    hand_over(page, scan=png(0, (420, 600)))
    expect_read(page)
    for number in (28, 3, 17):
        box = page.locator(".region").nth(number)
        box.click()
        page.evaluate(NEXT_FRAME)
        text = page.locator(".element.selected")
        expect(text).to_contain_text(f"Line {number}.")
        expect(box).to_have_class("region selected")
        expect(page.locator(".hovered")).to_have_count(0)
        assert is_in_sight(text)
        assert viewport is PHONE or is_in_sight(box)
    page.locator(".region").first.hover()
    page.evaluate(NEXT_FRAME)
    page.locator(".region").first.hover(position={"x": 3, "y": 3})
    expect(page.locator(".element.hovered")).to_contain_text("Line 0.")
    expect(page.locator(".element.selected")).to_contain_text("Line 17.")


def test_a_page_says_who_read_it_and_what_each_flag_means(page, monkeypatch):
    causes = [cause for cause in Cause if cause is not Cause.UNKNOWN]
    doubts = [Doubt(cause, "it is odd") for cause in causes]
    read_as(monkeypatch, lambda _number: ELEMENTS, doubts=doubts, read_by=Reader.BOTH)
    hand_over(page)
    expect_read(page, "1 of 1 page read · 1 to check")
    expect(page.locator(".page > h2")).to_contain_text("own text, with parts read by the model")
    explanations = page.locator(".problem").all_inner_texts()
    assert len(set(explanations)) == len(causes)
    assert "Check this page: it is odd. Compare the text with the picture." not in explanations
    readers = page.evaluate("async () => Object.keys((await import('/static/wording.js')).READERS)")
    assert set(readers) == {reader.value for reader in Reader}
