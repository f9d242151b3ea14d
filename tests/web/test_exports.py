"""What is copied and downloaded is what is on screen."""

import csv
import io
import json

from fastdeploy_vl import InputError
from fastdeploy_vl.core.elements import Element
from tests.documents.replaying import write_pdf
from tests.server.serving import Gate, png
from tests.web.browsing import copied, download, expect, expect_read, hand_over, press, read_as


def test_the_result_is_copied_and_downloaded(page):
    hand_over(page, **{"scan.png": png()})
    expect_read(page)
    saved = dict(download(page, f"Download {kind}") for kind in ("Markdown", "JSON"))
    assert copied(page) == saved["scan.md"]
    expect_read(page)
    assert "| Gauge | High |" in saved["scan.md"]
    assert json.loads(saved["scan.json"])["pages"][0]["elements"][0]["box"] == [10, 10, 90, 30]


def test_a_cancelled_second_reading_exports_the_pages_on_screen(page, tmp_path, monkeypatch):
    texts = {1: "The tide rose and", 2: "fell again.", 3: "The end."}

    def first_reading(number):
        if number > 1:
            raise InputError("the model is tired")
        return [Element("Text", texts[number], None)]

    read_as(monkeypatch, first_reading)
    hand_over(page, report=write_pdf(tmp_path / "a.pdf", [100] * 3).read_bytes())
    expect_read(page, "2 pages could not be read · 1 of 3 pages read")
    with Gate() as gate:

        def second_reading(number):
            if number == 3:
                gate.hold()
            return [Element("Text", texts[number], None)]

        read_as(monkeypatch, second_reading)
        press(page, "Read the rest")
        expect_read(page, "Reading · 2 of 3 pages read")
        press(page, "Cancel")
        assert copied(page) == "The tide rose and fell again.\n\n<!-- page 3 could not be read -->\n"
        expect(page.locator("#notice")).to_contain_text("2 of 3 pages")
        expect_read(page, "Stopped · 2 of 3 pages read")


def test_unread_pages_are_not_called_failed_even_without_the_server(page, pdf, monkeypatch):
    with Gate() as gate:

        def reading(number):
            if number > 1:
                gate.hold()
            return [Element("Text", "First.", None)]

        read_as(monkeypatch, reading)
        hand_over(page, report=pdf)
        expect_read(page, "Reading · 1 of 3 pages read")
        page.route("**/documents", lambda route: route.abort())
        assert copied(page) == "First.\n"
        expect(page.locator("#notice")).to_contain_text("Without the server")
        page.unroute_all()
        assert copied(page) == "First.\n"
        press(page, "Cancel")


def test_headers_are_marked_as_left_out_until_they_are_exported(page, pdf, monkeypatch):
    header = Element("Page-header", "The Harbour Review", (10, 5, 200, 20))
    bodies = {1: "Ebb.", 2: "Flood.", 3: "Slack."}
    read_as(monkeypatch, lambda number: [header, Element("Text", bodies[number], (10, 200, 200, 220))])
    hand_over(page, report=pdf)
    expect_read(page, "3 of 3 pages read")
    assert "Harbour" not in copied(page)
    # The first page's header is known as one only once the later pages have been read.
    expect(page.locator(".left-out:visible")).to_have_count(3)
    page.get_by_label("Export headers and footers").check()
    assert copied(page).count("Harbour") == 3
    expect(page.locator(".left-out:visible")).to_have_count(0)


def test_a_table_is_downloaded_with_its_text_as_text(page, monkeypatch):
    table = "<table><tr><td>Café</td><td>=1+1</td></tr><tr><td>a</td><td>-5</td></tr></table>"
    read_as(monkeypatch, lambda _number: [Element("Table", table, (1, 1, 20, 20))])
    hand_over(page, **{"menu.png": png()})
    press(page, "Download tables")
    name, text = download(page, "↓ Table 1, page 1")
    assert (name, list(csv.reader(io.StringIO(text)))) == (
        "menu-table-1.csv",
        [["Café", "'=1+1"], ["a", "-5"]],
    )
