"""An invoice, and four ways to print it, which differ in their labels and in where the values stand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from tools.accuracy.printing import Line

_TAX_RATE = Decimal("0.2")

# Lengths are in points.
_LEFT = 56
_MIDDLE = 340
_AMOUNTS = 470
_LEADING = 18
_ITEMS_TOP = 340
_ITEM_COLUMNS = (_LEFT, 280, _MIDDLE, _AMOUNTS)


class Item(NamedTuple):
    """A line item."""

    description: str
    quantity: int
    price: Decimal

    @property
    def amount(self) -> Decimal:
        return self.quantity * self.price


@dataclass(frozen=True)
class Invoice:
    """What an invoice says. Its dates are kept as they are printed."""

    number: str
    vendor: str
    customer: str
    date: str
    due_date: str
    order: str | None
    items: Sequence[Item]

    @property
    def subtotal(self) -> Decimal:
        return sum((item.amount for item in self.items), Decimal())

    @property
    def tax(self) -> Decimal:
        return round(self.subtotal * _TAX_RATE, 2)

    @property
    def total(self) -> Decimal:
        return self.subtotal + self.tax


def labels_with_colons(invoice: Invoice) -> Iterator[Line]:
    """Prints one column, in which each value follows its label."""
    yield Line(_LEFT, 80, "INVOICE", size=24, bold=True)
    details = {
        "From": invoice.vendor,
        "Bill to": invoice.customer,
        "Invoice number": invoice.number,
        "Invoice date": invoice.date,
        "Due date": invoice.due_date,
        "Purchase order": invoice.order,
    }
    yield from _column(_LEFT, 130, [f"{label}: {value}" for label, value in details.items() if value])
    yield from _items_and_sums(invoice, ("Subtotal:", "Tax:", "Total:"))


def letterhead(invoice: Invoice) -> Iterator[Line]:
    """Prints the vendor without a label, and the customer's address beside the details."""
    yield Line(_LEFT, 80, invoice.vendor, size=20, bold=True)
    yield Line(_LEFT, 100, "14 Cooper's Yard, Eastmere")
    yield from _column(_LEFT, 170, ["Billed to", invoice.customer, "7 Orchard Row", "Westmere"])
    details = {
        "Invoice No.": invoice.number,
        "Date": invoice.date,
        "Payment due": invoice.due_date,
        "PO number": invoice.order,
    }
    printed = {label: value for label, value in details.items() if value}
    yield from _column(_MIDDLE, 170, list(printed))
    yield from _column(_MIDDLE + 90, 170, list(printed.values()))
    yield from _items_and_sums(invoice, ("Net amount", "VAT 20%", "Amount due"))


def labels_above_values(invoice: Invoice) -> Iterator[Line]:
    """Prints the parties side by side, and the details as a row below their labels."""
    yield Line(_LEFT, 80, "Tax Invoice", size=22, bold=True)
    yield from _column(_LEFT, 130, ["Seller", invoice.vendor, "3 Mill Lane, Northwick"])
    yield from _column(_MIDDLE, 130, ["Buyer", invoice.customer, "52 Station Road, Southwick"])
    details = {
        "Invoice #": invoice.number,
        "Issue date": invoice.date,
        "Due date": invoice.due_date,
        "Order number": invoice.order,
    }
    for index, (label, value) in enumerate(details.items()):
        if value:
            yield from _column(_LEFT + 125 * index, 240, [label, value])
    yield from _items_and_sums(invoice, ("Subtotal", "Sales tax", "Grand total"))


def letter(invoice: Invoice) -> Iterator[Line]:
    """Prints a letter, which gives the due date and the order within sentences."""
    yield Line(_MIDDLE, 80, invoice.vendor, size=14, bold=True)
    yield from _column(_MIDDLE, 100, ["9 Quay Street, Lowhaven", f"Date: {invoice.date}"])
    yield from _column(_LEFT, 160, [f"To: {invoice.customer}", "21 Beacon Hill, Highhaven"])
    yield Line(_LEFT, 240, f"Invoice {invoice.number}", size=14, bold=True)
    sentences = [f"Thank you for your custom. Payment is due on {invoice.due_date}."]
    if invoice.order:
        sentences.append(f"The goods were supplied under purchase order {invoice.order}.")
    yield from _column(_LEFT, 270, sentences)
    yield from _items_and_sums(invoice, ("Net total", "VAT", "Total due"))


def _column(x: float, top: float, texts: Sequence[str]) -> Iterator[Line]:
    for row, text in enumerate(texts):
        yield Line(x, top + row * _LEADING, text)


def _items_and_sums(invoice: Invoice, sum_labels: Sequence[str]) -> Iterator[Line]:
    rows = [("Description", "Qty", "Unit price", "Amount")]
    for item in invoice.items:
        rows.append((item.description, str(item.quantity), f"{item.price:,.2f}", f"{item.amount:,.2f}"))
    for index, row in enumerate(rows):
        for x, text in zip(_ITEM_COLUMNS, row, strict=True):
            yield Line(x, _ITEMS_TOP + index * _LEADING, text, bold=index == 0)

    top = _ITEMS_TOP + (len(rows) + 1) * _LEADING
    sums = [f"{amount:,.2f}" for amount in (invoice.subtotal, invoice.tax, invoice.total)]
    yield from _column(_MIDDLE, top, sum_labels)
    yield from _column(_AMOUNTS, top, sums)
