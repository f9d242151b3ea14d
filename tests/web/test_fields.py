"""A schema's fields: in a list, on their pages, and as CSV."""

import csv
import io
import json

import pytest

from fastdeploy_vl.documents.reading.pipeline import read_page
from fastdeploy_vl.server import upload as uploads
from tests.documents.replaying import write_pdf
from tests.documents.scripted import script_replies
from tests.web.browsing import (
    DESKTOP,
    PHONE,
    download,
    expect,
    expect_read,
    hand_over,
    is_in_sight,
    press,
)

SCHEMA = {"type": "object", "properties": {"invoice_number": {"type": "string"}, "total": {"type": "number"}}}


def invoice(tmp_path, number):
    texts = [["", f"Invoice number: {number}"], ["", "", "Total: 41.50"]]
    return write_pdf(tmp_path / "a.pdf", [300, 300], height=420, texts=texts).read_bytes()


def give_schema(page, text):
    press(page, "Fields")
    page.get_by_label("A JSON Schema").fill(text)
    press(page, "Find the fields")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_fields_are_marked_and_downloaded_and_no_page_is_read_twice(page, tmp_path, monkeypatch, viewport):
    numbers = []
    monkeypatch.delenv("FASTDEPLOY_VL_READ")
    monkeypatch.setattr(
        uploads, "read_page", lambda one, **options: numbers.append(one.number) or read_page(one, **options)
    )
    script_replies(monkeypatch, "{}", "{}", "{}", "none")  # There are none to spare for a second finding.
    page.set_viewport_size(viewport)
    hand_over(page, **{"a.pdf": invoice(tmp_path, "A-17")})
    expect_read(page, "2 of 2 pages read")
    give_schema(page, json.dumps(SCHEMA))
    expect(page.locator(".field .value")).to_have_text(["A-17", "41.5"])
    expect(page.locator(".field").last).to_contain_text("Page 2, confirmed by the label “Total”")

    page.locator(".field button").last.click()
    mark = page.locator('[data-page="2"] .field-box.selected')
    assert is_in_sight(mark)
    picture, box = page.locator('[data-page="2"] img').bounding_box(), mark.bounding_box()
    # The value's baseline is 100 points below the top, and it starts after its label.
    assert (box["y"] + box["height"] - picture["y"]) / picture["height"] == pytest.approx(
        100 / 420, abs=0.015
    )
    assert (box["x"] - picture["x"]) / picture["width"] == pytest.approx(64 / 300, abs=0.015)

    hand_over(page, **{"=é.pdf": invoice(tmp_path, "B-18")})
    expect(page.locator(".field .value")).to_have_text(["B-18", "41.5"])
    expect_read(page, "2 of 2 pages read")
    if viewport is DESKTOP:
        for pages, values in [("2", ["41.5"]), ("", ["B-18", "41.5"])]:
            page.get_by_label("Pages", exact=True).fill(pages)
            page.keyboard.press("Enter")
            expect(page.locator(".field button .value")).to_have_text(values)
    page.reload()
    press(page, "Fields")
    expect(page.locator(".field-box")).to_have_count(2)
    _, text = download(page, "Download fields")
    assert list(csv.reader(io.StringIO(text))) == [
        ["source", "invoice_number", "total", "flags"],
        ["a.pdf", "A-17", "41.5", ""],
        ["'=é.pdf", "B-18", "41.5", ""],
    ]
    assert json.loads(download(page, "Download JSON")[1])["fields"] == {
        "invoice_number": "B-18",
        "total": 41.5,
    }
    assert sorted(numbers) == [1, 1, 2, 2]


def test_a_bad_schema_is_explained_and_fails_no_file(page):
    hand_over(page)
    expect_read(page)
    for text, message in [("{total}", "not JSON"), ("[]", "a JSON object"), ('{"total": 1}', '"properties"')]:
        give_schema(page, text)
        expect(page.locator("#schema-error")).to_contain_text(message)
        expect(page.locator("#schema-error")).to_be_visible()
        expect_read(page)
