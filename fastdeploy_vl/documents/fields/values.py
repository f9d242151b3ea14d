"""Reads a value of any kind: anywhere in a span, or at its start, where a label's value stands."""

import re
from collections.abc import Iterable
from dataclasses import replace

from fastdeploy_vl.documents.fields import identifiers
from fastdeploy_vl.documents.fields.conventions import Conventions
from fastdeploy_vl.documents.fields.currencies import currencies_in, is_currency
from fastdeploy_vl.documents.fields.dates import dates_in
from fastdeploy_vl.documents.fields.keys import is_word_edge, key_of
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.numbers import numbers_in
from fastdeploy_vl.documents.fields.text import Span
from fastdeploy_vl.documents.fields.vocabulary import Kind, vocabulary

WORDED_KINDS = (Kind.TEXT, Kind.NAME)  # Any words may be such a value, so only its place can tell.

_ASIDE = re.compile(r"\d[\d.,]* ?[%\uff05]|[(\uff08][^()\uff08\uff09]*[^\W\d][^()\uff08\uff09]*[)\uff09]")
_WORD = re.compile(r"[^\W_]+")
_CODE_START = re.compile(r"[\s:#.\uff1a\u2013-]*(?:is\s+)?")
_SEPARATORS = " :\uff1a|,;·•"


def mentions_in(span: Span, kind: Kind, conventions: Conventions) -> Iterable[Mention]:
    """Gives the values that their shape alone shows to be of a kind."""
    if kind in (Kind.NUMBER, Kind.PERCENTAGE):
        return numbers_in(span, conventions, percentages=kind is Kind.PERCENTAGE)
    if kind is Kind.DATE:
        return dates_in(span, conventions)
    if kind is Kind.CURRENCY:
        return currencies_in(span, conventions)
    finders = {
        Kind.IBAN: identifiers.ibans_in,
        Kind.TAX_ID: identifiers.vat_ids_in,
        Kind.EMAIL: identifiers.emails_in,
        Kind.PHONE: identifiers.phones_in,
    }
    return finders[kind](span) if kind in finders else ()


def leading_values(span: Span, kind: Kind, conventions: Conventions) -> list[Mention]:
    """Gives the value with which a span begins. Several numbers may follow each other."""
    if kind in WORDED_KINDS:
        whole = span.stripped(_SEPARATORS)
        first_word, space, _ = whole.text.partition(" ")
        if kind is Kind.NAME and space and "name" in vocabulary().labels.meanings.get(key_of(first_word), {}):
            whole = whole.part(len(first_word) + 1)  # "Name" labels it, even without a colon.
        return [Mention(whole.text, whole)] if key_of(whole.text) else []
    if kind in (Kind.CODE, Kind.TAX_ID):
        return _leading_code(span, kind, conventions)

    values = []
    position = span.start
    for mention in mentions_in(span, kind, conventions):
        if not is_filler(span.phrase.text[position : mention.span.start]):
            break
        values.append(mention)
        position = mention.span.end
    if kind is not Kind.NUMBER:
        return values[:1]
    if values and _counts_something(Span(span.phrase, position, span.end)):
        values[-1] = replace(values[-1], doubt="words and another number follow it")
    return values


def _counts_something(rest: Span) -> bool:
    """Tells from what follows a number that it may not be the amount, as in "3 months' rent (2,550.00)"."""
    following = re.match(r" ([^\W\d]+)\D{0,30}\d", rest.text)
    return following is not None and not is_filler(following[1])


def is_filler(text: str) -> bool:
    """Tells whether a text only leads from a label to its value, as in "(net) at 20%: EUR"."""
    connectives = vocabulary().words["connectives"]
    words = _WORD.findall(_ASIDE.sub(" ", text))
    return all(key_of(word) in connectives or is_currency(word) for word in words)


def _leading_code(span: Span, kind: Kind, conventions: Conventions) -> list[Mention]:
    lead = _CODE_START.match(span.text)
    assert lead
    rest = span.part(lead.end())
    dates = [each for each in dates_in(rest, conventions) if is_word_edge(rest.phrase.text, each.span.end)]
    if dates and dates[0].span.start == rest.start:
        return [Mention(dates[0].span.text, dates[0].span, "it looks like a date")]
    # A date after a code is not its last word.
    before_date = Span(rest.phrase, rest.start, dates[0].span.start) if dates else rest
    code = identifiers.tax_id_at(before_date) if kind is Kind.TAX_ID else identifiers.code_at(before_date)
    if code is None:
        return []

    after = span.phrase.text[code.span.end : before_date.end]
    is_glued = after[:1].isalnum() or bool(re.match(r"[^\s.,;)]+\w|[.,]\d", after))
    is_followed_by_more = bool(re.fullmatch(r" \w+", after)) and not is_filler(after)
    if is_glued or is_followed_by_more:
        whole = before_date.stripped(_SEPARATORS)
        return [Mention(whole.text, whole, "it is not plain where the value ends")]
    return [code]
