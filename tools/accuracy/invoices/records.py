"""Holds what an invoice says, apart from how it is printed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import ROUND_HALF_UP, Decimal

from tools.accuracy.invoices.country import Country


@dataclass(frozen=True)
class Party:
    """A vendor or a customer."""

    name: str
    address: Sequence[str]
    phone: str
    tax_id: str | None


@dataclass(frozen=True)
class Item:
    """A line item, whose prices are without tax."""

    article: str
    description: str
    quantity: Decimal
    unit: str
    unit_price: Decimal
    amount: Decimal
    tax_rate: Decimal


@dataclass(frozen=True)
class Invoice:
    """An invoice. Every layout prints the true fields that are not None."""

    country: Country
    number: str
    issued: date
    delivered: date
    days_to_pay: int
    due: date | None  # Without this, only the days to pay are printed.
    order: str | None
    vendor: Party
    customer: Party
    customer_number: str
    delivery_address: Sequence[str]
    bank: str
    account: str | None
    registration: str
    items: Sequence[Item]
    prepaid_share: Decimal

    @property
    def subtotal(self) -> Decimal:
        return net_sum(self.items)

    @property
    def tax_by_rate(self) -> dict[Decimal, Decimal]:
        taxes = {}
        for rate in sorted({item.tax_rate for item in self.items}, reverse=True):
            base = net_sum([item for item in self.items if item.tax_rate == rate])
            taxes[rate] = round_money(base * rate / 100, self.country)
        return taxes

    @property
    def tax(self) -> Decimal:
        return sum(self.tax_by_rate.values(), Decimal())

    @property
    def total(self) -> Decimal:
        return self.subtotal + self.tax

    @property
    def prepaid(self) -> Decimal:
        return round_money(self.total * self.prepaid_share, self.country)

    @property
    def balance(self) -> Decimal:
        return self.total - self.prepaid


def net_sum(items: Sequence[Item]) -> Decimal:
    return sum((item.amount for item in items), Decimal())


def round_money(amount: Decimal, country: Country) -> Decimal:
    smallest_coin = Decimal(10) ** -country.decimal_places
    return amount.quantize(smallest_coin, ROUND_HALF_UP)
