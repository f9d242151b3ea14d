"""The pages and true fields that tools.accuracy makes from ZUGFeRD invoices."""

import json
from datetime import date
from decimal import Decimal

import pypdf
import pytest

from tests.documents.replaying import write_pdf
from tools.accuracy import poppler
from tools.accuracy.__main__ import main
from tools.accuracy.zugferd.printed import PrintedText

VERSION_2 = """<CrossIndustryInvoice xmlns="urn:example">
<ExchangedDocument>
 <ID>R-17</ID><IssueDateTime><DateTimeString>20310304</DateTimeString></IssueDateTime>
</ExchangedDocument>
<IncludedSupplyChainTradeLineItem>
 <SpecifiedTradeProduct><Name>Rope</Name></SpecifiedTradeProduct>
 <SpecifiedLineTradeDelivery><BilledQuantity>2.0000</BilledQuantity></SpecifiedLineTradeDelivery>
</IncludedSupplyChainTradeLineItem>
<ApplicableHeaderTradeSettlement>
 <InvoiceCurrencyCode>EUR</InvoiceCurrencyCode>
 <Sums><TaxTotalAmount>190.00</TaxTotalAmount><GrandTotalAmount>1190.00</GrandTotalAmount></Sums>
</ApplicableHeaderTradeSettlement>
</CrossIndustryInvoice>"""
VERSION_1 = (
    VERSION_2.replace("CrossIndustryInvoice", "CrossIndustryDocument")
    .replace("ExchangedDocument", "HeaderExchangedDocument")
    .replace("HeaderTrade", "SupplyChainTrade")
    .replace("SpecifiedLineTrade", "SpecifiedSupplyChainTrade")
)
LINES = ["Rechnung R-17 vom 04.03.2031", "2 Rope", "Summe 1.190,00 EUR"]


def write_invoice(path, xml, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = pypdf.PdfWriter(clone_from=write_pdf(path, [400], texts=[lines]))
    writer.add_attachment("factur-x.xml", xml.encode())
    writer.write(path)


@pytest.mark.skipif(not poppler.is_installed(), reason=poppler.MISSING)
@pytest.mark.parametrize("xml", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_only_printed_values_of_distinct_invoices_are_kept(tmp_path, xml):
    corpus = tmp_path / "corpus"
    pages = tmp_path / "pages"
    write_invoice(corpus / "symtrax/a.pdf", xml, LINES)
    write_invoice(corpus / "symtrax/copy.pdf", xml, LINES)
    write_invoice(corpus / "broken.pdf", "<Cross", ["Broken", *LINES])
    write_invoice(corpus / "unrelated.pdf", xml, ["Another invoice in EUR"])
    main(["zugferd", str(corpus), str(pages)])

    assert {path.name for path in pages.iterdir()} == {
        "schema.json",
        "symtrax-a.pdf",
        "symtrax-a.fields.json",
    }
    assert not pypdf.PdfReader(pages / "symtrax-a.pdf").attachments
    assert json.loads((pages / "symtrax-a.fields.json").read_bytes()) == {
        "invoice_number": "R-17",
        "invoice_date": "2031-03-04",
        "currency": "EUR",
        "total": 1190,
        "items": [{"description": "Rope", "quantity": 2}],
    }


def test_unusable_folders_are_refused(tmp_path):
    (tmp_path / "corpus").mkdir()
    with pytest.raises(SystemExit, match="has no PDF"):
        main(["zugferd", str(tmp_path / "corpus"), str(tmp_path / "pages")])
    with pytest.raises(SystemExit, match="outside the corpus"):
        main(["zugferd", str(tmp_path), str(tmp_path / "pages")])


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        (Decimal("1234.50"), "1\u00a0234,5000", True),
        (Decimal("20.00"), "20 Stk", True),
        (Decimal("20.00"), "20,50 and 120 and 3,20", False),
        (Decimal("-1.12"), "1,12-", True),
        (Decimal("-1.12"), "1,12", False),
        (Decimal("1.12"), "-1,12", False),
        (date(2031, 3, 4), "4. März 2031", True),
        (date(2031, 3, 4), "14.3.2031", False),
        ("DE123456", "DE 123 456", True),
        ("123", "41234", False),
    ],
)
def test_what_counts_as_printed(value, text, expected):
    assert PrintedText(text).has(value) is expected
