"""Gathers the candidates that the document itself offers for a field.

Labels give most of them. A candidate with `evidence=()` is only a guess.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fastdeploy_vl.documents.fields.amounts import Amounts
from fastdeploy_vl.documents.fields.candidate import Candidate, Evidence
from fastdeploy_vl.documents.fields.dates import dates_in
from fastdeploy_vl.documents.fields.keys import find_key
from fastdeploy_vl.documents.fields.labels import BARE_NUMBER, OTHER_DOCUMENT
from fastdeploy_vl.documents.fields.meaning import CUSTOMER, PARTIES, VENDOR, Meaning
from fastdeploy_vl.documents.fields.parties import Parties
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.text import Span
from fastdeploy_vl.documents.fields.values import is_filler
from fastdeploy_vl.documents.fields.vocabulary import Kind, Rank, vocabulary

_INVOICE_NUMBER = "invoice_number"
_INVOICE_DATE = "invoice_date"
_OTHER_DATES = ("period", "discount", OTHER_DOCUMENT)  # A date after one of these labels is that label's own.
# A value of these kinds shows what it is, with or without a label.
_PLAIN_KINDS = (Kind.CURRENCY, Kind.IBAN, Kind.TAX_ID, Kind.EMAIL)


class Gathering:
    """Finds a field's candidates at its labels, and wherever else its concept's value may stand."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey

    @functools.cached_property
    def parties(self) -> Parties:
        return Parties(self.survey)

    @functools.cached_property
    def _amounts(self) -> Amounts:
        return Amounts(self.survey)

    def candidates(self, meaning: Meaning) -> list[Candidate]:
        if meaning.concept in PARTIES:
            labelled = self._labelled([meaning.own_concept], meaning.kind)
            return labelled + self.parties.candidates(meaning.concept)
        candidates = self._labelled(meaning.concepts, meaning.kind)
        if meaning.concept == _INVOICE_NUMBER:
            references = self._labelled(["reference"], meaning.kind)
            guesses = [replace(each, evidence=()) for each in references]
            return candidates + self._bare_numbers(meaning.kind) + guesses
        if meaning.kind is Kind.NUMBER:
            return self._amounts.candidates(meaning, candidates)
        if meaning.kind is Kind.DATE:
            if meaning.concept == _INVOICE_DATE and self._names_several_invoices():
                # "Invoice date" may be that of the invoice which a credit note corrects.
                candidates = [replace(each, rank=min(each.rank, Rank.LOOSE)) for each in candidates]
            return [*candidates, *self._unlabelled_dates(meaning)]
        if meaning.kind in _PLAIN_KINDS:
            candidates += self._unlabelled(meaning, candidates)
        return self._of_party(meaning, candidates) if meaning.party else candidates

    def _labelled(self, concepts: Sequence[str], kind: Kind) -> list[Candidate]:
        candidates = []
        for label, rank, slot in self.survey.labelled(concepts, kind):
            evidence = [Evidence.LABEL]
            if slot.mention.has_check_digit:
                evidence.append(Evidence.CHECK_DIGIT)
            # A title such as "Invoice" has all sorts of things beside and under it.
            phrase = slot.mention.span.phrase
            has_colon = label.has_colon or phrase.text.startswith(":")
            is_apart = phrase is not label.span.phrase and not has_colon
            is_title = kind is Kind.CODE and rank is Rank.LOOSE and is_apart
            own_rank = Rank.HINT if is_title else rank
            candidates.append(
                Candidate(slot.mention, tuple(evidence), own_rank, label.span.text, slot.is_below)
            )
        return candidates

    def _names_several_invoices(self) -> bool:
        numbers = self._labelled([_INVOICE_NUMBER], Kind.CODE)
        refers_back = any(OTHER_DOCUMENT in label.ranks for label in self.survey.labels)
        return refers_back or len({each.key for each in numbers if each.rank is Rank.SURE}) > 1

    def _bare_numbers(self, kind: Kind) -> list[Candidate]:
        """Gives the values labelled just "No.", except a party's own under a heading such as "Seller"."""
        headings = [each for each in self.survey.labels if each.rank_for(PARTIES) is not None]
        under_headings = {self.survey.text.below(heading.span) for heading in headings}
        return [
            Candidate(slot.mention, (Evidence.LABEL,), rank, label.span.text, is_below=True)
            for label, rank, slot in self.survey.labelled([BARE_NUMBER], kind)
            if label.span.phrase not in under_headings
        ]

    def _unlabelled_dates(self, meaning: Meaning) -> Iterator[Candidate]:
        """Yields the dates that have no date label, but whose sentence or place suggests the concept."""
        survey = self.survey
        if meaning.concept == _INVOICE_DATE:
            yield from self._dates_after_number()
        context = vocabulary().contexts.get(meaning.concept or "", frozenset())
        dates = [each for each in survey.mentions(Kind.DATE) if not self._has_date_label(each.span)]
        for mention in dates:
            sentence = mention.span.phrase.text
            places = filter(None, (find_key(word, sentence) for word in sorted(context)))
            if place := next(places, None):
                yield Candidate(mention, (Evidence.LABEL,), Rank.LOOSE, sentence[slice(*place)])

        free = [
            each
            for each in dates
            if not (survey.is_anothers(each.span, meaning.concepts) or survey.has_unknown_label(each.span))
        ]
        if meaning.concept == _INVOICE_DATE:
            due_words = vocabulary().contexts["due_date"]
            free = [
                each for each in free if not any(find_key(word, each.span.phrase.text) for word in due_words)
            ]
            is_only = len({mention.value for mention in free}) == 1
            evidence = (Evidence.ONLY_CANDIDATE,) if is_only else ()
            yield from (Candidate(mention, evidence, Rank.LOOSE, is_below=True) for mention in free)
            yield from (Candidate(mention) for mention in dates if survey.has_unknown_label(mention.span))

    def _dates_after_number(self) -> Iterator[Candidate]:
        """Yields the date of "Invoice 12 of 3 May 2031"."""
        for label, _, slot in self.survey.labelled([_INVOICE_NUMBER], Kind.CODE):
            number = slot.mention.span
            after = Span(number.phrase, number.end, len(number.phrase.text))
            for mention in dates_in(after, self.survey.conventions)[:1]:
                if is_filler(number.phrase.text[number.end : mention.span.start]):
                    yield Candidate(mention, (Evidence.LABEL,), Rank.LOOSE, label.span.text)

    def _has_date_label(self, span: Span) -> bool:
        kinds = vocabulary().kinds
        ranks = [pair for label in self.survey.owners_of(span) for pair in label.ranks.items()]
        concepts = [concept for concept, rank in ranks if rank > Rank.HINT]
        is_dated = any(kinds.get(concept) is Kind.DATE or concept in _OTHER_DATES for concept in concepts)
        return is_dated or span.phrase in self.survey.in_tables

    def _unlabelled(self, meaning: Meaning, labelled: Sequence[Candidate]) -> list[Candidate]:
        """Gives the values of the field's kind, such as IBANs, that are not among the `labelled` ones."""
        spans = {candidate.mention.span for candidate in labelled}
        mentions = [each for each in self.survey.mentions(meaning.kind) if each.span not in spans]
        # Mentions without a doubt go first: "CAD" tells which currency a "$" stands for.
        mentions = [each for each in mentions if not each.doubt] or mentions
        candidates = []
        for mention in mentions:
            evidence = Evidence.CHECK_DIGIT if mention.has_check_digit else Evidence.ONLY_CANDIDATE
            candidates.append(Candidate(mention, (evidence,)))
        return candidates

    def _of_party(self, meaning: Meaning, candidates: list[Candidate]) -> list[Candidate]:
        """Keeps what may be the party's. It is confirmed only where its place shows whose it is."""
        of_customer = self._labelled(["customer_tax_id"], meaning.kind) if meaning.kind is Kind.TAX_ID else []
        roles = {each.key: CUSTOMER for each in of_customer}
        for candidate in candidates:
            role = self._role_of(meaning, candidate)
            if role:
                roles.setdefault(candidate.key, role)

        kept = []
        for candidate in [*of_customer, *candidates]:
            role = roles.get(candidate.key)
            if role is None and meaning.party == VENDOR and self._is_vendors_by_default(meaning, roles):
                role = VENDOR
            if role == meaning.party:
                kept.append(candidate)
            elif role is None:
                kept.append(replace(candidate, evidence=()))
        return kept

    def _is_vendors_by_default(self, meaning: Meaning, roles: Mapping[object, str]) -> bool:
        """Tells whether a value of unknown owner is the vendor's. `roles` has the known values' parties.

        A vendor must print its tax id and its account, so these are its own if not the customer's.
        """
        is_customer_known = any(each.evidence for each in self.parties.candidates(CUSTOMER))
        is_printed_by_vendor = meaning.kind in (Kind.TAX_ID, Kind.IBAN) and is_customer_known
        return VENDOR not in roles.values() and (is_printed_by_vendor or CUSTOMER in roles.values())

    def _role_of(self, meaning: Meaning, candidate: Candidate) -> str | None:
        """Gives the party whose value a candidate is, by its label or its place, or None if unknown."""
        span = candidate.mention.span
        if any(meaning.own_concept in label.ranks for label in self.survey.owners_of(span)):
            return meaning.party
        return self.parties.role_of(span) or (VENDOR if self.parties.is_in_footer(span) else None)
