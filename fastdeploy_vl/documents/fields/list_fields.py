"""Decides a field that is a list: from a table if the document has one, and else from the model."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from fastdeploy_vl.documents.fields.candidate import Candidate
from fastdeploy_vl.documents.fields.keys import key_of
from fastdeploy_vl.documents.fields.lists import Items, amounts_in, check_against_sums, items_from_tables
from fastdeploy_vl.documents.fields.locating import located
from fastdeploy_vl.documents.fields.meaning import Meaning, column_meaning_of
from fastdeploy_vl.documents.fields.record import Record
from fastdeploy_vl.documents.fields.schema import Field, Schema, words_of
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.text import Source
from fastdeploy_vl.documents.fields.verdict import NOT_IN_TEXT, Verdict, note_in, value_for
from fastdeploy_vl.documents.fields.vocabulary import vocabulary

_NO_TABLE = "they are the model's, and no table or sum confirms them"


class ListField:
    """A list in the schema, for one document."""

    def __init__(self, field: Field, schema: Schema) -> None:
        self._field = field
        self._schema = schema
        self._item = schema.item_of(field)
        # An item that is no object has one column, under the list's own name.
        self.columns = [column_meaning_of(each) for each in self._item.members or [self._item]]
        self._from_table: Items | None = None
        self._has_looked = False

    def is_settled_by(self, survey: Survey) -> bool:
        items = self._table_items(survey)
        return items is not None and not items.flag

    def verdict(self, given: Sequence[Any], survey: Survey, record: Record) -> Verdict:
        """`given` has the model's list for each part of the text. The items' flags go into the record."""
        items = self._table_items(survey)
        lists = [value for value in given if isinstance(value, list)]
        if lists and (items is None or items.flag):
            from_model = self._model_items([item for each in lists for item in each], survey)
            is_better = items is None or not from_model.flag or _settles_columns(from_model, items)
            if is_better or self._may_be_another_list():
                items = from_model
        if items is None:
            return Verdict(None if self._field.may_lack else [], flag="no table with such columns was found")

        values: list[Any] = []
        flag = items.flag
        for row in items.rows:
            filled = self._filled(row)
            value = self._value_of(filled)
            if not self._schema.allows(self._item.rules, value):
                flag = "items that do not fit the schema are left out"
                continue
            for name, verdict in filled.items():
                path = f"{self._field.name}.{len(values)}"
                note_in(record, f"{path}.{name}" if self._item.members else path, verdict)
            values.append(value)
        return Verdict(values if self._schema.allows(self._field.rules, values) else None, flag=flag)

    def _table_items(self, survey: Survey) -> Items | None:
        if not self._has_looked:
            self._from_table = items_from_tables(self.columns, survey)
            self._has_looked = True
            if self._from_table and self._may_be_another_list():
                self._from_table.flag = "nothing shows that the table has this list"
        return self._from_table

    def _may_be_another_list(self) -> bool:
        """Payments, taxes and discounts have a description or an amount too, just as the items do."""
        name_words = map(key_of, words_of(self._field.path[-1]).split())
        is_named_items = vocabulary().words["item_lists"].issuperset(name_words)
        concepts = {meaning.concept for meaning in self.columns}
        return not is_named_items and "amount" in concepts and concepts.isdisjoint(("quantity", "balance"))

    def _model_items(self, given: Sequence[Any], survey: Survey) -> Items:
        items = Items()
        for item in given:
            values = item if isinstance(item, dict) else {self._item.name: item}
            row = {
                each.field.name: _found(values.get(each.field.name), each, survey) for each in self.columns
            }
            items.rows.append(row)

        amounts = amounts_in(items, self.columns)
        verdicts = [verdict for row in items.rows for verdict in row.values()]
        candidates = [verdict.candidate for verdict in verdicts if verdict.candidate]
        is_transcript = any(each.mention.span.phrase.source is Source.TRANSCRIPT for each in candidates)
        if amounts and not is_transcript and not any(verdict.flag for verdict in verdicts):
            check_against_sums(items, sum(amounts, Decimal()), self.columns, survey)
        else:
            items.flag = _NO_TABLE
        return items

    def _filled(self, row: dict[str, Verdict]) -> dict[str, Verdict]:
        """Gives each field that an item must have a blank value, so that the item is not lost."""
        filled = dict(row)
        for meaning in self.columns:
            field = meaning.field
            if row[field.name].value is None and not field.may_lack:
                flag = row[field.name].flag or "no value was found"
                filled[field.name] = Verdict(self._schema.blank_for(field), flag=flag)
        return filled

    def _value_of(self, row: dict[str, Verdict]) -> Any:
        if not self._item.members:
            return row[self._item.name].value
        fields = [
            field for field in self._item.members if field.nullable or row[field.name].value is not None
        ]
        return {field.name: row[field.name].value for field in fields}


def _settles_columns(from_model: Items, from_table: Items) -> bool:
    """Tells whether the model gives a table's rows in printed values, where its columns are in doubt."""
    are_printed = not any(verdict.flag for row in from_model.rows for verdict in row.values())
    return from_table.has_doubtful_columns and are_printed and len(from_model.rows) == len(from_table.rows)


def _found(value: Any, meaning: Meaning, survey: Survey) -> Verdict:
    """Finds one value of an item of the model's in the text."""
    if value is None:
        return Verdict(None)
    answer = located(value, meaning.kind, survey) if meaning.field.type else None
    if answer is None or not answer.mentions:
        return Verdict(value, flag=NOT_IN_TEXT)
    mention = answer.mentions[0]
    return Verdict(value_for(meaning.field, mention), Candidate(mention), mention.doubt)
