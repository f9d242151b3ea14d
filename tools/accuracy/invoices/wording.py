"""Chooses one invoice's labels, and writes its dates and numbers as its country does."""

from datetime import date
from decimal import Decimal
from random import Random

from babel.dates import format_date
from babel.numbers import format_decimal

from tools.accuracy.invoices.country import Country

_YEAR_BEFORE_REIWA = 2018

_CHINESE_DIGITS = "零壹贰叁肆伍陆柒捌玖"
_CHINESE_PLACES = (("仟", 1000), ("佰", 100), ("拾", 10))
_CHINESE_MYRIAD = ("万", 10_000)


class Wording:
    """The labels and formats that one invoice uses throughout."""

    def __init__(self, country: Country, random: Random) -> None:
        self.labels = {key: random.choice(choices) for key, choices in country.labels.items()}
        self._country = country
        self._date_format = random.choice(country.date_formats)
        self._money_format = random.choice(country.money_formats)

    def date(self, day: date) -> str:
        pattern = self._date_format.format(reiwa=day.year - _YEAR_BEFORE_REIWA)
        return format_date(day, pattern, self._country.locale)

    def number(self, value: Decimal) -> str:
        """Writes a quantity or a rate with no more decimals than it needs."""
        return format_decimal(value, locale=self._country.locale)

    def amount(self, value: Decimal) -> str:
        """Writes money without its currency."""
        pattern = "#,##0.00" if self._country.decimal_places else "#,##0"
        return format_decimal(value, pattern, self._country.locale)

    def money(self, value: Decimal) -> str:
        return self._money_format.format(self.amount(value))


def yuan_in_words(amount: Decimal) -> str:
    """Writes an amount of at least one yuan in the financial numerals that Chinese invoices use."""
    yuan, cents = divmod(int(amount * 100), 100)
    jiao, fen = divmod(cents, 10)
    words = f"{_chinese_integer(yuan)}元"
    if not cents:
        return f"{words}整"
    words += f"{_CHINESE_DIGITS[jiao]}角" if jiao else _CHINESE_DIGITS[0]
    if fen:
        words += f"{_CHINESE_DIGITS[fen]}分"
    return words


def _chinese_integer(number: int) -> str:
    for name, size in (_CHINESE_MYRIAD, *_CHINESE_PLACES):
        count, rest = divmod(number, size)
        if not count:
            continue
        words = _chinese_integer(count) + name
        if not rest:
            return words
        # One zero stands for all the empty places before the rest.
        if rest < size // 10:
            words += _CHINESE_DIGITS[0]
        return words + _chinese_integer(rest)
    return _CHINESE_DIGITS[number]
