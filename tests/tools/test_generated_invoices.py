"""The invoices that tools.accuracy invents. Only one is printed, since Chromium is slow to start."""

import html
import json
import shutil
from decimal import Decimal
from random import Random

import jsonschema
import pypdfium2 as pdfium
import pytest
from PIL import Image

from tools.accuracy import invoices, printing
from tools.accuracy.__main__ import main
from tools.accuracy.invoices.country import CODES, load_country
from tools.accuracy.invoices.inventing import invent_invoice
from tools.accuracy.invoices.layouts import LAYOUTS, to_html
from tools.accuracy.invoices.wording import Wording, yuan_in_words
from tools.accuracy.invoices.writing import true_fields


@pytest.mark.parametrize("code", CODES)
def test_every_layout_shows_the_true_values(code):
    invoice = invent_invoice(load_country(code), Random(code))
    truth = true_fields(invoice)
    if invoice.country.has_vat:
        jsonschema.validate(truth, invoices.SCHEMA)

    # A layout's first random choice is its wording, so the same seed gives the same formats.
    wording = Wording(invoice.country, Random(0))
    expected = [truth[key] for key in ("invoice_number", "vendor", "customer", "po_number", "iban")]
    expected += [invoice.vendor.tax_id]
    expected += [wording.date(day) for day in (invoice.issued, invoice.due) if day]
    expected += [wording.money(amount) for amount in (invoice.subtotal, invoice.tax, invoice.total)]
    expected += [item.description for item in invoice.items]
    for layout in LAYOUTS:
        page = html.unescape(to_html(invoice, layout, Random(0)))
        assert [value for value in expected if value and value not in page] == []


def test_the_seed_decides_the_invoice():
    first, again, other = (invent_invoice(load_country("gb"), Random(seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("amount", "words"),
    [("100500", "壹拾万零伍佰元整"), ("1010.05", "壹仟零壹拾元零伍分"), ("23.40", "贰拾叁元肆角")],
)
def test_yuan_in_words(amount, words):
    assert yuan_in_words(Decimal(amount)) == words


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_an_invoice_is_printed_and_scanned(tmp_path):
    main(["invoices", str(tmp_path), "--count", "1"])
    truth = json.loads((tmp_path / "pdfs/invoice-01-us.fields.json").read_bytes())
    text = pdfium.PdfDocument(tmp_path / "pdfs/invoice-01-us.pdf")[0].get_textpage().get_text_range()
    assert list(truth) == invoices.SCHEMA["required"]
    assert truth["vendor"] in text
    assert f"{truth['total']:,.2f}" in text
    assert json.loads((tmp_path / "scans/invoice-01-us.fields.json").read_bytes()) == truth
    assert json.loads((tmp_path / "scans/schema.json").read_bytes()) == invoices.SCHEMA
    with Image.open(tmp_path / "scans/invoice-01-us.jpg") as scan:
        assert scan.size == pytest.approx((1700, 2200), abs=2)


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="install fonts-noto-cjk"):
        printing.require_cjk_fonts(["No Such Font"])
    with pytest.raises(SystemExit, match="at least 1"):
        main(["invoices", str(tmp_path), "--count", "0"])
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="install chromium"):
        main(["invoices", str(tmp_path)])
