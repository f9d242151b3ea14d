"""A single value is right or flagged, whatever the model says."""

import random
from decimal import Decimal

import pytest

from tests.documents import printing
from tests.documents.extracting import DATE, MAYBE_NUMBER, MAYBE_TEXT, schema_of, values_and_flags

INVOICE = """
    Harbour Supply Ltd
    9 Quay Street
    Lowhaven LH1 2AB

    Bill to:                        Invoice No.      2041
    Route 66 Motor Way Inc          Delivery date    01/03/2031
    4 Mill Lane                     Date             14/03/2031
    Norwick NW4 7QP                 Due date         13/04/2031

    Description           Qty     Unit price     Amount
    Rope                  2       543.00         1,086.00

                                  Subtotal       1,086.00
                                  VAT 20%        217.20
                                  Total          EUR 1,303.20

    VAT number: GB 287 8809 45
    IBAN GB82 WEST 1234 5698 7654 32
"""
TRUTH = {
    "invoice_number": "2041",
    "date": "2031-03-14",
    "due_date": "2031-04-13",
    "vendor": "Harbour Supply Ltd",
    "customer": "Route 66 Motor Way Inc",
    "po_number": None,
    "currency": "EUR",
    "subtotal": 1086,
    "tax": 217.2,
    "total": 1303.2,
    "iban": "GB82 WEST 1234 5698 7654 32",
    "vendor_vat_id": "GB 287 8809 45",
}
SCHEMA = schema_of(
    **dict.fromkeys(TRUTH, "string")
    | dict.fromkeys(["subtotal", "tax", "total"], "number")
    | {"date": DATE, "due_date": DATE, "po_number": MAYBE_TEXT}
)
HEAD = "Invoice No: 2041\nCustomer no: 77\n\n"


def test_right_answers_are_not_flagged(extractor):
    assert values_and_flags(extractor.from_pdf(INVOICE, SCHEMA, TRUTH)) == (TRUTH, [])


def test_the_document_alone_gives_its_values(extractor):
    assert values_and_flags(extractor.from_pdf(INVOICE, SCHEMA)) == (TRUTH, [])


def test_an_answer_that_is_another_fields_value_is_overruled(extractor):
    confused = TRUTH | {
        "invoice_number": "GB 287 8809 45",
        "date": "2031-04-13",
        "vendor": "Route 66 Motor Way Inc",
        "po_number": "2041",
        "tax": 20,
        "total": 1086,
    }
    assert values_and_flags(extractor.from_pdf(INVOICE, SCHEMA, confused)) == (TRUTH, [])


@pytest.mark.parametrize("seed", range(12))
def test_whatever_the_model_answers_a_value_is_right_or_flagged(extractor, seed):
    generator = random.Random(seed)
    phrases = [phrase.strip() for line in INVOICE.splitlines() for phrase in line.split("  ") if phrase]
    answers = [*phrases, *INVOICE.split(), *TRUTH.values(), "Kestrel Air", "2031-03-01", 2, 543, 99.5]
    filled = {name: generator.choice(answers) for name in TRUTH}
    said = {name: str(generator.choice(answers)) for name in TRUTH}
    values, flagged = values_and_flags(extractor.from_pdf(INVOICE, SCHEMA, filled, said))
    assert {name for name in TRUTH if values[name] != TRUTH[name]} <= set(flagged)


def test_each_value_has_its_page_box_and_evidence(extractor):
    found = extractor.from_pdf(["Terms and conditions apply to all sales.", INVOICE], SCHEMA, TRUTH)
    evidence = found["field_evidence"]
    assert evidence == extractor.document.field_evidence
    assert {name: own["evidence"] for name, own in evidence.items() if name in ("date", "total", "iban")} == {
        "date": ["label"],
        "total": ["label", "sum"],
        "iban": ["label", "check digit"],
    }
    number = evidence["invoice_number"]
    assert (number["page"], number["label"]) == (2, "Invoice No")

    # The number begins 245 points from the left, and its baseline is 74 points under the top.
    left, top, right, bottom = (pixels * 72 / found["dpi"] for pixels in number["box"])
    assert 244 < left < right < 265
    assert 65 < top < bottom < 78


