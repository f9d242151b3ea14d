"""Ordinary files, however they were saved."""

import io
import shutil

import numpy as np
import pypdf
import pytest
from PIL import Image, ImageDraw

from fastdeploy_vl import InputError, parse
from fastdeploy_vl.documents.sources.opening import open_pages
from fastdeploy_vl.documents.sources.printed import Bookmark
from tests.documents.replaying import pages_of, replaying, shaded, write_pdf
from tests.documents.sighted import drawn, raw_pdf, stream
from tests.support import IMAGES


def page_of(path, password=None):
    with open_pages(path, 72, password) as pages:
        return pages.render(1)


def test_a_folders_documents_are_found_by_content_and_the_rest_is_named(tmp_path, caplog):
    (folder := tmp_path / "in").mkdir()
    shutil.copy(IMAGES / "turned.heic", folder / "IMG_1.HEIC")
    shaded((101, 50)).save(folder / "receipt.jfif", "JPEG")
    shaded((102, 50)).save(folder / "no suffix", "PNG")
    shaded((103, 50)).save(folder / "really an image.pdf", "PNG")
    for name in ("letter.docx", ".DS_Store", "Thumbs.db"):
        (folder / name).write_bytes(b"PK\3\4")
    with replaying() as server:
        parse("model", folder, tmp_path / "out", server=server.url)
    assert server.widths() == [101, 102, 103, 200]
    assert [line.rpartition("/")[2] for line in caplog.messages if "skipped" in line] == [
        "letter.docx': it is neither a PDF nor an image"
    ]


