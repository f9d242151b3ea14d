"""Takes a list's items from the document's tables, and checks them against its sums."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from fastdeploy_vl.documents.fields import sums
from fastdeploy_vl.documents.fields.candidate import Evidence
from fastdeploy_vl.documents.fields.columns import ColumnMap
from fastdeploy_vl.documents.fields.meaning import Meaning
from fastdeploy_vl.documents.fields.numbers import as_decimal
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.text import Source
from fastdeploy_vl.documents.fields.verdict import Verdict
from fastdeploy_vl.documents.fields.vocabulary import Kind


@dataclass
class Items:
    """A list's items, each as the verdicts on its fields by their names."""

    rows: list[dict[str, Verdict]] = field(default_factory=list)
    flag: str = ""
    has_doubtful_columns: bool = False


def items_from_tables(meanings: Sequence[Meaning], survey: Survey) -> Items | None:
    """Gives the items of the tables that have most of the fields, or None if no table has half of them."""
    mappings = [(table, ColumnMap(table, meanings, survey)) for table in survey.tables]
    max_columns = max((len(mapping.columns) for _, mapping in mappings), default=0)
    if 2 * max_columns < len(meanings) or not max_columns:
        return None
    chosen = [(table, mapping) for table, mapping in mappings if len(mapping.columns) == max_columns]
    items = Items()
    amounts: list[Decimal] = []
    sum_so_far = Decimal()
    for table, mapping in chosen:
        for cells in table.items:
            amount = mapping.amount_of(cells)
            # A row with nothing but the sum so far carries that forward, whatever its label.
            if amounts and amount == sum_so_far and mapping.has_only_amount(cells):
                continue
            items.rows.append(mapping.item_of(cells))
            if amount is not None:
                amounts.append(amount)
                sum_so_far += amount

    is_transcript = any(phrase.source is Source.TRANSCRIPT for table, _ in chosen for phrase in table.phrases)
    if amounts:
        check_against_sums(items, sum_so_far, meanings, survey)
    elif len(chosen) < len(mappings):
        items.flag = "another table may have more of them"
    column_doubt = next((mapping.doubt for _, mapping in chosen if mapping.doubt), "")
    items.has_doubtful_columns = bool(column_doubt)
    items.flag = items.flag or column_doubt
    if is_transcript:
        items.flag = items.flag or "the model read them from a scan"
    return items


def check_against_sums(items: Items, total: Decimal, meanings: Sequence[Meaning], survey: Survey) -> None:
    """Flags items that no sum of the document bears out, and otherwise adds that to their evidence."""
    printed = [
        sums.amount_of(each)
        for each in sums.labelled_amounts(survey, [sums.NET, sums.TOTAL, sums.AMOUNT_DUE])
    ]
    openings = sums.labelled_amounts(survey, ["opening_balance"])
    closings = sums.labelled_amounts(survey, ["closing_balance"])
    printed += [
        sums.amount_of(last) - sums.amount_of(first) for first, last in itertools.product(openings, closings)
    ]
    if not any(abs(total - each) <= sums.ROUNDING for each in printed):
        items.flag = f"their amounts add up to {total}, which is none of the document's sums"
        return
    for row, name in itertools.product(items.rows, _amount_names(meanings)):
        candidate = row[name].candidate
        if candidate:
            confirmed = replace(candidate, evidence=(*candidate.evidence, Evidence.SUM))
            row[name] = replace(row[name], candidate=confirmed)


def amounts_in(items: Items, meanings: Sequence[Meaning]) -> list[Decimal]:
    """Gives the amounts of the items that have one."""
    values: list[Any] = [row[name].value for row in items.rows for name in _amount_names(meanings)[:1]]
    return [as_decimal(value) for value in values if value is not None and not isinstance(value, str)]


def _amount_names(meanings: Sequence[Meaning]) -> list[str]:
    return [each.field.name for each in meanings if each.concept == "amount" and each.kind is Kind.NUMBER]
