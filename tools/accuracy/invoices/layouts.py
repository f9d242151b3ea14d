"""Typesets an invoice as HTML, in one of the layouts in `templates`."""

from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import NamedTuple

import jinja2

from tools.accuracy.invoices.records import Invoice, Item, net_sum
from tools.accuracy.invoices.wording import Wording, yuan_in_words

LAYOUTS = ("letterhead", "side_by_side", "letter", "banner", "form", "window")

# Every layout has room for this many items on its first page, if the sums are on the second.
_FIRST_PAGE_ITEMS = 13

# Each of these is the share of invoices that have the feature.
_EXTRA_COLUMN_SHARE = 0.4  # This is drawn for each optional column of the items.
_CURRENCY_IN_ITEMS_SHARE = 0.35
_QUANTITY_FIRST_SHARE = 0.2
_DISTRACTOR_SHARE = 0.7  # A distractor is a number or a date that is printed, but is not a field to extract.
_COLON_SHARE = 0.6  # The labels end in a colon.

_LATIN_FONTS = ("sans-serif", "sans-serif", "serif")
_COLOURS = ("#1f3a5f", "#222222", "#7a1f2b", "#1e5945")
_TABLE_STYLES = ("grid", "rows", "unruled", "striped")

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


class Sheet(NamedTuple):
    """One page's share of the items."""

    items: Sequence[Item]
    items_before: int
    sum_so_far: Decimal  # This includes the page's own items.


def to_html(invoice: Invoice, layout: str, random: Random) -> str:
    wording = Wording(invoice.country, random)
    has_currency_in_items = random.random() < _CURRENCY_IN_ITEMS_SHARE
    return _TEMPLATES.get_template(f"{layout}.html").render(
        invoice=invoice,
        country=invoice.country,
        wording=wording,
        labels=wording.labels,
        details=_details(invoice, wording, random),
        sheets=_sheets(invoice.items),
        columns=_columns(invoice, random),
        item_money=wording.money if has_currency_in_items else wording.amount,
        yuan_in_words=yuan_in_words,
        colon=invoice.country.colon if random.random() < _COLON_SHARE else "",
        font=random.choice(invoice.country.fonts or _LATIN_FONTS),
        colour=random.choice(_COLOURS),
        table_style=random.choice(_TABLE_STYLES),
    )


def _details(invoice: Invoice, wording: Wording, random: Random) -> dict[str, str]:
    """Returns the values at the head of an invoice, by the keys of their labels."""
    optional = {}
    if invoice.due:
        optional["due"] = wording.date(invoice.due)
    if invoice.order:
        optional["order"] = invoice.order
    if random.random() < _DISTRACTOR_SHARE:
        optional["customer_number"] = invoice.customer_number
    if random.random() < _DISTRACTOR_SHARE:
        optional["delivery"] = wording.date(invoice.delivered)
    shuffled = random.sample(list(optional.items()), len(optional))
    return {"number": invoice.number, "date": wording.date(invoice.issued), **dict(shuffled)}


def _sheets(items: Sequence[Item]) -> list[Sheet]:
    first = items[:_FIRST_PAGE_ITEMS]
    rest = items[_FIRST_PAGE_ITEMS:]
    sheets = [Sheet(first, 0, net_sum(first))]
    if rest:
        sheets.append(Sheet(rest, len(first), net_sum(items)))
    return sheets


def _columns(invoice: Invoice, random: Random) -> list[str]:
    """Returns the keys of the item table's columns, from left to right."""
    columns = ["position", "article", "description", "quantity", "unit", "unit_price", "tax_rate", "amount"]
    if random.random() < _QUANTITY_FIRST_SHARE:
        columns = ["quantity", "unit", "article", "description", "unit_price", "tax_rate", "amount"]

    optional = ["position", "article", "unit"]
    if len(invoice.tax_by_rate) == 1:
        optional.append("tax_rate")
    omitted = [column for column in optional if random.random() >= _EXTRA_COLUMN_SHARE]
    return [column for column in columns if column not in omitted]