def test_a_heic_is_turned_once():
    expected = np.asarray(shaded((280, 200), "RGB").rotate(-90, expand=True)).astype(int)
    assert np.abs(page_of(IMAGES / "turned.heic").image - expected).max() < 8


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_only_its_last_marker(tmp_path, progressive):
    Image.open(IMAGES / "landscape.png").convert("RGB").save(
        file := io.BytesIO(), "JPEG", progressive=progressive
    )
    whole, path = file.getvalue(), tmp_path / "a.jpg"
    path.write_bytes(whole[:-2])
    assert page_of(path).image.tobytes() == Image.open(file).tobytes()
    for end in (len(whole) * 9 // 10, whole.rindex(b"\xff\xda"), whole.rindex(b"\xff\xc4")):
        path.write_bytes(whole[:end])
        with pytest.raises(InputError, match="truncated"):
            page_of(path)


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg"])
@pytest.mark.parametrize(("dpi", "height"), [((204, 98), 208), ((300, 300), 100), ((300, 1), 100)])
def test_pixels_are_made_square(tmp_path, suffix, dpi, height):
    shaded((400, 100)).save(path := tmp_path / f"a.{suffix}", dpi=dpi)
    assert page_of(path).image.size == (400, height)


@pytest.mark.parametrize("inks", [["white"], ["black"], ["white", "black"]], ids=str)
def test_text_on_a_transparent_ground_shows(tmp_path, inks):
    image = Image.new("RGBA", (300, 100))
    for row, ink in enumerate(inks):
        ImageDraw.Draw(image).text((10, 50 * row), "A caption", ink, font_size=40)
    image.save(path := tmp_path / "a.png")
    grey = np.asarray(page_of(path).image.convert("L"))
    assert all(np.ptp(grey[50 * row : 50 * row + 50]) > 120 for row in range(len(inks)))


@pytest.mark.parametrize("algorithm", ["RC4-40", "RC4-128"])
def test_a_password_opens_a_locked_pdf_and_spoils_no_other(tmp_path, algorithm):
    writer = pypdf.PdfWriter(clone_from=(plain := raw_pdf(tmp_path / "a.pdf", drawn("Tides", 30, 30))))
    writer.encrypt("sesame", algorithm=algorithm)
    writer.write(locked := tmp_path / "b.pdf")
    with replaying(lambda _: "Tides") as server:
        documents = parse("model", [plain, locked], tmp_path / "out", server=server.url, password="sesame")
    assert [each.markdown.read_text() for each in documents] == ["Tides\n"] * 2
    assert not any(b"sesame" in path.read_bytes() for path in (tmp_path / "out").rglob("*.json"))
    for password, cause in ((None, "--password"), ("barley", "is wrong")):
        with pytest.raises(InputError, match=cause):
            page_of(locked, password)


def test_a_user_unit_scales_the_page(tmp_path):
    assert page_of(raw_pdf(tmp_path / "a.pdf", "", page="/UserUnit 3")).image.size == (1260, 1500)


def test_a_field_is_drawn_although_its_form_is_gone(tmp_path):
    field = (
        "<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V(Harbour)/Rect[30 30 200 60]/F 4/DA(/Helv 14 Tf 0 g)>>"
    )
    page = page_of(raw_pdf(tmp_path / "a.pdf", "", page="/Annots[6 0 R]", more_objects=[field]))
    assert (np.asarray(page.image.convert("L")) < 100).sum() > 50


def xfa_form(path, fields, data, state=""):
    xml = (
        '<xdp><template xmlns="http://www.xfa.org/schema/xfa-template/3.3/">'
        f'<subform name="form">{fields}</subform></template>'
        '<d:datasets xmlns:d="http://www.xfa.org/schema/xfa-data/1.0/">'
        f"<d:data><form>{data}</form></d:data></d:datasets>"
        '<form xmlns="http://www.xfa.org/schema/xfa-form/2.8/">'
        f'<subform name="form">{state}</subform></form></xdp>'
    )
    catalog = "/NeedsRendering true/AcroForm<</Fields[]/XFA 6 0 R>>"
    return raw_pdf(path, drawn("Please wait", 30, 400), catalog=catalog, more_objects=[stream(xml)])


@pytest.mark.parametrize(
    ("fields", "data", "state"),
    [
        ('<field name="x" presence="hidden"/>', "<x>secret</x>", ""),
        ('<field name="x" presence="invisible"/>', "<x>secret</x>", ""),
        ('<subform name="s" presence="inactive"><field name="x"/></subform>', "<s><x>secret</x></s>", ""),
        ('<field name="x"><ui><passwordEdit/></ui></field>', "<x>secret</x>", ""),
        ("", "<x>secret</x>", ""),
        ('<field name="x"><bind match="none"/></field>', "<x>secret</x>", ""),
        ('<field name="pier" presence="hidden"/>', "<pier>secret</pier>", ""),
        ('<field name="x"/>', "<x>secret</x>", '<field name="x" presence="hidden"/>'),
        ('<field name="x"/>', "<x><inner>secret</inner></x>", ""),
    ],
)
def test_an_xfa_form_keeps_back_what_no_visible_field_shows(tmp_path, fields, data, state):
    source = xfa_form(tmp_path / "a.pdf", f'<field name="pier"/>{fields}', f"<pier>4.82</pier>{data}", state)
    [table] = page_of(source).given
    assert "4.82" in table.text
    assert "secret" not in table.text


@pytest.mark.parametrize(
    ("fields", "data", "state"),
    [
        (
            '<subform name="s"><occur max="-1"/><field name="x"/></subform>',
            "<s><x>a</x></s><s><x>oak</x></s>",
            "",
        ),
        ('<subform><exclGroup name="x"><field name="yes"/></exclGroup></subform>', "<x>oak</x>", ""),
        ('<field name="y"><bind match="dataRef" ref="$record.s.x[1]"/></field>', "<s><x/><x>oak</x></s>", ""),
        ('<field name="x"><bind match="global"/></field>', "<s><x>oak</x></s>", ""),
        ('<field name="x" presence="hidden"/>', "<x>oak</x>", '<field name="x" presence="visible"/>'),
        ('<field name="x"/>', '<x><body xmlns="http://www.w3.org/1999/xhtml"><p>oak</p></body></x>', ""),
    ],
)
def test_an_xfa_form_gives_values_however_they_are_bound(tmp_path, fields, data, state):
    [table] = page_of(xfa_form(tmp_path / "a.pdf", fields, data, state)).given
    assert "<td>x</td><td>oak</td>" in table.text


@pytest.mark.parametrize("is_portfolio", [True, False])
def test_only_a_portfolio_has_its_files_named_on_its_cover(tmp_path, is_portfolio):
    writer = pypdf.PdfWriter()
    for _ in range(2):
        writer.add_blank_page(200, 200)
    writer.add_attachment("ferry.pdf", b"%PDF-")
    if is_portfolio:
        writer.root_object[pypdf.generic.NameObject("/Collection")] = pypdf.generic.DictionaryObject()
    writer.write(tmp_path / "a.pdf")
    with open_pages(tmp_path / "a.pdf", 72) as pages:
        notes = [doubt.message for doubt in pages.render(1).doubts]
        assert not pages.render(2).doubts
    assert ["ferry.pdf" in note and "not read" in note for note in notes] == ([True] if is_portfolio else [])


def test_each_page_has_the_bookmarks_that_lead_to_it(tmp_path):
    writer = pypdf.PdfWriter()
    for _ in range(2):
        writer.add_blank_page(200, 200)
    chapter = writer.add_outline_item(title="Kilns", page_number=0)
    writer.add_outline_item(title="Kühlung", page_number=1, parent=chapter)
    writer.add_outline_item(title="Glazes", page_number=1)
    writer.write(tmp_path / "a.pdf")
    with open_pages(tmp_path / "a.pdf", 72) as pages:
        assert pages.render(1).printed.bookmarks == [Bookmark("Kilns", 0)]
        assert pages.render(2).printed.bookmarks == [Bookmark("Kühlung", 1), Bookmark("Glazes", 0)]


def test_an_outline_that_leads_in_a_circle_ends(tmp_path):
    outline = ["<</First 7 0 R>>", "<</Title(Kilns)/Dest[3 0 R/Fit]/Next 7 0 R/First 7 0 R>>"]
    source = raw_pdf(tmp_path / "a.pdf", "", catalog="/Outlines 6 0 R", more_objects=outline)
    assert page_of(source).printed.bookmarks == [Bookmark("Kilns", 0)]


def test_a_dynamic_xfa_form_gives_its_values(tmp_path):
    source = xfa_form(tmp_path / "a.pdf", '<field name="pier"/>', "<pier>4.82</pier>")
    with replaying() as server:
        [document] = parse("model", source, tmp_path, server=server.url)
    assert "| pier | 4.82 |" in document.markdown.read_text()
    assert ("XFA" in document.warnings[0], server.requests) == (True, [])


def test_a_font_that_is_missing_is_drawn_or_named(tmp_path):
    name, system = "/BaseFont/HYSMyeongJo-Medium", "<</Registry(Adobe)/Ordering(Korea1)/Supplement 1>>"
    part = f"<</Subtype/CIDFontType0{name}/CIDSystemInfo{system}>>"
    font = f"<</Type/Font/Subtype/Type0{name}/Encoding/UniKS-UCS2-H/DescendantFonts[{part}]>>"
    page = page_of(raw_pdf(tmp_path / "a.pdf", "BT /F 20 Tf 30 400 Td <D56DAD6C> Tj ET", font=font))
    assert bool(page.words) != ("HYSMyeongJo" in str(page.doubts))
    assert not page_of(raw_pdf(tmp_path / "a.pdf", drawn("Tides", 30, 400))).doubts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_from_windows(tmp_path, encoding):
    (file := tmp_path / "prompt.txt").write_bytes("Read it.\r\nAll of it, née.".encode(encoding))
    with replaying() as server:
        [document] = parse(
            "model", write_pdf(tmp_path / "a.pdf", [99]), tmp_path, server=server.url, prompt_file=file
        )
    assert (server.requests[0].prompt, pages_of(document)[0]["problems"]) == ("Read it.\nAll of it, née.", [])
