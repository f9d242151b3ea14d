"""Finds the net sum, the tax and the total that add up."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from fastdeploy_vl.documents.fields.candidate import Candidate, Evidence
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.vocabulary import Kind, Rank

NET = "subtotal"
TAX = "tax"
TOTAL = "total"
AMOUNT_DUE = "amount_due"

ROUNDING = Decimal("0.011")  # Each amount is rounded by itself, so a sum may be off by a cent.
MAX_AMOUNTS = 12  # Only this many of each concept's amounts are tried, from the document's end.
_MAX_TAX_RATES = 4
_MAX_TAX_SHARE = Decimal("0.3")  # No country adds more to the net sum.


class _Sum(NamedTuple):
    """Three amounts that add up."""

    net: Candidate
    tax: Candidate
    total: Candidate

    @property
    def label_count(self) -> int:
        return sum(Evidence.LABEL in part.evidence for part in self)

    @property
    def strength(self) -> tuple[Decimal, int, bool, Decimal]:
        """A tax that is printed outranks one that was added up from several lines."""
        is_tax_printed = self.tax.rank > Rank.HINT
        return abs(amount_of(self.total)), self.label_count, is_tax_printed, abs(amount_of(self.tax))


def summed_amounts(survey: Survey) -> dict[str, Candidate]:
    """Gives the three amounts by their concepts, if they add up and two of them have their labels.

    Each rate of tax may have a sum of its own, so the largest total counts.
    """
    sums = [each for each in _sums(survey) if _is_plausible(each)]
    if not sums:
        return {}
    best = max(sums, key=lambda each: each.strength)
    confirmed = [replace(part, evidence=(*part.evidence, Evidence.SUM)) for part in best]
    return dict(zip((NET, TAX, TOTAL), confirmed, strict=True))


def labelled_amounts(survey: Survey, concepts: Sequence[str]) -> list[Candidate]:
    return [
        Candidate(slot.mention, (Evidence.LABEL,), rank, label.span.text, slot.is_below)
        for label, rank, slot in survey.labelled(concepts, Kind.NUMBER)
    ]


def amount_of(candidate: Candidate) -> Decimal:
    value = candidate.mention.value
    assert isinstance(value, Decimal)
    return value


def _sums(survey: Survey) -> Iterator[_Sum]:
    nets = _distinct(labelled_amounts(survey, [NET]))
    totals = _distinct(labelled_amounts(survey, [AMOUNT_DUE]) + labelled_amounts(survey, [TOTAL]))
    printed = {mention.value: Candidate(mention) for mention in survey.mentions(Kind.NUMBER)}
    outside_tables = {
        value: each for value, each in printed.items() if each.mention.span.phrase not in survey.in_tables
    }

    tax_lines = labelled_amounts(survey, [TAX])
    taxes = [*_distinct(tax_lines), *_tax_totals(tax_lines[-MAX_AMOUNTS:])]
    for net, tax, total in itertools.product(nets, taxes, totals):
        if abs(amount_of(net) + amount_of(tax) - amount_of(total)) <= ROUNDING:
            yield _Sum(net, tax, total)

    # One of the three may have a label that we do not know.
    for net, total in itertools.product(nets, totals):
        if unlabelled := outside_tables.get(amount_of(total) - amount_of(net)):
            yield _Sum(net, unlabelled, total)
    for tax, total in itertools.product(taxes, totals):
        if unlabelled := printed.get(amount_of(total) - amount_of(tax)):  # It may be the only item.
            yield _Sum(unlabelled, tax, total)
    for net, tax in itertools.product(nets, _distinct(tax_lines)):
        if unlabelled := outside_tables.get(amount_of(net) + amount_of(tax)):
            yield _Sum(net, tax, unlabelled)


def _tax_totals(taxes: Sequence[Candidate]) -> Iterator[Candidate]:
    """Yields the sums of the taxes at several rates, which many invoices do not print."""
    for count in range(2, _MAX_TAX_RATES + 1):
        for lines in itertools.combinations(taxes, count):
            if len({each.mention.span.phrase.middle for each in lines}) == count:
                total = sum(map(amount_of, lines), Decimal())
                yield replace(lines[0], mention=Mention(total, lines[0].mention.span), rank=Rank.HINT)


def _distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    by_value = {each.mention.value: each for each in sorted(candidates, key=lambda each: each.rank)}
    return list(by_value.values())[-MAX_AMOUNTS:]


def _is_plausible(found: _Sum) -> bool:
    """Without tax, any amount adds up with itself, so then all three need labels of their own."""
    net = amount_of(found.net)
    tax = amount_of(found.tax)
    if not tax:
        has_own_places = found.net.mention.span != found.total.mention.span
        return found.label_count == len(found) and has_own_places
    return bool(net) and 0 < tax / net <= _MAX_TAX_SHARE