@pytest.mark.parametrize(
    ("lines", "name", "kind", "value"),
    [
        ("PO number: 007", "po_number", "string", "007"),
        ("PO number 4500 123 456", "po_number", "string", "4500 123 456"),
        ("PO number     Terms     Pay by\nP-77          Net 14    2031-08-25", "po_number", "string", "P-77"),
        (
            "PO number     Terms     Pay by\nP-77          Net 14    2031-08-25",
            "due_date",
            DATE,
            "2031-08-25",
        ),
        ("Bill to: Century 21 Realty", "customer", "string", "Century 21 Realty"),
        ("Bill to: Smith Tax Advisers", "customer", "string", "Smith Tax Advisers"),
        ("Total: 120.00\nBalance due: 0.00", "total", "number", 120),
        ("Total: 120.00\nAmount due: 70.00", "amount_due", "number", 70),
        ("Total: 100.00\nGrand total: 300.00", "total", "number", 300),
        ("VAT 20% 217.20", "tax", "number", 217.2),
        ("VAT rate: 20%", "tax_rate", "number", 20),
        ("VAT Reg. 123 456 789", "tax", MAYBE_NUMBER, None),
        ("Date: 14 March 2031", "date", "string", "14 March 2031"),
        ("Birth date: 25/12/85", "birth_date", DATE, "1985-12-25"),
        ("Account number: ****4521", "account_number", "string", "****4521"),
        ("Physician\nName Dr. Eva Lind", "physician_name", "string", "Dr. Eva Lind"),
        ("Berth: 14", "place", {"type": "integer", "title": "Berth"}, 14),
        ("Tide gauge: North pier", "place", {"type": "string", "description": "Tide gauge"}, "North pier"),
        ("Insured: yes", "insured", "boolean", True),
        ("Status: Overdue", "status", {"enum": ["paid", "overdue"]}, "overdue"),
        ("Account number: 12345678901234567", "account_number", "integer", 12345678901234567),
        ("Total: 987,654,321,098,765.43", "total", "number", Decimal("987654321098765.43")),
    ],
)
def test_a_label_confirms_its_whole_value(extractor, lines, name, kind, value):
    found = extractor.from_pdf(HEAD + lines, schema_of(**{name: kind}))
    assert values_and_flags(found) == ({name: value}, [])


@pytest.mark.parametrize(
    ("lines", "name", "kind", "answer"),
    [
        ("Shipped with Kestrel Air", "vendor", "string", "Kestrel Air"),
        ("We had 3 nights of rain", "berths", "number", 3),
        ("Total: 100.00\nTotal: 300.00", "total", "number", 100),
        ("Total 3 150.00", "total", "number", 150),
        ("Date: 03/04/2031", "date", DATE, "2031-04-03"),
        ("Total: $5.00", "currency", "string", "USD"),
        ("IBAN GB83 WEST 1234 5698 7654 32", "iban", "string", "GB83 WEST 1234 5698 7654 32"),
        ("Total: 5.00", "ship", "string", "Aurora"),
        ("Total: 5.00", "status", {"enum": ["paid", "overdue"]}, "paid"),
        ("PO number: see letter", "po_number", MAYBE_TEXT, None),
        ("Berth: 4 Period: 1 May to\n31 May Ship: Aurora", "period", "string", None),
        ("NUIT: 123456789", "vendor_vat_id", MAYBE_TEXT, None),
        ("Subtotal: 500.00\nVAT: 25.00\nLevy: 35.00\nTotal: 560.00", "tax", "number", 25),
        ("Deposit: 3 months' rent (2,550.00)", "deposit", "number", None),
        ("Total: £35.4m", "total", "number", None),
        ("Closing balance: 150.00 OD", "closing_balance", "number", 150),
        ("CRP: <5", "crp", "number", 5),
        ("Due date: 2031-05-03 less 2%, or else 2031-05-24", "due_date", DATE, None),
        ("Remark: not paid", "status", {"enum": ["paid", "open"]}, "paid"),
        ("Tenant: Ann Roe, born 1990", "tenant", "string", "Ann Roe"),
        ("Seller:\nHarbour Mutual\nInsurance Ltd", "vendor", "string", None),
        ("Due: 120.00", "due_date", MAYBE_TEXT, None),
    ],
)
def test_what_nothing_confirms_is_flagged_though_the_model_says_it_twice(
    extractor, lines, name, kind, answer
):
    found = extractor.from_pdf(HEAD + lines, schema_of(**{name: kind}), {name: answer}, {name: str(answer)})
    assert values_and_flags(found)[1] == [name]


