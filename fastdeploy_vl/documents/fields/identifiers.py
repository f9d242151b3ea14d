"""Finds codes, IBANs, tax ids, email addresses and phone numbers. python-stdnum checks the digits."""

import re
from collections.abc import Iterator

from stdnum import iban, vatin

from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.text import Span

_MIN_IBAN_LENGTH = 15
_MIN_TAX_ID_DIGITS = 7

# A space may stand within each of these, so a match may run on into the next word.
_IBAN = re.compile(r"(?<![A-Za-z0-9])[A-Z]{2} ?\d\d(?:[ \u00a0-]?[A-Z0-9]){11,30}")
_VAT_ID = re.compile(r"(?<![A-Za-z0-9])[A-Z]{2}(?:[ .-]?[A-Z0-9]){8,13}")
_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+", re.ASCII)
_PHONE = re.compile(r"\+?\(?\d(?:[ ()./-]{0,3}\d){5,16}")
# Each word of a code has a digit, but for a prefix in capitals. Asterisks may mask some of it.
_CODE_WORD = r"(?=[A-Za-z#*./_-]*[0-9])[A-Za-z0-9*](?:[A-Za-z0-9#*./_-]*[A-Za-z0-9])?"
_CODE = re.compile(rf"(?:[A-Z]{{1,4}}[ -]{{1,3}})?{_CODE_WORD}(?:(?: | ?/ ?){_CODE_WORD})*")


def code_at(span: Span) -> Mention | None:
    """Gives the code with which a span begins."""
    match = _CODE.match(span.text)
    return Mention(match[0], span.part(*match.span())) if match else None


def tax_id_at(span: Span) -> Mention | None:
    """Gives the tax id of any country with which a span begins."""
    checked = next(vat_ids_in(span), None)
    if checked and checked.span.start == span.start:
        return checked
    code = code_at(span)
    return code if code and sum(map(str.isdigit, code.span.text)) >= _MIN_TAX_ID_DIGITS else None


def ibans_in(span: Span) -> Iterator[Mention]:
    """Yields whatever looks like an IBAN, with a doubt if its check digits are wrong."""
    for match in _IBAN.finditer(span.text):
        starts = list(_whole_word_starts(span, match))
        valid = [start for start in starts if iban.is_valid(start.text, check_country=False)]
        if valid:
            yield Mention(valid[0].text, valid[0], has_check_digit=True)
        elif starts and sum(map(str.isdigit, starts[0].text)) >= _MIN_IBAN_LENGTH - 2:
            yield Mention(starts[0].text, starts[0], "its check digits are wrong")


def vat_ids_in(span: Span) -> Iterator[Mention]:
    """Yields the VAT ids that begin with their country, and whose check digits are right."""
    ibans = [mention.span for mention in ibans_in(span)]
    position = 0
    while match := _VAT_ID.search(span.text, position):
        position = match.start() + 1
        for start in _whole_word_starts(span, match):
            has_digits = sum(map(str.isdigit, start.text)) >= _MIN_TAX_ID_DIGITS
            if has_digits and not any(map(start.overlaps, ibans)) and vatin.is_valid(start.text):
                yield Mention(start.text, start, has_check_digit=True)
                position = match.start() + len(start.text)
                break


def emails_in(span: Span) -> Iterator[Mention]:
    for match in _EMAIL.finditer(span.text):
        yield Mention(match[0], span.part(*match.span()))


def phones_in(span: Span) -> Iterator[Mention]:
    for match in _PHONE.finditer(span.text):
        yield Mention(match[0], span.part(*match.span()))


def _whole_word_starts(span: Span, match: re.Match[str]) -> Iterator[Span]:
    """Yields the starts of a match that end with a word, the longest first."""
    text = span.text
    for end in range(match.end(), match.start(), -1):
        if text[end - 1].isalnum() and not text[end : end + 1].isalnum():
            yield span.part(match.start(), end)
