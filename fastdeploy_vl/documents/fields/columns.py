"""Maps a table's columns to the fields of a list's items, and reads their cells."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date
from decimal import Decimal

from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.fields import sums
from fastdeploy_vl.documents.fields.candidate import Candidate, Evidence
from fastdeploy_vl.documents.fields.dates import date_without_year
from fastdeploy_vl.documents.fields.headers import Column
from fastdeploy_vl.documents.fields.keys import is_unspaced
from fastdeploy_vl.documents.fields.meaning import Meaning
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.tables import Cells, Table
from fastdeploy_vl.documents.fields.text import Span
from fastdeploy_vl.documents.fields.values import mentions_in
from fastdeploy_vl.documents.fields.verdict import Verdict, value_for
from fastdeploy_vl.documents.fields.vocabulary import Kind, Rank

_QUANTITY = "quantity"
_PRICE = "unit_price"
_AMOUNT = "amount"
_DESCRIPTION = "description"
_PRICE_ROUNDING = Decimal("0.005")  # A printed price may be off by this much for each unit.


class ColumnMap:
    """Knows which column of one table has each field."""

    def __init__(self, table: Table, meanings: Sequence[Meaning], survey: Survey) -> None:
        self._table = table
        self._meanings = meanings
        self._survey = survey
        self._conventions = survey.conventions
        self._prices = self._price_columns()
        self.columns: dict[Meaning, Column] = {}
        self._guessed: dict[Meaning, Column] = {}
        for meaning in meanings:
            column = self._column_for(meaning)
            if column:
                self.columns[meaning] = column
        self.doubt = ""  # This says why a field's column is not sure.
        for meaning in meanings:
            if meaning not in self.columns:
                self._guess_column(meaning)

    def _column_for(self, meaning: Meaning) -> Column | None:
        """The field's own label counts first, then the arithmetic, and then the vocabulary's labels."""
        own = self._labelled([meaning.own_concept])
        taken = [*self.columns.values(), *self._prices.values()]
        free = [each for each in self._labelled(meaning.concepts) if each not in taken]
        if meaning.concept == _DESCRIPTION:
            return self._column_of_text([*own, *free])
        if not own and meaning.concept in self._prices:
            return self._prices[meaning.concept]
        return next(iter([*own, *free]), None)

    def _guess_column(self, meaning: Meaning) -> None:
        """A field without a column may be one whose label is unknown. It is taken if no other would fit."""
        taken = [*self.columns.values(), *self._prices.values()]
        others = [each for each in self._table.columns if each not in taken and "position" not in each.fits]
        # Of a field that the vocabulary lacks, we cannot tell that a known label means something else.
        unknown = [each for each in others if meaning.concept is None or not each.fits]
        fitting = [
            column
            for column in unknown
            if any(self._mention(cells.get(column, []), meaning.kind) for cells in self._table.items)
        ]
        if fitting:
            self.doubt = f"nothing shows whether the column {brief(fitting[0].text)} is {meaning.field.name}"
        if len(fitting) == 1:
            self._guessed[meaning] = fitting[0]

    def item_of(self, cells: Cells) -> dict[str, Verdict]:
        return {meaning.field.name: self._verdict(meaning, cells) for meaning in self._meanings}

    def amount_of(self, cells: Cells) -> Decimal | None:
        mention = self._implied_amount(cells) or self._number(cells, self._prices.get(_AMOUNT))
        return _number_of(mention)

    def has_only_amount(self, cells: Cells) -> bool:
        others = [column for concept, column in self._prices.items() if concept != _AMOUNT]
        return bool(others) and not any(self._number(cells, column) for column in others)

    def _labelled(self, concepts: Iterable[str]) -> list[Column]:
        """Gives the columns with a label of the concepts, the best first. "Tax amount" is the tax's alone."""
        fits = {}
        for column in self._table.columns:
            own = [column.fits[concept] for concept in concepts if concept in column.fits]
            widest = max((share for _, share in column.fits.values()), default=0)
            own = [fit for fit in own if fit[0] > Rank.HINT]
            if own and max(share for _, share in own) >= widest:
                fits[column] = max(own)
        return sorted(fits, key=fits.__getitem__, reverse=True)

    def _price_columns(self) -> dict[str, Column]:
        """Chooses the quantity, the price and the amount such that most rows multiply rightly."""
        concepts = (_QUANTITY, _PRICE, _AMOUNT)
        choices = {concept: self._labelled([concept]) for concept in concepts}
        # A column that multiplies rightly in every row needs no label that we know.
        numeric = [
            each
            for each in self._table.columns
            if all(self._number(cells, each) for cells in self._table.items)
        ]
        missing = [concept for concept in concepts if not choices[concept]]
        by_label = {concept: own[0] for concept, own in choices.items() if own}
        if len(missing) == 1:
            choices[missing[0]] = numeric

        triples = [each for each in itertools.product(*choices.values()) if len(set(each)) == len(concepts)]
        best = max(triples, key=self._count_products, default=None)
        needed = len(self._table.items) if missing else 1
        if best is None or self._count_products(best) < needed:
            return by_label
        return dict(zip(concepts, best, strict=True))

    def _count_products(self, columns: Sequence[Column]) -> int:
        count = 0
        for cells in self._table.items:
            quantity, price, amount = (_number_of(self._number(cells, column)) for column in columns)
            if quantity is not None and price is not None and amount is not None:
                count += abs(quantity * price - amount) <= sums.ROUNDING + abs(quantity) * _PRICE_ROUNDING
        return count

    def _column_of_text(self, labelled: Sequence[Column]) -> Column:
        """Gives the first labelled column that has words, since "Item" may as well head numbers."""

        def letter_count(column: Column) -> int:
            spans = [span for cells in self._table.items for span in cells.get(column, ())]
            return sum(character.isalpha() for span in spans for character in span.text)

        with_words = [column for column in labelled if letter_count(column) > len(self._table.items)]
        return with_words[0] if with_words else max(self._table.columns, key=letter_count)

    def _verdict(self, meaning: Meaning, cells: Cells) -> Verdict:
        column = self.columns.get(meaning) or self._guessed.get(meaning)
        spans = cells.get(column, []) if column else []
        mention = self._mention(spans, meaning.kind)
        if meaning.concept == _AMOUNT and meaning.kind is Kind.NUMBER:
            mention = self._implied_amount(cells) or mention
        value = value_for(meaning.field, mention) if mention else None
        if mention is None or value is None:
            flag = f"its cell has {' '.join(span.text for span in spans)!r}" if spans else ""
            return Verdict(None, flag=flag)
        evidence = () if meaning in self._guessed else (Evidence.COLUMN,)
        candidate = Candidate(mention, evidence, label=column.text if column else "")
        return Verdict(value, candidate, mention.doubt or mention.span.phrase.doubt)

    def _implied_amount(self, cells: Cells) -> Mention | None:
        """Gives the amount where no column is labelled so. The price of a single thing is its amount."""
        if _AMOUNT in self._prices or _PRICE not in self._prices:
            return self._signed_amount(cells)
        is_single = _number_of(self._number(cells, self._prices.get(_QUANTITY))) in (None, 1)
        return self._number(cells, self._prices[_PRICE]) if is_single else None

    def _signed_amount(self, cells: Cells) -> Mention | None:
        """Gives the amount of a statement that has a column for each direction."""
        debits = self._labelled(["debit"])
        credits = self._labelled(["credit"])
        if not (debits and credits):
            return None
        debit = self._number(cells, debits[0])
        paid_out = _number_of(debit)
        if debit and paid_out:
            return replace(debit, value=-abs(paid_out))
        return self._number(cells, credits[0])

    def _number(self, cells: Cells, column: Column | None) -> Mention | None:
        return self._mention(cells.get(column, []), Kind.NUMBER) if column else None

    def _mention(self, spans: Sequence[Span], kind: Kind) -> Mention | None:
        if not spans:
            return None
        if kind not in (Kind.NUMBER, Kind.PERCENTAGE, Kind.DATE):
            return Mention(_joined(spans), spans[0])
        kinds = [kind, Kind.NUMBER] if kind is Kind.PERCENTAGE else [kind]
        found = [
            each for own in kinds for span in spans for each in mentions_in(span, own, self._conventions)
        ]
        if len({mention.value for mention in found}) > 1:
            return replace(found[0], doubt="its cell has several values")
        if not found and kind is Kind.DATE:
            dates = [each.value for each in self._survey.mentions(Kind.DATE) if isinstance(each.value, date)]
            return date_without_year(spans[0], dates, self._conventions)
        return found[0] if found else None


def _number_of(mention: Mention | None) -> Decimal | None:
    return mention.value if mention and isinstance(mention.value, Decimal) else None


def _joined(spans: Sequence[Span]) -> str:
    text = spans[0].text
    for span in spans[1:]:
        is_closed_up = is_unspaced(text[-1]) or is_unspaced(span.text[0]) or re.search(r"\w-$", text)
        text += span.text if is_closed_up else f" {span.text}"
    return text
