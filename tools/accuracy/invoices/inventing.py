"""Invents the parties, dates and items of an invoice."""

from datetime import date, timedelta
from decimal import Decimal
from random import Random
from typing import NamedTuple

from tools.accuracy.invoices.country import Country
from tools.accuracy.invoices.identifiers import fill, invent_account, invent_tax_id
from tools.accuracy.invoices.records import Invoice, Item, Party, round_money

# Each of these is the share of invoices that have the feature.
_DUE_DATE_SHARE = 0.75
_ORDER_SHARE = 0.65
_ACCOUNT_SHARE = 0.85
_VENDOR_TAX_ID_SHARE = 0.9
_CUSTOMER_TAX_ID_SHARE = 0.55
_PREPAYMENT_SHARE = 0.25
_LONG_LIST_SHARE = 0.2

_FIRST_DATE = date(2023, 1, 1)
_DATE_SPAN_DAYS = 3 * 365
_MAX_DAYS_SINCE_DELIVERY = 12
_DAYS_TO_PAY = (10, 14, 15, 30, 30, 45, 60)
_PREPAID_FRACTIONS = (Decimal("0.2"), Decimal("0.3"), Decimal("0.5"))  # of an invoice that has a prepayment
_SHORT_LIST_LENGTHS = range(1, 7)
_LONG_LIST_LENGTHS = range(16, 25)
_PRICE_PERCENTAGES = range(70, 141)  # An item costs one of these percentages of its usual price.


class _Product(NamedTuple):
    """Something that is sold in every country."""

    unit: str
    euros: int  # the usual price of one unit
    has_reduced_tax: bool = False


# Each country's `goods` has a description in its language under each of these keys.
_PRODUCTS = {
    "paper": _Product("box", 24),
    "toner": _Product("piece", 85),
    "cable": _Product("length", 2),
    "monitor": _Product("piece", 290),
    "chair": _Product("piece", 940),
    "lamp": _Product("piece", 48),
    "folders": _Product("box", 31),
    "fitting": _Product("hour", 62),
    "support": _Product("hour", 95),
    "training": _Product("hour", 120),
    "book": _Product("piece", 36, has_reduced_tax=True),
}
_QUANTITIES = {
    "piece": ("1", "1", "2", "3", "4", "6", "12"),
    "box": ("1", "2", "5", "10", "25"),
    "length": ("15", "50", "120", "305", "1200"),
    "hour": ("0.75", "1", "1.5", "2.5", "4", "8", "16"),
}


def invent_invoice(country: Country, random: Random) -> Invoice:
    """Draws an invoice from a country's patterns. In those, # stands for a digit and ? for a capital."""
    issued = _FIRST_DATE + timedelta(random.randrange(_DATE_SPAN_DAYS))
    days_to_pay = random.choice(_DAYS_TO_PAY)
    number = fill(random.choice(country.invoice_numbers), random).format(year=issued.year)
    order = fill(random.choice(country.order_numbers), random).format(year=issued.year)
    vendor_name, customer_name = random.sample(country.names, 2)
    vendor = random.choice(country.vendors).format(vendor_name)
    customer = random.choice(country.customers).format(customer_name)
    return Invoice(
        country=country,
        number=number,
        issued=issued,
        delivered=issued - timedelta(random.randint(0, _MAX_DAYS_SINCE_DELIVERY)),
        days_to_pay=days_to_pay,
        due=issued + timedelta(days_to_pay) if random.random() < _DUE_DATE_SHARE else None,
        order=order if random.random() < _ORDER_SHARE else None,
        vendor=_party(vendor, _VENDOR_TAX_ID_SHARE, country, random),
        customer=_party(customer, _CUSTOMER_TAX_ID_SHARE, country, random),
        customer_number=fill(random.choice(("1####", "?-####", "00#####")), random),
        delivery_address=_address(country, random),
        bank=random.choice(country.banks),
        account=invent_account(country, random) if random.random() < _ACCOUNT_SHARE else None,
        registration=fill(random.choice(country.registrations), random),
        items=_items(country, random),
        prepaid_share=random.choice(_PREPAID_FRACTIONS) if random.random() < _PREPAYMENT_SHARE else Decimal(),
    )


def _party(name: str, tax_id_share: float, country: Country, random: Random) -> Party:
    return Party(
        name=name,
        address=_address(country, random),
        phone=fill(random.choice(country.phones), random),
        tax_id=invent_tax_id(country, random) if random.random() < tax_id_share else None,
    )


def _address(country: Country, random: Random) -> list[str]:
    street = fill(random.choice(country.streets), random)
    town = random.choice(country.towns)
    return [line.format(street=street, town=town) for line in country.address_lines]


def _items(country: Country, random: Random) -> list[Item]:
    is_long = random.random() < _LONG_LIST_SHARE
    length = random.choice(_LONG_LIST_LENGTHS if is_long else _SHORT_LIST_LENGTHS)
    # No product comes again until all of them have been sold.
    products: list[str] = []
    while len(products) < length:
        products += random.sample(list(_PRODUCTS), len(_PRODUCTS))
    return [_item(name, country, random) for name in products[:length]]


def _item(name: str, country: Country, random: Random) -> Item:
    product = _PRODUCTS[name]
    usual_price = Decimal(product.euros * country.price_factor)
    unit_price = round_money(usual_price * random.choice(_PRICE_PERCENTAGES) / 100, country)
    quantity = Decimal(random.choice(_QUANTITIES[product.unit]))
    return Item(
        article=fill("?-####", random),
        description=fill(country.goods[name], random),
        quantity=quantity,
        unit=country.units[product.unit],
        unit_price=unit_price,
        amount=round_money(quantity * unit_price, country),
        tax_rate=country.tax_rates[-1] if product.has_reduced_tax else country.tax_rates[0],
    )
