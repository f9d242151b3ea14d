"""Loads a country's conventions and vocabulary from its file in `countries`."""

import functools
from decimal import Decimal
from pathlib import Path

import yaml
from babel.numbers import get_currency_precision
from pydantic import BaseModel

# The invoices take these in turn.
CODES = ("us", "gb", "de", "fr", "es", "it", "nl", "pt", "cn", "jp")


class Country(BaseModel, extra="forbid", frozen=True):
    """How invoices are written in one country. Most lists hold alternatives, of which an invoice takes one.

    In identifiers, streets and goods, each # becomes a random digit and each ? a random capital.
    """

    code: str
    locale: str
    currency: str
    price_factor: int = 1  # This turns a price in euros into a plausible local one.
    tax_rates: list[Decimal]  # These are percentages: the standard rate, and then any rate for books.

    fonts: list[str] = []  # Only a script that ordinary fonts lack names its own.
    colon: str = ": "
    honorific: str = ""  # This follows the customer's name, and is no part of it.
    money_formats: list[str]
    date_formats: list[str]  # These are CLDR patterns, in which {reiwa} is the year of the Japanese era.
    address_lines: list[str] = ["{street}", "{town}"]

    invoice_numbers: list[str]
    order_numbers: list[str]
    tax_ids: list[str]
    accounts: list[str]
    phones: list[str]
    banks: list[str]
    registrations: list[str]

    names: list[str]  # One of these fills the braces in a vendor or a customer.
    vendors: list[str]
    customers: list[str]
    streets: list[str]
    towns: list[str]
    units: dict[str, str]
    goods: dict[str, str]
    labels: dict[str, list[str]]

    @property
    def decimal_places(self) -> int:
        return get_currency_precision(self.currency)

    @property
    def has_vat(self) -> bool:
        return self.code != "us"


@functools.cache
def load_country(code: str) -> Country:
    path = Path(__file__).parent / "countries" / f"{code}.yaml"
    return Country(code=code, **yaml.safe_load(path.read_bytes()))
