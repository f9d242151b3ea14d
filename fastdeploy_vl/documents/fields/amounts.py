"""Weighs the labelled amounts of a field by the document's arithmetic."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from fastdeploy_vl.documents.fields.candidate import Candidate, Evidence
from fastdeploy_vl.documents.fields.keys import key_of
from fastdeploy_vl.documents.fields.meaning import Meaning
from fastdeploy_vl.documents.fields.sums import (
    AMOUNT_DUE,
    MAX_AMOUNTS,
    NET,
    ROUNDING,
    TAX,
    TOTAL,
    amount_of,
    labelled_amounts,
    summed_amounts,
)
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.vocabulary import Kind, Rank


class Amounts:
    """The sums of one document."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._summed = summed_amounts(survey)

    def candidates(self, meaning: Meaning, labelled: list[Candidate]) -> list[Candidate]:
        """`labelled` are the amounts at the field's labels."""
        if meaning.concept == NET:
            return self._nets(labelled)
        if meaning.concept == TAX:
            return self._taxes(meaning, labelled)
        if meaning.concept == TOTAL:
            return self._totals(labelled)
        if meaning.concept == AMOUNT_DUE and not labelled:
            return list(map(_as_guess, self._labelled(TOTAL)))
        return labelled

    def _labelled(self, concept: str) -> list[Candidate]:
        return labelled_amounts(self._survey, [concept])[-MAX_AMOUNTS:]

    def _nets(self, labelled: list[Candidate]) -> list[Candidate]:
        """A plain "Total" is the net sum only if the tax and the total add up with it."""
        if self._summed:
            return [self._summed[NET], *labelled]
        return [each if each.rank is Rank.SURE else _as_guess(each) for each in labelled]

    def _taxes(self, meaning: Meaning, labelled: list[Candidate]) -> list[Candidate]:
        # A field such as `gst` asks for its own tax, where another is added too.
        own = [each for each in labelled if key_of(each.label) == key_of(meaning.field.words)]
        is_sum_of_lines = bool(self._summed) and self._summed[TAX].key not in {each.key for each in labelled}
        if own and len(own) < len(labelled) and is_sum_of_lines:
            return own
        if self._summed:
            return [self._summed[TAX], *labelled]
        return [each if self._is_whole_tax(each) else _as_guess(each) for each in labelled]

    def _is_whole_tax(self, tax: Candidate) -> bool:
        """Tells whether a tax explains the total, with any discount and shipping, if both have labels."""
        nets = [amount_of(each) for each in self._labelled(NET) if each.rank is Rank.SURE]
        totals = [amount_of(each) for each in self._labelled(TOTAL)]
        if not (nets and totals):
            return True
        discounts = [Decimal(), *(abs(amount_of(each)) for each in self._labelled("discount"))]
        charges = [Decimal(), *map(amount_of, self._labelled("shipping"))]
        for net, total, discount, charge in itertools.product(nets, totals, discounts, charges):
            missing = total - (net - discount + charge)
            is_included = not missing
            if is_included or abs(missing - amount_of(tax)) <= ROUNDING:
                return True
        return False

    def _totals(self, labelled: list[Candidate]) -> list[Candidate]:
        """Without sums, the amount that is due may be the total, unless a payment explains the gap."""
        if self._summed:
            return [self._with_late_charge(self._summed[TOTAL]), *labelled]
        has_payment = any(map(amount_of, self._labelled("paid")))
        candidates = list(labelled)
        for due in filter(amount_of, self._labelled(AMOUNT_DUE)):
            is_guess = self._is_rest_of(labelled, due) if labelled else has_payment
            candidates.append(_as_guess(due) if is_guess else replace(due, rank=Rank.LOOSE))
        return candidates

    def _is_rest_of(self, totals: Sequence[Candidate], due: Candidate) -> bool:
        printed = {abs(amount_of(Candidate(each))) for each in self._survey.mentions(Kind.NUMBER)}
        return any(amount_of(total) - amount_of(due) in printed - {0} for total in totals[-MAX_AMOUNTS:])

    def _with_late_charge(self, total: Candidate) -> Candidate:
        """Gives a later total to which a printed charge, such as a tip, is added after the tax."""
        places = {phrase: place for place, phrase in enumerate(self._survey.text.phrases)}
        numbers = self._survey.mentions(Kind.NUMBER)
        start = places[total.mention.span.phrase]
        for later in reversed(self._labelled(TOTAL)):
            end = places[later.mention.span.phrase]
            between = [each.value for each in numbers if start < places[each.span.phrase] < end]
            charge = amount_of(later) - amount_of(total)
            if later.rank > Rank.HINT and charge > 0 and charge in between:
                return replace(later, evidence=(*later.evidence, Evidence.SUM))
        return total


def _as_guess(candidate: Candidate) -> Candidate:
    return replace(candidate, evidence=())
