"""Chooses a field's value among the document's candidates and the model's answers, and flags it.

A candidate is confirmed if it has evidence, such as a label or a sum. The strongest confirmed one usually
wins. Without any, the value is a flagged guess. A flag is a sentence that says why a value may be wrong.
"""

from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.fields import names
from fastdeploy_vl.documents.fields.candidate import Candidate, Evidence
from fastdeploy_vl.documents.fields.dates import dates_in
from fastdeploy_vl.documents.fields.gathering import Gathering
from fastdeploy_vl.documents.fields.keys import key_of
from fastdeploy_vl.documents.fields.locating import Answer
from fastdeploy_vl.documents.fields.meaning import PARTIES, Meaning
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.schema import Schema
from fastdeploy_vl.documents.fields.text import Source, Span
from fastdeploy_vl.documents.fields.verdict import NOT_IN_TEXT, Verdict, json_value, value_for
from fastdeploy_vl.documents.fields.vocabulary import Kind, Rank

UNCONFIRMED = "nothing in the document confirms it"
_PROOFS = {Evidence.SUM, Evidence.CHECK_DIGIT}  # A misread value would hardly pass these.


class Ranking:
    """The candidates of one field."""

    def __init__(self, schema: Schema, meaning: Meaning, gathering: Gathering) -> None:
        self._schema = schema
        self._meaning = meaning
        self._gathering = gathering
        self._survey = gathering.survey
        self._candidates = [each for each in gathering.candidates(meaning) if self._fits(each.mention)]

    def verdict(self, answers: Sequence[Answer]) -> Verdict:
        """Chooses the field's value, and flags it if it is in doubt.

        The value is None if nothing was found. The caller judges whether the document really lacks it.
        """
        answered = {answer.key for answer in answers}
        confirmed = [
            each
            for each in self._candidates
            if each.evidence
            and (each.rank > Rank.HINT or each.key in answered or Evidence.SUM in each.evidence)
        ]
        if confirmed:
            verdict = self._among_confirmed(confirmed, answers)
            return self._as_described(verdict, answers) if self._meaning.is_qualified else verdict

        guesses = [each for each in self._candidates if each.key in answered]
        guesses += map(Candidate, self._free_mentions(answers))
        guesses += self._candidates
        if guesses:
            return self._verdict_on(replace(guesses[0], evidence=()), UNCONFIRMED)
        if not self._meaning.field.may_lack:
            return self.last_resort(answers)
        if self._meaning.concept is None:
            # Such a field may ask for a part of another label's value, or for what no page prints.
            return self.last_resort(answers)
        return Verdict(None)

    def last_resort(self, answers: Sequence[Answer]) -> Verdict:
        """Gives any answer that the schema allows, for a field that must have a value."""
        for mention in (each for answer in answers for each in answer.mentions if self._fits(each)):
            return self._verdict_on(Candidate(mention), "in the document, it seems to be something else")
        field = self._meaning.field
        values = [json_value(field, answer.value) for answer in answers]
        allowed = [value for value in values if value is not None and self._schema.allows(field.rules, value)]
        return Verdict(allowed[0], flag=NOT_IN_TEXT) if allowed else Verdict(None)

    def _as_described(self, verdict: Verdict, answers: Sequence[Answer]) -> Verdict:
        """Revises the verdict on a field whose description qualifies its name ("not the invoice date").

        Only the model understands a description, so no label overrules an answer that is printed.
        """
        assert verdict.candidate
        if any(answer.key == verdict.candidate.key for answer in answers):
            return verdict
        flag = f"the field's name points to {brief(verdict.candidate.mention.span.text)} instead"
        mentions = [each for answer in answers for each in answer.mentions if self._fits(each)]
        if mentions:
            return self._verdict_on(Candidate(mentions[0]), flag)
        return replace(
            verdict, flag=verdict.flag or "only the field's name points to it, and not its description"
        )

    def _among_confirmed(self, confirmed: Sequence[Candidate], answers: Sequence[Answer]) -> Verdict:
        """Takes the strongest candidate, unless it is unproved and the model found a rival in the text."""
        strength = max(candidate.strength for candidate in confirmed)
        best = [candidate for candidate in confirmed if candidate.strength == strength]
        if self._meaning.kind is Kind.NUMBER:
            best.reverse()  # The final sums come last.
        answered = {answer.key for answer in answers}
        chosen = min(best, key=lambda each: (each.key not in answered, bool(each.mention.doubt)))
        others = [each for each in best if each.key != chosen.key]
        if others:
            return self._verdict_on(chosen, f"the document also gives {brief(others[0].mention.span.text)}")
        if not _PROOFS.isdisjoint(chosen.evidence):
            return self._verdict_on(chosen)

        if chosen.key not in answered:
            for mention in self._free_mentions(answers):
                if self._extends(mention, chosen):
                    return self._verdict_on(replace(chosen, mention=mention))
                # A sure label beats an answer that stands at a label of unknown meaning.
                is_outranked = chosen.rank is Rank.SURE and self._survey.has_unknown_label(mention.span)
                if not (is_outranked or self._is_part_of(mention, chosen)):
                    # A label overrules the model only if its value is not printed, or is another label's.
                    flag = f"the document points to {brief(chosen.mention.span.text)} instead"
                    return self._verdict_on(Candidate(mention), flag)
        return self._verdict_on(chosen, self._doubt_about(chosen, answers))

    def _doubt_about(self, chosen: Candidate, answers: Sequence[Answer]) -> str:
        """Gives the flag for a candidate that has no rival, or an empty string if it needs none."""
        agreeing = [answer for answer in answers if answer.key == chosen.key]
        span = chosen.mention.span
        if span.phrase.is_models_prose:
            return "it stands in a sentence that the model wrote about a scan"
        # A chat model's transcript is trusted only if there are at least two answers, and all agree with it.
        if span.phrase.source is Source.TRANSCRIPT and not (agreeing and len(agreeing) == len(answers) > 1):
            return "the model read it from a scan, and did not give it twice more"
        is_free_text = self._meaning.kind is Kind.TEXT and self._meaning.concept is None
        parts = [each for answer in answers for each in answer.mentions if each.span.overlaps(span)]
        if is_free_text and parts and not agreeing:
            return f"the model gave only {brief(parts[0].span.text)}"
        if self._meaning.kind is Kind.DATE and (other := self._later_date_in_line(span)):
            return f"its line goes on to {brief(other.span.text)}"
        if self._meaning.kind is Kind.TEXT and not agreeing and self._may_go_on(span):
            return "it may go on in the next line"
        return ""

    def _later_date_in_line(self, span: Span) -> Mention | None:
        """Gives a date that may have the same label, as in "Due 3 May with a discount, or else 24 May"."""
        rest = Span(span.phrase, span.end, len(span.phrase.text))
        for mention in dates_in(rest, self._survey.conventions):
            owners = self._survey.owners_of(mention.span)
            labels = [label for label in owners if label.span.start > span.start]
            if not any(label.has_colon or self._survey.slots.values_of(label, Kind.DATE) for label in labels):
                return mention
        return None

    def _may_go_on(self, span: Span) -> bool:
        """Tells whether words end their line, and the next line begins with no label or value of its own."""
        text = self._survey.text
        lower = next(text.block_under(span), None) or next(text.block_under(span.phrase.whole), None)
        is_last = not key_of(span.phrase.text[span.end :])
        return is_last and lower is not None and not self._survey.owners_of(lower.whole.part(0, 1))

    def _free_mentions(self, answers: Sequence[Answer]) -> list[Mention]:
        """Gives the places of the answers that belong to no other label, column or party."""
        free = []
        for answer in answers:
            mentions = [mention for mention in answer.mentions if self._fits(mention)]
            # A value that another label has stays that label's, wherever else it is printed.
            are_anothers = [self._is_anothers(mention) for mention in mentions]
            if mentions and not any(are_anothers):
                free.append(mentions[0])
        return free

    def _is_anothers(self, mention: Mention) -> bool:
        """Tells whether a mention belongs to another label, a table, an address or the other party."""
        meaning = self._meaning
        if meaning.kind is Kind.CURRENCY:
            return False
        is_name_or_code = meaning.kind in (Kind.NAME, Kind.CODE) and meaning.concept is not None
        if is_name_or_code and self._is_in_address(mention):
            return True
        own_party = meaning.concept if meaning.concept in PARTIES else meaning.party
        role = self._gathering.parties.role_of(mention.span) if meaning.concept else None
        return role not in (None, own_party) or self._survey.is_anothers(mention.span, meaning.concepts)

    def _is_in_address(self, mention: Mention) -> bool:
        """Tells whether a mention is a street or a postcode, and not the name before them."""
        span = mention.span
        sender = names.name_in_return_address(span.phrase.whole)
        if sender:
            return not sender.overlaps(span)
        return names.is_address_line(span.phrase.text) and not self._survey.owners_of(span)

    def _is_part_of(self, mention: Mention, chosen: Candidate) -> bool:
        """Tells whether an answer is a piece of what the label stands for, or has more of its block."""
        is_in_block = self._meaning.concept in PARTIES and self._gathering.parties.role_of(mention.span)
        is_within = isinstance(mention.value, str) and key_of(mention.value) in str(chosen.key)
        return bool(is_in_block) or is_within or mention.span.overlaps(chosen.mention.span)

    def _extends(self, mention: Mention, chosen: Candidate) -> bool:
        """Tells whether an answer has the labelled words, and those in which they go on."""
        goes_on = key_of(str(mention.value)).startswith(str(chosen.key))
        return self._meaning.kind is Kind.TEXT and goes_on and mention.span.overlaps(chosen.mention.span)

    def _fits(self, mention: Mention) -> bool:
        """Tells whether a mention has the field's type, and passes the schema's rules for it."""
        field = self._meaning.field
        value = value_for(field, mention)
        return value is not None and self._schema.allows(field.rules, value)

    def _verdict_on(self, candidate: Candidate, flag: str = "") -> Verdict:
        mention = candidate.mention
        is_proved = not _PROOFS.isdisjoint(candidate.evidence)
        flag = flag or mention.doubt or ("" if is_proved else mention.span.phrase.doubt)
        return Verdict(value_for(self._meaning.field, mention), candidate, flag)
