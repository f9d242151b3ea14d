"""Adding files, reading them, and what is said when that fails."""

import io
import re
import zipfile

import pypdf
from PIL import Image

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.server import upload as uploads
from tests.server.serving import Gate, serving, wait_until
from tests.web.browsing import copied, expect, expect_read, hand_over, press, read_as


def test_all_files_are_taken_and_a_bad_one_spoils_none(page, pdf):
    tiff, frame = io.BytesIO(), Image.new("L", (100, 100))
    frame.save(tiff, "TIFF", save_all=True, append_images=[frame])
    hand_over(page, notes=b"no image", fax=tiff.getvalue(), report=pdf)
    expect(page.locator("#files [data-state=read]")).to_have_text(["fax", "report"])
    expect(page.locator("#status.failed")).to_contain_text("the formats are PDF, JPEG")
    press(page, "fax")
    expect(page.locator(".page")).to_have_count(2)


def test_a_reading_is_cancelled_and_goes_on_from_there(page, server, pdf, monkeypatch):
    read, widths = uploads.read_page, []
    with Gate() as gate:
        held = gate.before(read)

        def slow(one, *arguments, **options):
            widths.append(one.image.width)
            return (read if one.image.width == 278 else held)(one, *arguments, **options)

        monkeypatch.setattr(uploads, "read_page", slow)
        hand_over(page, report=pdf)
        expect_read(page, "Reading · 1 of 3 pages read")
        left = server.metric('requests_total{status="499"}')
        press(page, "Cancel")
        expect_read(page, "Stopped · 1 of 3 pages read")
        wait_until(lambda: server.metric('requests_total{status="499"}') > left)
    page.keyboard.press("Enter")  # The focus has gone to "Read the rest".
    expect_read(page, "3 of 3 pages read")
    assert widths.count(278) == 1


def test_each_bad_file_is_told_what_to_do(page, pdf):
    docx, tiff = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(docx, "w") as archive:
        archive.writestr("word/document.xml", "")
    Image.effect_noise((99, 99), 50).save(tiff, "TIFF", compression="tiff_lzw")
    files = {
        "a.docx": (docx.getvalue(), "office document .* save it as a PDF"),
        "b.pdf": (b"", "empty. Get a whole copy"),
        "c.pdf": (pdf[:300], "truncated .* get a whole copy"),
        "d.tif": (
            tiff.getvalue()[:500],
            r"^The TIFF is truncated or damaged: get a whole copy of the file\.$",
        ),
    }
    hand_over(page, **{name: data for name, (data, _) in files.items()})
    for name, (_, message) in files.items():
        press(page, name)
        expect_read(page, re.compile(message))
        expect(page.locator("#tools button:visible")).to_have_text(["Remove"])


def test_a_file_that_is_too_large_is_not_sent(page):
    with serving("deepseek-vl2-mha", limits={"max_body_bytes": 402_000}) as served:
        page.goto(served.url)
        hand_over(page, large=bytes(300_001))
        expect_read(page, re.compile("too large: this server takes up to 0.3 MB. Split it"))
        assert served.metric('requests_total{status="413"}') == 0


def test_a_password_is_asked_for_until_it_is_right(page, pdf):
    writer, locked = pypdf.PdfWriter(io.BytesIO(pdf)), io.BytesIO()
    writer.encrypt("sesame")
    writer.write(locked)
    hand_over(page, locked=locked.getvalue())
    for message, password in [("is locked", "barley"), ("is wrong", "sesame")]:
        expect_read(page, re.compile(message))
        expect(page.get_by_label("The PDF's password")).to_be_focused()
        page.keyboard.type(f"{password}\n")
    expect_read(page, "3 of 3 pages read")


def test_chosen_pages_are_read_shown_and_exported(page, pdf, monkeypatch):
    numbers = []
    read_as(monkeypatch, lambda number: numbers.append(number) or [Element("Text", f"On {number}.", None)])
    monkeypatch.setattr(uploads, "MAX_PAGES", 2)
    hand_over(page, report=pdf)
    expect_read(page, re.compile("too many pages .* Choose some under Pages"))
    field = page.get_by_label("Pages", exact=True)

    def choose(text):
        field.fill(text)
        field.press("Enter")

    choose("2 - 3")
    expect_read(page, "2 of 2 chosen pages read · 3 in the file")
    assert copied(page) == "On 2.\n\nOn 3.\n"
    expect(page.locator("#subject")).to_contain_text("About page 2")
    for wrong, message in [("3-1", "Give pages as"), ("9", "ends at page 3")]:
        choose(wrong)
        assert message in field.evaluate("node => node.validationMessage")
    choose("1,3")
    expect(page.locator(".element")).to_have_text(["On 1.", "On 3."])
    choose("")
    expect_read(page, "3 of 3 pages read")
    assert sorted(numbers) == [1, 2, 3]


def test_long_names_differ_and_the_selected_one_is_in_sight(page):
    names = [
        f"Scanned by the office's large copier {number:02} on a Monday morning.png" for number in range(10)
    ]
    hand_over(page, **dict.fromkeys(names, b""))
    hand_over(page, **{names[0]: b""})
    buttons = page.locator("#files button")
    expect(buttons).to_have_count(11)
    labels = buttons.all_inner_texts()
    for number in range(10):
        assert f"{number:02}" in labels[number]
    expect(buttons.last).to_contain_text("(2)")
    expect(buttons.last).to_be_in_viewport(ratio=0.99)
    expect(page.locator("#name")).to_have_text(names[0])
