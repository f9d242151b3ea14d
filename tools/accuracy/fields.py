"""Compares the fields that `parse --schema` extracted with the true values in NAME.fields.json.

Only the keys of a truth file are judged. The items of its lists are counted apart from its other values.
A value is flagged if the document's `field_flags`, in which `parse` lists doubtful fields, names it.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from tools.accuracy.folders import parsed_json, truths
from tools.accuracy.matching import is_equal, pair_items

SUFFIX = ".fields.json"


class Verdict(Enum):
    """Says what a value counts as."""

    RIGHT = "right"
    RIGHT_BUT_FLAGGED = "right but flagged"
    WRONG_AND_FLAGGED = "wrong and flagged"
    SILENTLY_WRONG = "silently wrong"
    NOT_EXTRACTED = "not extracted"  # The whole document has no fields.


class ListScore(NamedTuple):
    """How an extracted list compares with the true one."""

    right: int
    missed: Sequence[Any]  # No extracted item equals these true ones: they are wrong or missing.
    unmatched: Sequence[Any]  # These extracted items equal no true one.
    is_silent: bool  # The document has fields, and no flag is on this list or within it.

    @property
    def extra(self) -> int:
        """Counts the surplus items. A misread item is wrong, and is not counted again here."""
        return max(0, len(self.unmatched) - len(self.missed))


def report(pages: Path, output: Path) -> Iterator[str]:
    """Yields what is doubtful or wrong in each document, and then one line of totals."""
    counts = Counter[Verdict]()
    list_scores: list[ListScore] = []
    for name, truth in truths(pages, SUFFIX):
        document = parsed_json(output, name)
        verdicts = judge(truth, document)
        lists = judge_lists(truth, document)
        counts.update(verdicts.values())
        list_scores.extend(lists.values())

        if document.get("fields") is None:
            yield f"{name}: {Verdict.NOT_EXTRACTED.value}"
            continue
        notes = [*_value_notes(verdicts, document["fields"], truth), *_list_notes(lists)]
        for note in notes or ["all right"]:
            yield f"{name}: {note}"

    totals = _value_totals(counts)
    if list_scores:
        totals += f". {_item_totals(list_scores)}"
    yield totals


def judge(truth: Mapping[str, Any], document: Mapping[str, Any]) -> dict[str, Verdict]:
    """Gives a verdict on each true value that is not a list."""
    values = {key: value for key, value in truth.items() if not isinstance(value, list)}
    extracted = document.get("fields")
    if extracted is None:
        return dict.fromkeys(values, Verdict.NOT_EXTRACTED)

    verdicts = {}
    for key, value in values.items():
        is_flagged = _is_flagged(document, key)
        if is_equal(extracted.get(key), value):
            verdicts[key] = Verdict.RIGHT_BUT_FLAGGED if is_flagged else Verdict.RIGHT
        else:
            verdicts[key] = Verdict.WRONG_AND_FLAGGED if is_flagged else Verdict.SILENTLY_WRONG
    return verdicts


def judge_lists(truth: Mapping[str, Any], document: Mapping[str, Any]) -> dict[str, ListScore]:
    """Scores each true list, whatever the order of its items."""
    lists = {key: value for key, value in truth.items() if isinstance(value, list)}
    extracted = document.get("fields")
    if extracted is None:
        return {key: ListScore(0, items, [], is_silent=False) for key, items in lists.items()}

    scores = {}
    for key, true_items in lists.items():
        items = extracted[key] if isinstance(extracted.get(key), list) else []
        pairs = pair_items(items, true_items)  # from a true item's index to an extracted one's
        scores[key] = ListScore(
            right=len(pairs),
            missed=[item for index, item in enumerate(true_items) if index not in pairs],
            unmatched=[item for index, item in enumerate(items) if index not in pairs.values()],
            is_silent=not _is_flagged(document, key),
        )
    return scores


def write_json(value: object, path: Path) -> None:
    """Writes a truth or a schema so that a person can read it in any script."""
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _is_flagged(document: Mapping[str, Any], key: str) -> bool:
    """Tells whether a field, or anything nested in it, has a flag."""
    return any(path == key or path.startswith(f"{key}.") for path in document["field_flags"])


def _value_notes(
    verdicts: Mapping[str, Verdict], extracted: Mapping[str, Any], truth: Mapping[str, Any]
) -> Iterator[str]:
    for key, verdict in verdicts.items():
        if verdict is Verdict.RIGHT_BUT_FLAGGED:
            yield f"{key} is {verdict.value}"
        elif verdict is not Verdict.RIGHT:
            yield f"{key} is {verdict.value}: got {_show(extracted.get(key))}, true {_show(truth[key])}"


def _list_notes(scores: Mapping[str, ListScore]) -> Iterator[str]:
    for key, score in scores.items():
        flag = "no flag" if score.is_silent else "flagged"
        for item in score.missed:
            yield f"{key} ({flag}) lacks the true {_show(item)}"
        for item in score.unmatched:
            yield f"{key} ({flag}) got the false {_show(item)}"


def _value_totals(counts: Counter[Verdict]) -> str:
    shares = [
        f"{counts[verdict]} {verdict.value} ({_percent(counts[verdict], counts.total())})"
        for verdict in Verdict
    ]
    return f"Fields, of {counts.total()} values: {', '.join(shares)}"


def _item_totals(scores: Sequence[ListScore]) -> str:
    right = sum(score.right for score in scores)
    missed = sum(len(score.missed) for score in scores)
    silent = sum(len(score.missed) for score in scores if score.is_silent)
    extra = sum(score.extra for score in scores)
    total = right + missed
    return (
        f"Items, of {total}: {right} right ({_percent(right, total)}), "
        f"{silent} wrong or missing in lists with no flag ({_percent(silent, total)}), {extra} extra"
    )


def _percent(count: int, total: int) -> str:
    share = count / total if total else 0
    return f"{share:.1%}"


def _show(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
