"""Decides whether an extracted value or list item equals a true one."""

import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

# A truth of the form {"any_of": [...]} accepts each of the listed values.
ANY_OF = "any_of"

# A description that is cut short is right if it keeps this share of the true one's characters.
_MIN_DESCRIPTION_SHARE = 0.5


def normalise(text: str) -> str:
    """Drops differences of case, white space and Unicode compatibility forms."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return "".join(folded.split())


def is_equal(got: Any, true: Any, key: str = "") -> bool:
    """Compares numbers as decimals, texts once normalised, and objects by the keys of the true one."""
    if isinstance(true, Mapping) and ANY_OF in true:
        return any(is_equal(got, alternative, key) for alternative in true[ANY_OF])
    if isinstance(true, Mapping):
        return isinstance(got, Mapping) and all(is_equal(got.get(name), true[name], name) for name in true)
    if isinstance(true, str) and isinstance(got, str):
        if key == "description":
            return _is_same_description(normalise(got), normalise(true))
        return normalise(got) == normalise(true)
    if _is_number(true) and _is_number(got):
        return Decimal(str(got)) == Decimal(str(true))
    return type(got) is type(true) and bool(got == true)


def pair_items(got: Sequence[Any], true: Sequence[Any]) -> dict[int, int]:
    """Maps the indices of true items to those of equal extracted ones. No item is used twice."""
    equal = np.zeros((len(true), len(got)), dtype=bool)
    for row, true_item in enumerate(true):
        equal[row] = [is_equal(item, true_item) for item in got]
    # Taking each first match could use up the only item that fits a later one.
    rows, columns = linear_sum_assignment(equal, maximize=True)
    return {int(row): int(column) for row, column in zip(rows, columns, strict=True) if equal[row, column]}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def _is_same_description(got: str, true: str) -> bool:
    if true in got:
        return True
    return got in true and len(got) >= _MIN_DESCRIPTION_SHARE * len(true)
