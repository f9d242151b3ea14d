"""Writes six invented invoices with their true fields, as PDFs and as scans."""

import json
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from tools.accuracy import fields, invoice_layouts
from tools.accuracy.invoice_layouts import Invoice, Item
from tools.accuracy.printing import write_pdf, write_scan

_FIELD_TYPES = {
    "invoice_number": "string",
    "vendor": "string",
    "customer": "string",
    "invoice_date": "string",
    "due_date": "string",
    "po_number": ["string", "null"],
    "subtotal": "number",
    "tax": "number",
    "total": "number",
}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELD_TYPES.items()},
    "required": list(_FIELD_TYPES),
}

# The invoices take these in turn.
_LAYOUTS = (
    invoice_layouts.labels_with_colons,
    invoice_layouts.letterhead,
    invoice_layouts.labels_above_values,
    invoice_layouts.letter,
)
_INVOICES = (
    Invoice(
        number="A-7713",
        vendor="Blue Fern Studio",
        customer="Marlow Cycle Works",
        date="2031-03-04",
        due_date="2031-04-03",
        order="PO-88",
        items=[Item("Posters", 40, Decimal("8.25")), Item("Design hours", 2, Decimal("40.00"))],
    ),
    Invoice(
        number="20418",
        vendor="Tern Rope Company",
        customer="Oakhollow Marina",
        date="12 May 2031",
        due_date="11 June 2031",
        order="45001276",
        items=[Item("Mooring line", 12, Decimal("86.50")), Item("Shackles", 30, Decimal("4.15"))],
    ),
    Invoice(
        number="INV-2031-094",
        vendor="Quillon Paper Ltd",
        customer="Sedge Valley School",
        date="07/08/2031",
        due_date="21/08/2031",
        order="SV-5520",
        items=[Item("Exercise books", 600, Decimal("0.85")), Item("Card", 25, Decimal("6.40"))],
    ),
    Invoice(
        number="K-3306",
        vendor="Kestrel Glazing",
        customer="The Lantern Bakery",
        date="2 September 2031",
        due_date="30 September 2031",
        order="LB-214",
        items=[Item("Shop window", 1, Decimal("2140.00")), Item("Fitting hours", 6, Decimal("52.50"))],
    ),
    Invoice(
        number="000581",
        vendor="Amberwick Seeds",
        customer="Foxglove Nurseries",
        date="October 15, 2031",
        due_date="November 14, 2031",
        order=None,
        items=[Item("Meadow mix", 3, Decimal("19.95"))],
    ),
    Invoice(
        number="R/31/1207",
        vendor="Pellam Instruments",
        customer="Greywater Observatory",
        date="01.12.2031",
        due_date="31.12.2031",
        order=None,
        items=[Item("Barometers", 4, Decimal("3120.75")), Item("Calibration", 4, Decimal("95.00"))],
    ),
)


def write_invoices(folder: Path) -> Iterator[Path]:
    """Fills `pdfs` and `scans` in a folder, each with a schema.json. Yields the documents' paths."""
    pdfs = folder / "pdfs"
    scans = folder / "scans"
    for pages in (pdfs, scans):
        pages.mkdir(parents=True, exist_ok=True)
        _write_json(SCHEMA, pages / "schema.json")

    for index, invoice in enumerate(_INVOICES):
        name = f"invoice-{index + 1}"
        layout = _LAYOUTS[index % len(_LAYOUTS)]
        pdf = pdfs / f"{name}.pdf"
        scan = scans / f"{name}.jpg"
        write_pdf(layout(invoice), pdf)
        write_scan(pdf, scan, seed=index)
        for document in (pdf, scan):
            _write_json(_true_fields(invoice), document.with_suffix(fields.SUFFIX))
            yield document


def _true_fields(invoice: Invoice) -> dict[str, object]:
    return {
        "invoice_number": invoice.number,
        "vendor": invoice.vendor,
        "customer": invoice.customer,
        "invoice_date": invoice.date,
        "due_date": invoice.due_date,
        "po_number": invoice.order,
        "subtotal": float(invoice.subtotal),
        "tax": float(invoice.tax),
        "total": float(invoice.total),
    }


def _write_json(value: object, path: Path) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")
