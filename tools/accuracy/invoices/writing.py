"""Writes invented invoices as PDFs and as simulated scans, each with its true fields."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

from tools.accuracy import fields, printing
from tools.accuracy.invoices.country import CODES, load_country
from tools.accuracy.invoices.identifiers import is_iban
from tools.accuracy.invoices.inventing import invent_invoice
from tools.accuracy.invoices.layouts import LAYOUTS, to_html
from tools.accuracy.invoices.records import Invoice, Item
from tools.accuracy.invoices.schema import SCHEMA
from tools.accuracy.matching import ANY_OF

DEFAULT_COUNT = 36

_SCAN_SEED_BITS = 32


def write_invoices(folder: Path, count: int = DEFAULT_COUNT, seed: int = 0) -> Iterator[Path]:
    """Fills `pdfs` and `scans` in a folder, each with a schema.json. Yields the documents' paths.

    Only invoices of one page are scanned. A greater count adds invoices, and changes none.
    """
    if count < 1:
        raise ValueError(f"the count of invoices must be at least 1, not {count}")
    fonts = [font for code in CODES[:count] for font in load_country(code).fonts]
    printing.require_chromium()
    printing.require_cjk_fonts(fonts)

    pdfs = folder / "pdfs"
    scans = folder / "scans"
    for pages in (pdfs, scans):
        pages.mkdir(parents=True, exist_ok=True)
        fields.write_json(SCHEMA, pages / "schema.json")

    for index in range(count):
        random = Random(f"{seed}/{index}")
        round_number, country_index = divmod(index, len(CODES))
        invoice = invent_invoice(load_country(CODES[country_index]), random)
        # A country moves on to the next layout each time that its turn comes.
        layout = LAYOUTS[(seed + round_number + country_index) % len(LAYOUTS)]

        pdf = pdfs / f"invoice-{index + 1:02}-{invoice.country.code}.pdf"
        printing.write_pdf(to_html(invoice, layout, random), pdf)
        fields.write_json(true_fields(invoice), pdf.with_suffix(fields.SUFFIX))
        yield pdf

        scan = scans / f"{pdf.stem}.jpg"
        if printing.count_pages(pdf) == 1:
            printing.write_scan(pdf, scan, seed=random.getrandbits(_SCAN_SEED_BITS))
            fields.write_json(true_fields(invoice), scan.with_suffix(fields.SUFFIX))
            yield scan
        else:
            # A scan from another seed would otherwise pass for this invoice.
            scan.unlink(missing_ok=True)
            scan.with_suffix(fields.SUFFIX).unlink(missing_ok=True)


def true_fields(invoice: Invoice) -> dict[str, object]:
    """Returns the values that a correct extraction with `SCHEMA` gives for an invoice."""
    return {
        "invoice_number": invoice.number,
        "invoice_date": invoice.issued.isoformat(),
        "due_date": invoice.due.isoformat() if invoice.due else None,
        "vendor": invoice.vendor.name,
        "customer": invoice.customer.name,
        "po_number": invoice.order,
        "currency": invoice.country.currency,
        "subtotal": float(invoice.subtotal),
        "tax": float(invoice.tax),
        "total": float(invoice.total),
        "iban": invoice.account if invoice.account and is_iban(invoice.account) else None,
        "vendor_vat_id": _true_vat_id(invoice),
        "items": [_true_item(item) for item in invoice.items],
    }


def _true_vat_id(invoice: Invoice) -> object:
    """Accepts both null and the vendor's tax number in a country that has no VAT."""
    tax_id = invoice.vendor.tax_id
    if tax_id and not invoice.country.has_vat:
        return {ANY_OF: [None, tax_id]}
    return tax_id


def _true_item(item: Item) -> dict[str, object]:
    return {
        "description": item.description,
        "quantity": float(item.quantity),
        "unit_price": float(item.unit_price),
        "amount": float(item.amount),
    }
