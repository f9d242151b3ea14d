"""Invents tax numbers and bank accounts whose check digits are valid."""

import string
from collections.abc import Callable
from random import Random

from stdnum import iban
from stdnum.cn import uscc
from stdnum.de import vat as german_vat
from stdnum.es import nif as spanish_nif
from stdnum.fr import tva
from stdnum.gb import vat as british_vat
from stdnum.it import codicefiscale, iva
from stdnum.jp import cn as corporate_number
from stdnum.nl import btw
from stdnum.pt import nif as portuguese_nif
from stdnum.us import ein

from tools.accuracy.invoices.country import Country

_WILDCARDS = {"#": string.digits, "?": string.ascii_uppercase}

# A Spanish IBAN, with four check digits, needs the most draws: about 10,000 on average.
_MAX_DRAWS = 1_000_000


def _is_japanese_registration(number: str) -> bool:
    return corporate_number.is_valid(number.removeprefix("T"))


_TAX_ID_CHECKS: dict[str, Callable[[str], bool]] = {
    "us": ein.is_valid,
    "gb": british_vat.is_valid,
    "de": german_vat.is_valid,
    "fr": tva.is_valid,
    "es": spanish_nif.is_valid,
    "it": iva.is_valid,
    "nl": btw.is_valid,
    "pt": portuguese_nif.is_valid,
    "cn": uscc.is_valid,
    "jp": _is_japanese_registration,
}


def fill(pattern: str, random: Random) -> str:
    """Replaces each # by a random digit, and each ? by a random capital."""
    return "".join(random.choice(_WILDCARDS[sign]) if sign in _WILDCARDS else sign for sign in pattern)


def invent_tax_id(country: Country, random: Random) -> str:
    return _fill_until(_TAX_ID_CHECKS[country.code], random.choice(country.tax_ids), random)


def invent_account(country: Country, random: Random) -> str:
    """Returns an IBAN, or a plain account number in a country that has none."""
    pattern = random.choice(country.accounts)
    if pattern.startswith(country.code.upper()):
        return _fill_until(is_iban, pattern, random)
    return fill(pattern, random)


def is_iban(account: str) -> bool:
    number = iban.compact(account)
    if not number.isascii():
        return False
    # The check letter of an Italian account is calculated like that of a fiscal code.
    if number.startswith("IT") and number[4] != codicefiscale.calc_check_digit(number[5:]):
        return False
    # The digits 00, 01 and 99 can pass the usual test, but no bank issues them.
    return number[2:4] == iban.calc_check_digits(number) and iban.is_valid(number)


def _fill_until(is_valid: Callable[[str], bool], pattern: str, random: Random) -> str:
    for _ in range(_MAX_DRAWS):
        candidate = fill(pattern, random)
        if is_valid(candidate):
            return candidate
    raise ValueError(f"the pattern {pattern} yields no valid number")
