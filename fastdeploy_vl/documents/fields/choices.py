"""Decides a field whose value is one of a few: a boolean, or a member of an `enum`."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastdeploy_vl.documents.fields.candidate import Candidate, Evidence
from fastdeploy_vl.documents.fields.keys import find_key, key_of
from fastdeploy_vl.documents.fields.meaning import Meaning
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.ranking import UNCONFIRMED
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.text import Source, Span
from fastdeploy_vl.documents.fields.verdict import Verdict
from fastdeploy_vl.documents.fields.vocabulary import Kind, Rank, vocabulary

_NEGATION_REACH = 3  # A negation stands within this many words of what it denies, as in "not yet fully paid".


def choice_verdict(meaning: Meaning, given: Sequence[Any], survey: Survey) -> Verdict:
    """`given` are the model's answers that the schema allows. One part of the text can make a thing true."""
    if "const" in meaning.field.rules:
        return Verdict(meaning.field.rules["const"])
    options = _options_of(meaning)
    labelled = list(_labelled(meaning, options, survey))
    if len({repr(verdict.value) for verdict in labelled}) == 1:
        return labelled[0]

    answer = next(iter(sorted(given, key=lambda value: value is False)), None)
    if answer is None:
        return Verdict(None)
    printed = _printed_options(options, survey) if isinstance(answer, str) else {}
    if list(printed) == [key_of(str(answer))]:
        return _verdict_on(answer, Candidate(printed[key_of(answer)], (Evidence.ONLY_CANDIDATE,)))
    return Verdict(answer, flag=UNCONFIRMED)


def _options_of(meaning: Meaning) -> dict[str, Any]:
    """Gives each choice by the key of its words."""
    if "enum" in meaning.field.rules:
        return {key_of(str(option)): option for option in meaning.field.rules["enum"] if option is not None}
    if meaning.field.types == ["boolean"]:
        words = vocabulary().words
        return dict.fromkeys(words["yes"], True) | dict.fromkeys(words["no"], False)
    return {}


def _labelled(meaning: Meaning, options: dict[str, Any], survey: Survey) -> Iterator[Verdict]:
    for label, rank, slot in survey.labelled(meaning.concepts, Kind.TEXT):
        key = key_of(slot.mention.span.text)
        if rank > Rank.HINT and key in options:
            yield _verdict_on(options[key], Candidate(slot.mention, (Evidence.LABEL,), rank, label.span.text))


def _printed_options(options: dict[str, Any], survey: Survey) -> dict[str, Mention]:
    printed: dict[str, Mention] = {}
    for phrase in survey.text.phrases:
        for key in options:
            place = find_key(key, phrase.text)
            if place and not _is_negated(phrase.text[: place[0]]):
                printed.setdefault(key, Mention(key, Span(phrase, *place)))
    return printed


def _is_negated(before: str) -> bool:
    words = map(key_of, before.split()[-_NEGATION_REACH:])
    return not vocabulary().words["negations"].isdisjoint(words)


def _verdict_on(value: Any, candidate: Candidate) -> Verdict:
    phrase = candidate.mention.span.phrase
    flag = "the model read it from a scan" if phrase.source is Source.TRANSCRIPT else phrase.doubt
    return Verdict(value, candidate, flag)