def test_a_label_does_not_overrule_a_printed_value_that_is_free(extractor):
    page = HEAD + "Ship: Aurora\n\nThe goods went by the Borealis after all"
    found = extractor.from_pdf(page, schema_of(ship="string"), {"ship": "Borealis"})
    assert found["fields"] == {"ship": "Borealis"}
    assert "Aurora" in found["field_flags"]["ship"]


@pytest.mark.parametrize("answer", ["NW4 7QP", "0065864"])
def test_a_label_overrules_a_postcode_and_a_value_under_an_unknown_label(extractor, answer):
    page = """
        Norwick NW4 7QP

        Invoice number     Ledger mark     Order No
        2041               0065864         ORD-14
    """
    found = extractor.from_pdf(page, schema_of(po_number="string"), {"po_number": answer})
    assert values_and_flags(found) == ({"po_number": "ORD-14"}, [])


@pytest.mark.parametrize(("name", "answer"), [("rent", "900 a month"), ("summary", "A flat is let.")])
def test_an_answer_that_no_known_label_contradicts_is_kept_and_flagged(extractor, name, answer):
    found = extractor.from_pdf(
        HEAD + "Kaltmiete: 900 a month", schema_of(**{name: MAYBE_TEXT}), {name: answer}
    )
    assert values_and_flags(found) == ({name: answer}, [name])


@pytest.mark.parametrize(
    ("lines", "values"),
    [
        ("Subtotal: 40.00\nTax: 3.30\nAmount: 43.30\nTip: 8.00\nTotal: 51.30", {"total": 51.3}),
        ("Total: 486.00\nSent ahead: 200.00\nBalance due: 286.00", {"total": 486}),
        ("Subtotal: 500.00\nGST: 25.00\nPST: 35.00\nTotal: 560.00", {"tax": 60, "gst": 25}),
        ("Goods 500.00\nCGST: 45.00\nSGST: 45.00\nTotal: 590.00", {"tax": 90, "subtotal": 500}),
        ("Original invoice total: 540.00\nTotal: 108.00", {"total": 108}),
    ],
)
def test_the_arithmetic_tells_the_sums_apart(extractor, lines, values):
    found = extractor.from_pdf(HEAD + lines, schema_of(**dict.fromkeys(values, "number")))
    assert values_and_flags(found) == (values, [])


def test_a_number_under_a_partys_heading_is_not_the_invoices(extractor):
    found = extractor.from_pdf(
        "Seller:\nNumber: 549910\nHarbour Supply Ltd", schema_of(invoice_number=MAYBE_TEXT)
    )
    assert found["fields"] == {"invoice_number": None}


def test_a_member_of_an_object_is_that_objects_own(extractor):
    page = INVOICE + "    Phone: 020 7946 0000"
    customer = schema_of(company={"type": "string", "title": "Company"})
    patient = schema_of(phone=MAYBE_TEXT | {"title": "Phone"})
    values, flagged = values_and_flags(
        extractor.from_pdf(page, schema_of(customer=customer, patient=patient))
    )
    assert values["customer"] == {"company": "Route 66 Motor Way Inc"}
    assert flagged == ["patient.phone"]


def test_a_description_may_give_a_name_another_meaning(extractor):
    schema = schema_of(date=DATE | {"description": "The day of the delivery, not the invoice's date"})
    found = extractor.from_pdf(INVOICE, schema, {"date": "2031-03-01"})
    assert values_and_flags(found) == ({"date": "2031-03-01"}, ["date"])


@pytest.mark.parametrize(
    ("printed", "amount"),
    [
        ("$1,234.50", 1234.5),
        ("1.234,50 €", 1234.5),
        ("1 234,5", 1234.5),
        ("1'234", 1234),
        ("1,234", 1234),
        ("0,125", 0.125),
        ("-$7", -7),
        ("\u2013120.00", -120),
        ("120.00-", -120),
        ("120.00 CR", -120),
        ("(120.00)", -120),
        ("$4.2 million", 4_200_000),
        ("1.234.567", 1234567),
    ],
)
def test_amounts(extractor, printed, amount):
    found = extractor.from_pdf(f"{HEAD}Total: {printed}", schema_of(total="number"))
    assert values_and_flags(found) == ({"total": amount}, [])


@pytest.mark.parametrize(
    ("other_line", "total", "date"),
    [
        ("Postage: 4,50 on 25/01/2031", 1250, "2031-04-03"),
        ("Postage: 4.50 on 01/25/2031", 1.25, "2031-03-04"),
    ],
)
def test_the_documents_other_values_show_its_conventions(extractor, other_line, total, date):
    page = f"{HEAD}Date: 03/04/2031\n{other_line}\nTotal: 1.250"
    found = extractor.from_pdf(page, schema_of(total="number", date=DATE))
    assert values_and_flags(found) == ({"total": total, "date": date}, [])


