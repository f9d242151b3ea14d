"""All that a document's text shows by itself: its labels, its conventions and its tables of items."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fastdeploy_vl.documents.fields.conventions import conventions_of
from fastdeploy_vl.documents.fields.labels import Label, labels_in, language_of, with_own_labels
from fastdeploy_vl.documents.fields.meaning import Meaning
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.slots import Slot, Slots
from fastdeploy_vl.documents.fields.tables import tables_of
from fastdeploy_vl.documents.fields.text import Phrase, Span, Text
from fastdeploy_vl.documents.fields.values import mentions_in
from fastdeploy_vl.documents.fields.vocabulary import Kind, Rank, vocabulary

_MIN_HEADED_VALUES = 2


class Survey:
    """A document, surveyed for some fields, and for the fields of some lists' items."""

    def __init__(self, text: Text, meanings: Sequence[Meaning], columns: Sequence[Meaning]) -> None:
        self.text = text
        label_meanings = with_own_labels(vocabulary().labels, meanings)
        copied = [phrase for phrase in text.phrases if not phrase.is_models_prose]
        self._kinds = {**vocabulary().kinds, **{each.own_concept: each.kind for each in meanings}}
        labels = {phrase: labels_in(phrase, label_meanings, self._kinds) for phrase in copied}
        language = language_of([label for own in labels.values() for label in own])
        self.conventions = conventions_of((phrase.text for phrase in text.phrases), language)
        self.slots = Slots(text, labels, self.conventions)

        column_meanings = with_own_labels(vocabulary().columns, columns)
        own_concepts = {concept for meaning in columns for concept in meaning.concepts}
        self.tables = tables_of(text, column_meanings, own_concepts, self.slots.first_label_of)
        self.in_tables = {phrase for table in self.tables for phrase in table.phrases}
        # "Total" over a column of items says nothing of the document's total.
        self.labels = [
            label for phrase, own in labels.items() if phrase not in self.in_tables for label in own
        ]

        self._mentions: dict[Kind, list[Mention]] = {}

    def labelled(self, concepts: Iterable[str], kind: Kind) -> list[tuple[Label, Rank, Slot]]:
        """Gives each value that stands at a label of one of the concepts."""
        concepts = list(concepts)
        found = []
        for label in self.labels:
            rank = label.rank_for(concepts)
            if rank is None:
                continue
            for slot in self.slots.values_of(label, kind):
                if slot.mention.span.phrase not in self.in_tables:
                    found.append((label, Rank.HINT if slot.is_far else rank, slot))
        return found

    def mentions(self, kind: Kind) -> list[Mention]:
        """Gives every value that looks like one of a kind, wherever it stands."""
        if kind not in self._mentions:
            wholes = [phrase.whole for phrase in self.text.phrases]
            self._mentions[kind] = [
                each for span in wholes for each in mentions_in(span, kind, self.conventions)
            ]
        return self._mentions[kind]

    def owners_of(self, span: Span) -> list[Label]:
        """Gives the labels whose value a span is, or is a part of."""
        return [label for label, value in self._values_by_phrase.get(span.phrase, ()) if value.overlaps(span)]

    def is_anothers(self, span: Span, concepts: Sequence[str]) -> bool:
        """Tells whether a span belongs to a table's column, or to known labels of other concepts."""
        owners = [label for label in self.owners_of(span) if label.ranks]
        is_own = any(label.rank_for(concepts) is not None for label in owners)
        return span.phrase in self.in_tables or (bool(owners) and not is_own)

    def has_unknown_label(self, span: Span) -> bool:
        """Tells whether a span has a label, of which we cannot tell what it means."""
        owners = self.owners_of(span)
        if owners:
            return not any(label.ranks for label in owners)
        # Where the other values of a row have their labels above them, this one has too.
        row = self.text.row_of(span.phrase)
        return sum(map(self._has_label_above, row)) >= _MIN_HEADED_VALUES

    def _has_label_above(self, phrase: Phrase) -> bool:
        row = self.text.row_of(phrase)
        return any(label.span.phrase not in row for label in self.owners_of(phrase.whole))

    @functools.cached_property
    def _values_by_phrase(self) -> dict[Phrase, list[tuple[Label, Span]]]:
        values = defaultdict(list)
        for label in self.labels:
            kinds = {self._kinds.get(concept, Kind.TEXT) for concept in label.ranks} or {Kind.TEXT}
            spans = [slot.mention.span for kind in kinds for slot in self.slots.values_of(label, kind)]
            # What a label is followed by is its own, whatever it looks like.
            for span in [label.span, label.rest, *spans]:
                values[span.phrase].append((label, span))
        return values
