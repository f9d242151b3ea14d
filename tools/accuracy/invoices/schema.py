"""The JSON Schema of an invoice's fields, which generated invoices share with ZUGFeRD's."""

from typing import Any

_TEXT = {"type": "string"}
_OPTIONAL_TEXT = {"type": ["string", "null"]}
_NUMBER = {"type": "number"}


def _object(**properties: object) -> dict[str, Any]:
    """Returns the schema of an object that requires all of its properties."""
    return {"type": "object", "properties": properties, "required": list(properties)}


_ITEM = _object(description=_TEXT, quantity=_NUMBER, unit_price=_NUMBER, amount=_NUMBER)

SCHEMA = _object(
    invoice_number=_TEXT,
    invoice_date={**_TEXT, "format": "date"},
    due_date={**_OPTIONAL_TEXT, "format": "date"},
    vendor=_TEXT,
    customer=_TEXT,
    po_number=_OPTIONAL_TEXT,
    currency=_TEXT,  # The truth is an ISO 4217 code.
    subtotal=_NUMBER,  # This is the sum without tax.
    tax=_NUMBER,
    total=_NUMBER,  # This includes tax, and no prepayment is taken off.
    iban=_OPTIONAL_TEXT,
    vendor_vat_id=_OPTIONAL_TEXT,
    items={"type": "array", "items": _ITEM},
)
