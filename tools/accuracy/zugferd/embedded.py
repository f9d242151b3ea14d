"""Reads an invoice's fields from the XML in a PDF of ZUGFeRD 1 or 2, which is also called Factur-X."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import pypdf
from pypdf.errors import PyPdfError

Value = str | date | Decimal

# A field maps to the values that the XML offers for it, such as a net and a gross unit price. Any of them may
# be the one that is printed. The list is empty if the XML lacks the field.
Candidates = dict[str, list[Value]]

_ROOTS = ("CrossIndustryInvoice", "CrossIndustryDocument")  # the root elements of versions 2 and 1

# Version 1's names are translated to version 2's, so that one set of paths serves both.
_VERSION_2_NAMES = {
    "HeaderExchangedDocument": "ExchangedDocument",
    "ApplicableSupplyChainTradeAgreement": "ApplicableHeaderTradeAgreement",
    "ApplicableSupplyChainTradeSettlement": "ApplicableHeaderTradeSettlement",
    "SpecifiedSupplyChainTradeAgreement": "SpecifiedLineTradeAgreement",
    "SpecifiedSupplyChainTradeDelivery": "SpecifiedLineTradeDelivery",
    "SpecifiedSupplyChainTradeSettlement": "SpecifiedLineTradeSettlement",
}
_AGREEMENT = ".//ApplicableHeaderTradeAgreement"
_SETTLEMENT = ".//ApplicableHeaderTradeSettlement"


@dataclass(frozen=True)
class EmbeddedInvoice:
    """The fields that an invoice's XML states, under the names of our schema."""

    values: Candidates
    items: list[Candidates]


def read_invoice(pdf: Path) -> EmbeddedInvoice | None:
    """Reads the first invoice attached to a PDF.

    Returns None if the PDF cannot be read, or no attachment is an invoice in well-formed XML.
    """
    try:
        attachments = pypdf.PdfReader(pdf).attachments
        contents = [attachments[name][0] for name in attachments if name.lower().endswith(".xml")]
    except PyPdfError:
        return None

    for content in contents:
        root = _parse(content)
        if root is not None and root.tag in _ROOTS:
            lines = root.iter("IncludedSupplyChainTradeLineItem")
            # A line without a quantity is a comment or a heading.
            items = [_item(line) for line in lines if line.find(".//BilledQuantity") is not None]
            return EmbeddedInvoice(_values(root), items)
    return None


def _parse(content: bytes) -> Element | None:
    """Parses XML, and gives its elements version 2's names without namespaces."""
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError):
        return None
    for element in root.iter():
        name = element.tag.rpartition("}")[2]
        element.tag = _VERSION_2_NAMES.get(name, name)
    return root


def _values(root: Element) -> Candidates:
    order = f"{_AGREEMENT}/BuyerOrderReferencedDocument"
    seller = f"{_AGREEMENT}/SellerTradeParty"
    currency = _find(root, f"{_SETTLEMENT}/InvoiceCurrencyCode")
    # The tax can be stated a second time, in the currency of the seller's accounts.
    taxes = _find(root, f"{_SETTLEMENT}/*/TaxTotalAmount", Decimal)
    if currency and len(taxes) > 1:
        taxes = _find(root, f"{_SETTLEMENT}/*/TaxTotalAmount[@currencyID='{currency[0]}']", Decimal)
    return {
        "invoice_number": _find(root, "ExchangedDocument/ID"),
        "invoice_date": _find(root, "ExchangedDocument/IssueDateTime/DateTimeString", _date),
        "due_date": _find(root, f"{_SETTLEMENT}/*/DueDateDateTime/DateTimeString", _date),
        "vendor": _find(root, f"{seller}/Name"),
        "customer": _find(root, f"{_AGREEMENT}/BuyerTradeParty/Name"),
        "po_number": _find(root, f"{order}/IssuerAssignedID") + _find(root, f"{order}/ID"),
        "currency": currency,
        "subtotal": _find(root, f"{_SETTLEMENT}/*/TaxBasisTotalAmount", Decimal),
        "tax": taxes,
        "total": _find(root, f"{_SETTLEMENT}/*/GrandTotalAmount", Decimal),
        "iban": _find(root, f"{_SETTLEMENT}/*/PayeePartyCreditorFinancialAccount/IBANID"),
        # The scheme VA marks a VAT number.
        "vendor_vat_id": _find(root, f"{seller}/SpecifiedTaxRegistration/ID[@schemeID='VA']"),
    }


def _item(line: Element) -> Candidates:
    net_price = _find(line, "*/NetPriceProductTradePrice/ChargeAmount", Decimal)
    # The gross price is the one before discounts, which many invoices print as the unit price.
    gross_price = _find(line, "*/GrossPriceProductTradePrice/ChargeAmount", Decimal)
    return {
        "description": _find(line, "SpecifiedTradeProduct/Name"),
        "quantity": _find(line, "SpecifiedLineTradeDelivery/BilledQuantity", Decimal),
        "unit_price": net_price + gross_price,
        "amount": _find(line, "SpecifiedLineTradeSettlement/*/LineTotalAmount", Decimal),
    }


def _find(parent: Element, path: str, convert: Callable[[str], Value] = str) -> list[Value]:
    """Returns the values at a path, without those that are empty or malformed."""
    values = []
    for element in parent.iterfind(path):
        text = " ".join((element.text or "").split())
        if not text:
            continue
        try:
            values.append(convert(text))
        except (InvalidOperation, ValueError):
            continue
    return values


def _date(text: str) -> date:
    return datetime.strptime(text, "%Y%m%d").date()
