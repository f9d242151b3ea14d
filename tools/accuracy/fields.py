"""Compares the fields that `parse --schema` extracted with the true values in NAME.fields.json."""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from tools.accuracy.folders import parsed_json, truths

SUFFIX = ".fields.json"


class Verdict(Enum):
    """What a value counts as."""

    RIGHT = "right"
    RIGHT_BUT_FLAGGED = "right but flagged"
    WRONG_AND_FLAGGED = "wrong and flagged"
    SILENTLY_WRONG = "silently wrong"
    NOT_EXTRACTED = "not extracted"  # The whole document has no fields.


def report(pages: Path, output: Path) -> Iterator[str]:
    """Yields a line for each document, which names its doubtful fields, and then the totals."""
    counts = Counter[Verdict]()
    for name, truth in truths(pages, SUFFIX):
        verdicts = judge(truth, parsed_json(output, name))
        counts.update(verdicts.values())
        notes = [
            f"{key} is {verdict.value}" for key, verdict in verdicts.items() if verdict is not Verdict.RIGHT
        ]
        yield f"{name}: {', '.join(notes) or 'all right'}"
    totals = ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict)
    yield f"Fields, of {counts.total()} values: {totals}"


def judge(truth: Mapping[str, Any], document: Mapping[str, Any]) -> dict[str, Verdict]:
    """Gives a verdict on each top-level field of a document's JSON. Only an equal value is right."""
    extracted = document.get("fields")
    if extracted is None:
        return dict.fromkeys(truth, Verdict.NOT_EXTRACTED)

    verdicts = {}
    for key, value in truth.items():
        is_flagged = any(_is_within(path, key) for path in document["field_flags"])
        if extracted.get(key) == value:
            verdicts[key] = Verdict.RIGHT_BUT_FLAGGED if is_flagged else Verdict.RIGHT
        else:
            verdicts[key] = Verdict.WRONG_AND_FLAGGED if is_flagged else Verdict.SILENTLY_WRONG
    return verdicts


def _is_within(path: str, key: str) -> bool:
    return path == key or path.startswith(f"{key}.")
