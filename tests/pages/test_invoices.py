"""Invoices' fields, with the real SmolVLM."""

import json

import pytest

from fastdeploy_vl import parse
from tests.documents.extracting import schema_of, write_document
from tests.documents.replaying import write_pdf
from tests.support import IMAGES, REAL_DOCLING, REAL_SMOLVLM
from tools.accuracy import fields, invoices

KINDS = {"invoice_number": "string", "vendor": "string", "total": "number", "po_number": ["string", "null"]}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in KINDS.items()},
    "required": list(KINDS),
}


@pytest.mark.download
def test_a_picture_and_a_pdf_of_two_pages(tmp_path):
    texts = [
        ["Blue Fern Studio", "Invoice No. A-7713", "Purchase order: PO-88", "Posters 410.00"],
        ["Subtotal 410.00", "VAT 20% 82.00", "Amount due 492.00"],
    ]
    documents = parse(
        REAL_SMOLVLM,
        [IMAGES / "page.png", write_pdf(tmp_path / "a.pdf", [400, 400], 300, texts)],
        tmp_path / "out",
        schema=SCHEMA,
    )
    assert [list(document.fields.values()) for document in documents] == [
        ["2041", "Harbour Supply Ltd", 98.5, None],
        ["A-7713", "Blue Fern Studio", 492, "PO-88"],
    ]
    assert len(documents.fields_csv.read_text().splitlines()) == 3


@pytest.mark.download
def test_a_generated_invoice_with_its_items(tmp_path):
    list(invoices.write_invoices(tmp_path, count=1))
    [pdf] = (tmp_path / "pdfs").glob("*.pdf")
    [document] = parse(REAL_SMOLVLM, pdf, tmp_path / "out", schema=invoices.SCHEMA)
    truth = json.loads(pdf.with_suffix(fields.SUFFIX).read_text())
    found = json.loads(document.json.read_text())
    assert set(fields.judge(truth, found).values()) == {fields.Verdict.RIGHT}
    [items] = fields.judge_lists(truth, found).values()
    assert (items.missed, items.unmatched) == ([], [])


@pytest.mark.download
def test_a_checkpoint_as_the_fields_model(tmp_path):
    lines = ["Invoice No: 2041", "The ship that carried the goods is the Borealis.", "Total: 12.50"]
    pdf = write_document(tmp_path / "a.pdf", ["\n\n".join(lines)])
    schema = schema_of(invoice_number="string", total="number", ship="string")
    [document] = parse(REAL_DOCLING, pdf, tmp_path / "out", schema=schema, fields_model=REAL_SMOLVLM)
    assert document.fields == {"invoice_number": "2041", "total": 12.5, "ship": "Borealis"}
    assert list(document.field_flags) == ["ship"]
