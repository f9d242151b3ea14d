"""Finds the labels in a document's phrases: those that we know, and any other words before a colon."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fastdeploy_vl.documents.fields.keys import is_unspaced, is_word_edge, key_of, keyed
from fastdeploy_vl.documents.fields.meaning import Meaning
from fastdeploy_vl.documents.fields.text import Phrase, Span
from fastdeploy_vl.documents.fields.values import WORDED_KINDS, is_filler
from fastdeploy_vl.documents.fields.vocabulary import LANGUAGES, Kind, Lexicon, Meanings, Rank, vocabulary

BARE_NUMBER = "bare_number"  # "No." labels the document only where nothing stands before it.
OTHER_DOCUMENT = "other_document"  # "Original invoice date" has this concept.

_MIN_SENTENCE_WORDS = 2  # After this many words in lower case, a label stands within a sentence.
_MAX_KEY_LENGTH = 50  # No label has more letters.
_MAX_LEAD_LENGTH = 40  # A value, or a colon, comes within this many characters of its label.
_MAX_UNKNOWN_WORDS = 4
_MAX_PLAIN_LENGTH = 10  # A longer word is a compound, which is seldom anything but a label.
_MAX_PLAIN_IDEOGRAPHS = 2
_MAX_DIVIDED_LENGTH = 3  # A label this short is one word. "U N" and "d'e" are not "un" and "de".

_COLON = re.compile(r"[:\uff1a](?!//|\d\d\b(?![.,/-]))")
_BREAK = re.compile(r"[:\uff1a,;|·•]")  # No label runs on over one of these.
_VALUE_START = re.compile(r"[A-Z]{0,4}[ -]?[^\s]*\d|[^\W\d_]{3,9}\.? \d")
_WORD_START = re.compile(r"(?<!\S)\S|(?<=[#.\uff09)])\S|\d")
_UNKNOWN_LABEL = re.compile(r"[^\W\d][^\d:\uff1a,;|·•]*$")


@dataclass(frozen=True, eq=False)
class Label:
    """Words that say what a value is."""

    span: Span
    key: str
    ranks: Mapping[str, Rank]  # These are the concepts that it may mean. An unknown label has none.
    rest: Span  # This follows it in its phrase, up to the next label.
    has_colon: bool

    @property
    def ends_phrase(self) -> bool:
        return self.rest.end == len(self.span.phrase.text)

    def rank_for(self, concepts: Iterable[str]) -> Rank | None:
        return max((self.ranks[concept] for concept in concepts if concept in self.ranks), default=None)


def with_own_labels(lexicon: Lexicon, meanings: Iterable[Meaning]) -> Meanings:
    """Adds the fields' own labels to the vocabulary's."""
    joined = dict(lexicon.meanings)
    for meaning in meanings:
        for key, rank in meaning.own_labels.items():
            joined[key] = {**joined.get(key, {}), meaning.own_concept: rank}
    return joined


def known_spans(phrase: Phrase, meanings: Meanings) -> Iterator[tuple[Span, str]]:
    """Yields each longest run of whole words that is a known label, with its key."""
    text = phrase.text
    whole, offsets = keyed(text)
    index = 0
    while index < len(whole):
        start = offsets[index]
        is_start = is_word_edge(text, start) and (index == 0 or offsets[index - 1] < start)
        if not is_start:
            index += 1
            continue
        for length in range(min(_MAX_KEY_LENGTH, len(whole) - index), 0, -1):
            key = whole[index : index + length]
            if key not in meanings:
                continue
            span = Span(phrase, start, offsets[index + length - 1] + 1)
            if _is_whole(span, key):
                yield span, key
                index += length - 1
                break
        index += 1


def labels_in(phrase: Phrase, meanings: Meanings, kinds: Mapping[str, Kind]) -> list[Label]:
    """Gives a phrase's labels from left to right. `kinds` has each concept's kind of value."""
    labels: list[Label] = []
    for span, key in known_spans(phrase, meanings):
        # The words of an aside belong to the label before it, as in "Total (of 3 pages):".
        if labels and span.start < labels[-1].rest.start:
            continue
        label = _as_label(span, key, meanings[key], kinds)
        if label:
            labels.append(label)
    labels = sorted([*labels, *_unknown_labels(phrase, labels)], key=lambda label: label.span.start)

    ends = [label.span.start for label in labels[1:]] + [len(phrase.text)]
    return [
        replace(label, rest=Span(phrase, min(label.rest.start, end), end))
        for label, end in zip(labels, ends, strict=False)
    ]


def language_of(labels: Sequence[Label]) -> str:
    """Gives the language that has most of the labels. One that several languages share counts for less."""
    votes = Counter(dict.fromkeys(LANGUAGES, 0.0))
    for key in {label.key for label in labels}:
        languages = vocabulary().labels.languages.get(key, ())
        votes.update({language: 1 / len(languages) for language in languages})
    return max(LANGUAGES, key=lambda language: votes[language])


def _is_whole(span: Span, key: str) -> bool:
    text = span.phrase.text
    is_before_digit = text[span.end : span.end + 1].isdigit() and not span.text[-1].isalpha()
    is_divided = len(key) <= _MAX_DIVIDED_LENGTH and key.isascii() and bool(re.search(r"\w[ ']\w", span.text))
    return (is_word_edge(text, span.end) or is_before_digit) and not (_BREAK.search(span.text) or is_divided)


def _as_label(span: Span, key: str, ranks: Mapping[str, Rank], kinds: Mapping[str, Kind]) -> Label | None:
    """Tells a label from the same words within a name or a sentence, by what stands around them."""
    before = span.phrase.text[: span.start].rstrip()
    rest = Span(span.phrase, span.end, len(span.phrase.text))
    colon = _COLON.search(rest.text, 0, _MAX_LEAD_LENGTH)
    has_colon = bool(colon and is_filler(rest.text[: colon.start()]))
    if colon and has_colon:
        rest = rest.part(colon.end())
    elif re.match(r"[-/_@]\w", rest.text) or before.endswith(("@", "_")):
        return None  # It is a part of a code or an address, as in "PO-88".

    if re.search(r"[^\W\d]-$", before):
        return None  # It ends a compound, as in "Lieferschein-Datum".

    if key_of(before.rpartition(" ")[2]) in vocabulary().words["other_document"]:
        return Label(span, key, {OTHER_DOCUMENT: Rank.SURE}, rest, has_colon) if has_colon else None

    is_first = not any(character.isalnum() for character in before)
    max_length = _MAX_PLAIN_IDEOGRAPHS if is_unspaced(span.text[0]) else _MAX_PLAIN_LENGTH
    is_plain_word = span.text.isalpha() and len(key) <= max_length
    if not (has_colon or (is_first and is_filler(rest.text))):
        # Without a colon, a label of words must begin its phrase, and a label of figures must lead to some.
        of_words = {concept for concept in ranks if kinds.get(concept) in WORDED_KINDS}
        possible = of_words if is_first and not is_plain_word and rest.text.lstrip()[0].isupper() else set()
        if _leads_to_value(rest.text):
            possible |= ranks.keys() - of_words
        ranks = {concept: rank for concept, rank in ranks.items() if concept in possible}
    is_in_sentence = sum(word.islower() for word in before.split()) >= _MIN_SENTENCE_WORDS
    if before[-1:].isalpha() or (is_in_sentence and not has_colon):
        # Other words may change its meaning, as in "Expected invoice date".
        weaker = Rank.HINT if is_plain_word else Rank.LOOSE
        ranks = {concept: weaker if rank is Rank.SURE else Rank.HINT for concept, rank in ranks.items()}
    if not is_first:
        ranks = {concept: rank for concept, rank in ranks.items() if concept != BARE_NUMBER}
    return Label(span, key, ranks, rest, has_colon) if ranks else None


def _leads_to_value(text: str) -> bool:
    """Tells whether something with a digit comes next, after a few words such as "is" or "on"."""
    for word in _WORD_START.finditer(text, 0, _MAX_LEAD_LENGTH):
        if not is_filler(text[: word.start()]):
            return False
        if _VALUE_START.match(text, word.start()):
            return True
    return False


def _unknown_labels(phrase: Phrase, known: Sequence[Label]) -> Iterator[Label]:
    """Yields the words before each other colon. Within a phrase, only the last word surely belongs to it."""
    position = 0
    for colon in _COLON.finditer(phrase.text):
        words = _UNKNOWN_LABEL.search(
            phrase.text, max(position, colon.start() - _MAX_KEY_LENGTH), colon.start()
        )
        position = colon.end()
        if not words or any(label.span.start < colon.end() <= label.rest.start for label in known):
            continue
        start = words.start()
        if start > 0 or len(words[0].split()) > _MAX_UNKNOWN_WORDS:
            start = colon.start() - len(words[0].rstrip().rpartition(" ")[2]) - words[0].endswith(" ")
        rest = Span(phrase, colon.end(), len(phrase.text))
        yield Label(Span(phrase, start, colon.start()), "", {}, rest, has_colon=True)
