"""Judges whether a field that has no value is really absent from the document."""

from collections import Counter
from collections.abc import Iterator, Sequence

from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.fields.keys import find_key
from fastdeploy_vl.documents.fields.labels import Label, known_spans
from fastdeploy_vl.documents.fields.locating import Answer
from fastdeploy_vl.documents.fields.meaning import PARTIES, Meaning
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.text import Source, Span
from fastdeploy_vl.documents.fields.vocabulary import Kind, Rank, vocabulary

_USUAL_CONCEPTS = (*PARTIES, "total", "invoice_number", "invoice_date")  # These are hardly ever absent.
_MIN_KNOWN_LABELS = 2  # With fewer, the document may be in a language that the vocabulary lacks.


def doubt_about_absence(meaning: Meaning, survey: Survey, answers: Sequence[Answer]) -> str:
    """Says why the document may have a value after all, or gives an empty string."""
    sources = {phrase.source for phrase in survey.text.phrases}
    if Source.TRANSCRIPT in sources:
        return "none was found, but the model may have skipped it on a scan"
    if answers and Source.READING in sources and not answers[0].mentions:
        return f"the model gave {brief(answers[0].value)}, which is not in the text that it read"

    for label in survey.labels:
        if _is_unanswered(label, meaning, survey):
            return f"no value was found at the label {brief(label.span.text)}"
    if (
        sum(bool(label.ranks) for label in survey.labels) < _MIN_KNOWN_LABELS
        or meaning.concept in _USUAL_CONCEPTS
    ):
        return "none was found, but it may have no label that is known"
    if meaning.concept is None:
        return _doubt_about_unknown_field(meaning, survey, answers)

    if meaning.kind is Kind.DATE:
        labelled = {each.value for each in survey.mentions(Kind.DATE) if _has_known_label(each.span, survey)}
        for mention in survey.mentions(Kind.DATE):
            if mention.value not in labelled and mention.span.phrase not in survey.in_tables:
                return f"none was found, but nothing says what {brief(mention.span.text)} is"
    if meaning.kind is Kind.TAX_ID and (span := next(_possible_tax_ids(survey), None)):
        return f"none was found, but page {span.phrase.page} has {brief(span.text)}"
    if meaning.concept == "po_number":
        for label, _, slot in survey.labelled(["reference"], Kind.CODE):
            return f"none was found, but {brief(label.span.text)} is {brief(slot.mention.span.text)}"
    return ""


def answers_beyond_transcript(meaning: Meaning, answers: Sequence[Answer]) -> list[Answer]:
    """Gives the answers that a scan may print, although its transcript lacks them.

    A model that is asked for an absent value invents one, but seldom the same one twice.
    """
    unprinted = [answer for answer in answers if not answer.mentions]
    if meaning.concept in _USUAL_CONCEPTS:
        return unprinted
    counts = Counter(answer.key for answer in unprinted)
    return [answer for answer in unprinted if counts[answer.key] > 1]


def _possible_tax_ids(survey: Survey) -> Iterator[Span]:
    """Each country has its own name for a tax id, so a long number at an unknown label may be one."""
    for label in survey.labels:
        if not label.ranks and survey.slots.values_of(label, Kind.TAX_ID):
            yield label.span
    for phrase in survey.text.phrases:
        for span, key in known_spans(phrase, vocabulary().labels.meanings):
            if "tax_id" in vocabulary().labels.meanings[key] and not survey.owners_of(span):
                yield span


def _has_known_label(span: Span, survey: Survey) -> bool:
    return any(label.ranks for label in survey.owners_of(span))


def _is_unanswered(label: Label, meaning: Meaning, survey: Survey) -> bool:
    rank = label.rank_for(meaning.concepts)
    if rank is None or (rank < Rank.SURE and not label.has_colon):
        return False
    return not survey.slots.values_of(label, meaning.kind)


def _doubt_about_unknown_field(meaning: Meaning, survey: Survey, answers: Sequence[Answer]) -> str:
    """Only some labels are known for a field that the vocabulary lacks."""
    for answer in answers:
        if answer.mentions:
            return f"the model gave {brief(answer.mentions[0].span.text)}, which has another label"
    for phrase in survey.text.phrases:
        if any(find_key(key, phrase.text) for key in meaning.own_labels):
            return f"none was found, but page {phrase.page} mentions it"
    return ""
