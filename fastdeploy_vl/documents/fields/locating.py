"""Finds a model's answer in the document. The answer only points: the value is taken from the text."""

import re
from decimal import Decimal
from typing import NamedTuple

from rapidfuzz import fuzz, process

from fastdeploy_vl.documents.fields.candidate import key_of_value
from fastdeploy_vl.documents.fields.keys import find_key, key_of
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.numbers import as_decimal
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.text import Phrase, Span, bare_span
from fastdeploy_vl.documents.fields.values import WORDED_KINDS, mentions_in
from fastdeploy_vl.documents.fields.vocabulary import Kind

_MIN_SIMILARITY = 88  # A name that shares this percentage of its letters with a line is that line, misspelt.
_MIN_FUZZY_LENGTH = 8
_MAX_LINES = 12  # An answer may run over this many lines of a block.
_NOTHING = re.compile(
    r"none|null|na|unknown|noanswer|unanswerable|not(?:given|specified|provided|available)|"
)
_SHAPED_KINDS = (Kind.NUMBER, Kind.PERCENTAGE, Kind.DATE, Kind.CURRENCY, Kind.IBAN, Kind.EMAIL)


class Answer(NamedTuple):
    """A model's value for a field, with its places in the document."""

    value: object
    mentions: list[Mention]  # The document has it at these places, or at none.

    @property
    def key(self) -> object:
        return key_of_value(self.mentions[0].value if self.mentions else self.value)


def located(given: object, kind: Kind, survey: Survey) -> Answer | None:
    """Gives None for an answer that says "none", or that is not of the field's kind."""
    if isinstance(given, bool) or not isinstance(given, str | int | float | Decimal):
        return None
    if not isinstance(given, str) and kind in (Kind.NUMBER, Kind.PERCENTAGE):
        return _by_value(as_decimal(given), kind, survey)
    text = " ".join(str(given).split()).strip('"')
    if _NOTHING.fullmatch(key_of(text)) and kind is not Kind.CURRENCY:
        return None

    if kind in _SHAPED_KINDS:
        values = {mention.value for mention in mentions_in(bare_span(text), kind, survey.conventions)}
        return _by_value(values.pop(), kind, survey) if len(values) == 1 else None
    if kind not in WORDED_KINDS and not any(map(str.isdigit, text)):
        return None
    if kind is Kind.NAME and not any(map(str.isalpha, text)):
        return None
    return Answer(text, _by_words(text, survey))


def _by_value(value: object, kind: Kind, survey: Survey) -> Answer:
    """A number is found by the 16 digits or so that a float has, whatever its sign."""

    def is_same(mention: Mention) -> bool:
        if isinstance(value, Decimal) and isinstance(mention.value, Decimal):
            return abs(float(value)) == abs(float(mention.value))
        return key_of_value(mention.value) == key_of_value(value)

    mentions = filter(is_same, survey.mentions(kind))
    return Answer(value, sorted(mentions, key=lambda mention: mention.value != value))


def _by_words(text: str, survey: Survey) -> list[Mention]:
    key = key_of(text)
    phrases = survey.text.phrases
    mentions = []
    for phrase in phrases:
        if place := find_key(key, phrase.text):
            span = _with_last_sign(Span(phrase, *place), text)
            mentions.append(Mention(span.text, span))
    mentions = mentions or [each for phrase in phrases if (each := _over_lines(text, phrase, survey))]
    if mentions or len(key) < _MIN_FUZZY_LENGTH or any(map(str.isdigit, text)):
        return mentions

    keys = [key_of(phrase.text) for phrase in phrases]
    nearest = process.extractOne(key, keys, scorer=fuzz.ratio, score_cutoff=_MIN_SIMILARITY)
    return [Mention(phrases[nearest[2]].text, phrases[nearest[2]].whole)] if nearest else []


def _with_last_sign(span: Span, answer: str) -> Span:
    """Keeps a closing bracket, and the full stop of "Co.", but not the one that ends an answer."""
    following = span.phrase.text[span.end : span.end + 1]
    is_abbreviation = following == "." and span.end + 1 == len(span.phrase.text) and span.start == 0
    if following and answer.endswith(following) and (following != "." or is_abbreviation):
        return Span(span.phrase, span.start, span.end + 1)
    return span


def _over_lines(text: str, phrase: Phrase, survey: Survey) -> Mention | None:
    """Finds a text that begins in a phrase, and goes on in the lines under it."""
    key = key_of(text)
    for token in phrase.tokens:
        span = phrase.whole.part(token.start)
        joined = key_of(span.text)
        if not (joined and key.startswith(joined)):
            continue
        lower: Phrase | None = phrase
        for _ in range(_MAX_LINES):
            lower = survey.text.below(lower.whole) if lower else None
            joined += key_of(lower.text) if lower else ""
            if joined.startswith(key):
                return Mention(text, span)
    return None
