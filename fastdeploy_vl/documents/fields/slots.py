"""Finds a label's value: after it in its phrase, beside it in its row, or under it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fastdeploy_vl.documents.fields.conventions import Conventions
from fastdeploy_vl.documents.fields.keys import key_of
from fastdeploy_vl.documents.fields.labels import Label
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.text import Phrase, Text, are_aligned
from fastdeploy_vl.documents.fields.values import WORDED_KINDS, is_filler, leading_values
from fastdeploy_vl.documents.fields.vocabulary import Kind, vocabulary

_MAX_TEXT_GAP = 7  # Words further beside a label, in ems, may be another column's.
_MAX_LINES_BEFORE_NAME = 3  # A party's block may begin with this many other lines, such as its number.


class Slot(NamedTuple):
    """A value at a label."""

    mention: Mention
    is_below: bool = False
    is_far: bool = False  # These words are so far from their label that they may be another column's.


class Slots:
    """The places around each label of a document."""

    def __init__(
        self, text: Text, labels: Mapping[Phrase, Sequence[Label]], conventions: Conventions
    ) -> None:
        self._text = text
        self._labels = labels
        self._conventions = conventions

    def values_of(self, label: Label, kind: Kind) -> list[Slot]:
        if kind in WORDED_KINDS:
            return self._words_of(label, kind)
        if kind is Kind.NUMBER and _is_label_of_rate(label):
            return []
        own = leading_values(label.rest, kind, self._conventions)
        # A tax's amount may stand beside its rate and its base.
        goes_on = kind is Kind.NUMBER and "%" in label.rest.text if own else is_filler(label.rest.text)
        if not (goes_on and label.ends_phrase):
            return [Slot(mention) for mention in own]
        beside = own + self._values_beside(label.span.phrase, kind)
        if beside:
            return [Slot(mention) for mention in beside]
        return [Slot(mention, is_below=True) for mention in self._values_below(label, kind)]

    def first_label_of(self, phrase: Phrase) -> Label | None:
        """Gives the label with which a phrase begins."""
        labels = self._labels.get(phrase)
        return labels[0] if labels and not key_of(phrase.text[: labels[0].span.start]) else None

    def _unlabelled_values(self, phrase: Phrase, kind: Kind) -> list[Mention]:
        labels = self._labels.get(phrase)
        end = labels[0].span.start if labels else None
        return leading_values(phrase.whole.part(0, end), kind, self._conventions)

    def _values_beside(self, phrase: Phrase, kind: Kind) -> list[Mention]:
        values: list[Mention] = []
        for other in self._text.right_of(phrase):
            own = self._unlabelled_values(other, kind)
            values += own
            if (values and kind is not Kind.NUMBER) or not (own or is_filler(other.text)):
                break
        return values

    def _values_below(self, label: Label, kind: Kind) -> list[Mention]:
        """Amounts may fill a column, with a row for each rate of tax and one for their sum."""
        values: list[Mention] = []
        lower = self._text.below(label.span)
        while lower and not self._has_label_beside(lower):
            own = self._unlabelled_values(lower, kind)
            if values and not (own and is_filler(lower.text[own[-1].span.end :])):
                break
            values += own
            if kind is not Kind.NUMBER or not own:
                break
            lower = self._text.below(lower.whole)
        return values

    def _has_label_beside(self, phrase: Phrase) -> bool:
        """Tells whether a phrase is the value of a bare label on its left, in a row that is no header's."""
        row = self._text.row_of(phrase)
        place = row.index(phrase)
        label = self.first_label_of(row[place - 1]) if place else None
        return label is not None and _is_near(row[place - 1], phrase) and is_filler(label.rest.text)

    def _words_of(self, label: Label, kind: Kind) -> list[Slot]:
        """Any words could be the value, so the nearer place counts."""
        own = leading_values(label.rest, kind, self._conventions)
        if own and not _is_lead_in(label, own[0]):
            return [Slot(own[0])]
        if not label.ends_phrase:
            return []

        phrase = label.span.phrase
        beside = next((other for other in self._text.right_of(phrase) if key_of(other.text)), None)
        lines_below = list(itertools.islice(self._text.block_under(phrase.whole), _MAX_LINES_BEFORE_NAME + 1))
        if beside and self._is_value_beside(phrase, beside, lines_below):
            lines = itertools.chain([beside], self._text.block_under(beside.whole))
            is_far = not (label.has_colon or _is_near(phrase, beside))
            return [Slot(mention, is_far=is_far) for mention in self._first_words(lines, kind)]
        return [Slot(mention, is_below=True) for mention in self._first_words(lines_below, kind)]

    def _is_value_beside(self, phrase: Phrase, beside: Phrase, lines_below: Sequence[Phrase]) -> bool:
        label = self.first_label_of(beside)
        if label:
            return "name" in label.ranks and _is_near(phrase, beside)
        has_value_below = bool(lines_below) and not self.first_label_of(lines_below[0])
        if not has_value_below:
            return True
        # In a form, the line under a label is the next label, and has its own value under this one's.
        next_values = self._text.right_of(lines_below[0])
        return _is_near(phrase, beside) and bool(next_values) and are_aligned(beside.box, next_values[0])

    def _first_words(self, lines: Iterable[Phrase], kind: Kind) -> list[Mention]:
        """Gives the first line of a block. A name may follow a salutation, or have a label of its own."""
        for line in itertools.islice(lines, _MAX_LINES_BEFORE_NAME + 1):
            label = self.first_label_of(line)
            if label is None and key_of(line.text) not in vocabulary().words["salutations"]:
                return self._unlabelled_values(line, kind)
            if kind is not Kind.NAME:
                break
            if label and "name" in label.ranks:
                return [slot.mention for slot in self._words_of(label, Kind.TEXT)]
        return []


def _is_near(left: Phrase, right: Phrase) -> bool:
    return right.box[0] - left.box[2] <= _MAX_TEXT_GAP * left.size


def _is_label_of_rate(label: Label) -> bool:
    """Tells whether a percent sign without a number goes with a label, as in "VAT %"."""
    before = label.span.phrase.text[: label.span.start].strip()
    return before == "%" or label.rest.text.lstrip(" .-(").startswith("%")


def _is_lead_in(label: Label, rest: Mention) -> bool:
    """Tells whether the rest of a label's phrase is only more of the label."""
    return not label.has_colon and is_filler(rest.span.text)
