"""Keeps those fields of an invoice's XML that a reader of its pages could know."""

from collections.abc import Mapping
from datetime import date
from decimal import Decimal

from tools.accuracy.matching import ANY_OF
from tools.accuracy.zugferd.embedded import Candidates, EmbeddedInvoice, Value
from tools.accuracy.zugferd.printed import PrintedText

# An item that keeps fewer keys than this would match almost any extracted one.
_MIN_ITEM_KEYS = 2

# If less than this share of its fields is printed, the XML belongs to some other invoice.
_MIN_PRINTED_SHARE = 0.5


def true_fields(invoice: EmbeddedInvoice, text: PrintedText) -> dict[str, object]:
    """Leaves out what is not printed, and the whole list of items if one of them is not.

    The result is empty if the XML does not describe these pages.
    """
    truth = _printed_values(invoice.values, text)
    stated = [key for key, values in invoice.values.items() if values]
    if len(truth) < _MIN_PRINTED_SHARE * len(stated):
        return {}

    items = [_printed_values(item, text) for item in invoice.items]
    if items and all(map(_is_recognisable, items)):
        truth["items"] = items
    return truth


def _is_recognisable(item: Mapping[str, object]) -> bool:
    return len(item) >= _MIN_ITEM_KEYS


def _printed_values(candidates: Candidates, text: PrintedText) -> dict[str, object]:
    truth: dict[str, object] = {}
    for key, values in candidates.items():
        distinct = dict.fromkeys(values)
        printed = [_to_json(value) for value in distinct if _is_printed(key, value, text)]
        if len(printed) == 1:
            truth[key] = printed[0]
        elif printed:
            truth[key] = {ANY_OF: printed}
    return truth


def _is_printed(key: str, value: Value, text: PrintedText) -> bool:
    if key == "currency":
        return text.has_currency(str(value))
    return text.has(value)


def _to_json(value: Value) -> str | float:
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, date):
        return value.isoformat()
    return value
