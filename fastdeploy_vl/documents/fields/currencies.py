"""Finds the currencies that a text names, as ISO codes. The codes and symbols are Babel's."""

import functools
import re
import unicodedata
from collections.abc import Iterator

from babel.core import get_global, parse_locale
from babel.numbers import get_currency_symbol, get_territory_currencies

from fastdeploy_vl.documents.fields.conventions import Conventions
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.text import Span

_CURRENCY = re.compile(
    r"(?<![A-Za-z])(?:[A-Z]{0,2}[$€£¥\uffe5₹₩]|(?:[A-Z]{3}|[Ee]uros?)(?![A-Za-z]))|(?<=\d) ?[円元]|人民币"
)
_WORDS = {"euro": "EUR", "euros": "EUR", "円": "JPY", "元": "CNY", "人民币": "CNY", "rmb": "CNY"}
_SHARED_SYMBOLS = ("$", "¥")  # Several countries write their money with these.


def currencies_in(span: Span, conventions: Conventions) -> Iterator[Mention]:
    """A code counts only beside a number or by itself, since many are words too, such as ALL and TOP."""
    for match in _CURRENCY.finditer(span.text):
        written = unicodedata.normalize("NFKC", match[0].strip())
        own = span.part(*match.span()).stripped()
        if written in _SHARED_SYMBOLS:
            yield _shared_symbol(written, own, conventions)
            continue
        code = _WORDS.get(written.lower()) or _codes().get(written)
        around = span.text[max(match.start() - 2, 0) : match.end() + 2]
        is_plain = not written.isalpha() or own.text == span.text or re.search(r"[\d():]", around)
        if code and is_plain:
            yield Mention(code, own)


def is_currency(word: str) -> bool:
    return word in _codes() or word.lower() in _WORDS


def _shared_symbol(symbol: str, span: Span, conventions: Conventions) -> Mention:
    """Takes a symbol for the money of the language's country. Dollars also need an address there."""
    likely_locale = get_global("likely_subtags")[conventions.language]
    [local, *_] = get_territory_currencies(str(parse_locale(str(likely_locale))[1]))
    is_local = symbol == unicodedata.normalize("NFKC", get_currency_symbol(local, conventions.locale))
    if is_local and (symbol != "$" or conventions.is_american):
        return Mention(local, span)
    return Mention(_codes()[symbol], span, f"several currencies are written {symbol}")


@functools.cache
def _codes() -> dict[str, str]:
    """Gives the code for each code and symbol of a currency that is in use."""
    territories = get_global("territory_currencies")
    codes = {code for territory in territories for code in get_territory_currencies(territory)}
    by_symbol = {get_currency_symbol(code, "en"): code for code in sorted(codes)}
    return by_symbol | {code: code for code in codes} | {"US$": "USD"}