@pytest.mark.parametrize(
    "page",
    [
        "Rechnungsnummer: A-7\nRechnungsdatum: 4. März 2031\nGesamtbetrag: 1.250,00 €",
        "Facture n° A-7\nDate de facture : 4 mars 2031\nTotal TTC : 1 250,00 €",
        "Número de factura: A-7\nFecha: 4 de marzo de 2031\nImporte total: 1.250,00 €",
        "Fattura n. A-7\nData: 04/03/2031\nTotale fattura: 1.250,00 €",
        "Factuurnummer: A-7\nFactuurdatum: 4 maart 2031\nTotaal incl. btw: € 1.250,00",
        "Fatura n.º A-7\nData de emissão: 4 de março de 2031\nValor total: 1.250,00 €",
        "发票号码\uff1aA-7\n开票日期\uff1a2031年3月4日\n价税合计\uff1a¥1,250.00",
        "請求書番号\uff1aA-7\n発行日\uff1a令和13年3月4日\nご請求金額\uff1a1,250円",
    ],
)
def test_labels_dates_and_amounts_in_other_languages(extractor, page):
    found = extractor.from_pdf(page, schema_of(invoice_number="string", date=DATE, total="number"))
    assert values_and_flags(found) == ({"invoice_number": "A-7", "date": "2031-03-04", "total": 1250}, [])


def test_of_a_row_for_each_rate_of_tax_the_last_has_the_sums(extractor):
    sums = """
        Net amount      VAT amount      Total amount
        100.00          20.00           120.00
        50.00           2.50            52.50
        150.00          22.50           172.50
    """
    found = extractor.from_pdf([HEAD, sums], schema_of(subtotal="number", tax="number", total="number"))
    assert values_and_flags(found) == ({"subtotal": 150, "tax": 22.5, "total": 172.5}, [])


def test_a_footnotes_mark_is_no_digit_and_columns_are_read_across(extractor, tmp_path):
    content = "BT /F 10 Tf 14 TL 40 400 Td (Discount:) Tj T* (Total:) Tj ET "
    content += "BT /F 10 Tf 14 TL 140 400 Td (15) Tj T* (420) Tj /F 7 Tf 4 Ts (3) Tj ET"
    source = tmp_path / "a.pdf"
    source.write_bytes(printing.pdf(content))
    found = extractor.run(source, schema_of(discount="number", total="number"))
    assert values_and_flags(found) == ({"discount": 15, "total": 420}, [])


def test_a_character_that_cannot_be_believed_is_not_dropped_from_a_value(extractor):
    found = extractor.from_pdf(HEAD + "Total: 1\ue1235 in all", schema_of(total=MAYBE_NUMBER))
    assert "total" in found["field_flags"]


def test_a_chat_models_prose_about_a_scan_is_no_evidence(extractor):
    prose = "This page is an invoice from Acme Ltd. The total is 1,200.50."
    found = extractor.from_scan(prose, schema_of(total="number"), {"total": 1200.5}, {"total": "1,200.50"})
    assert values_and_flags(found) == ({"total": 1200.5}, ["total"])


def test_sums_confirm_the_amounts_of_a_scan(extractor):
    schema = schema_of(subtotal="number", tax="number", total="number")
    found = extractor.from_scan("Subtotal: 410.00\nVAT 20%: 82.00\nTotal: 492.00", schema)
    assert values_and_flags(found) == ({"subtotal": 410, "tax": 82, "total": 492}, [])


def test_a_value_that_a_chat_model_may_have_skipped_on_a_scan_is_flagged(extractor):
    found = extractor.from_scan(HEAD, schema_of(po_number=MAYBE_TEXT))
    assert values_and_flags(found) == ({"po_number": None}, ["po_number"])


@pytest.mark.parametrize(("filled", "value"), [(None, None), ("PO-31", None), ("PO-88", "PO-88")])
def test_an_optional_value_that_a_scans_transcript_lacks_must_be_given_twice(extractor, filled, value):
    schema = schema_of(po_number=MAYBE_TEXT)
    found = extractor.from_scan(HEAD, schema, {"po_number": filled}, {"po_number": "PO-88"})
    assert values_and_flags(found) == ({"po_number": value}, ["po_number"])
