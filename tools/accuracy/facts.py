"""Checks facts about a document, such as "this sentence comes before that one".

NAME.tests.json is a list of facts in the format of olmOCR-bench, by the Allen Institute for AI. The
benchmark's own checker renders formulas, while this one compares their LaTeX, so the two give other scores.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tools.accuracy.folders import parsed_markdown, truths
from tools.accuracy.grids import DOWN, LEFT, RIGHT, UP, Grid, Place
from tools.accuracy.rendering import Rendering, normalize, render
from tools.accuracy.searching import match_starts

SUFFIX = ".tests.json"

Fact = Mapping[str, Any]

_NEIGHBOURS = {"up": UP, "down": DOWN, "left": LEFT, "right": RIGHT}
_HEADINGS = {"top_heading": UP, "left_heading": LEFT}  # A heading may be any number of cells away.
_LATEX_LAYOUT = re.compile(r"\\left|\\right|\\[,;!]|[\s{}]")  # Formulas are compared without these.


def report(pages: Path, output: Path) -> Iterator[str]:
    """Yields a line for each document, with the ids of the facts that fail, and then the total."""
    held = 0
    total = 0
    for name, facts in truths(pages, SUFFIX):
        failed = _failed_ids(facts, parsed_markdown(output, name))
        held += len(facts) - len(failed)
        total += len(facts)
        yield " ".join([f"{name}: {len(facts) - len(failed)}/{len(facts)}", *failed])
    yield f"Facts: {held} of {total} hold"


def holds(fact: Fact, document: Rendering) -> bool:
    check = _CHECKS.get(fact["type"])
    if check is None:
        raise ValueError(f"a fact's type must be one of {', '.join(_CHECKS)}, not {fact['type']!r}")
    return check(fact, document)


def _failed_ids(facts: list[Fact], markdown: str | None) -> list[str]:
    """Lists the facts that fail. Without any output all do, even those about what must be absent."""
    if markdown is None:
        return [fact["id"] for fact in facts]
    document = render(markdown)
    return [fact["id"] for fact in facts if not holds(fact, document)]


def _is_present(fact: Fact, document: Rendering) -> bool:
    return bool(_search(fact["text"], fact, document))


def _is_absent(fact: Fact, document: Rendering) -> bool:
    return not _is_present(fact, document)


def _is_in_order(fact: Fact, document: Rendering) -> bool:
    earlier = _search(fact["before"], fact, document)
    later = _search(fact["after"], fact, document)
    if not earlier or not later:
        return False
    return earlier[0] < later[-1]


def _has_cell(fact: Fact, document: Rendering) -> bool:
    wanted = normalize(fact["cell"])
    for table in document.tables:
        for place, cell in table.cells.items():
            if normalize(cell.text) == wanted and _has_surroundings(fact, table, place):
                return True
    return False


def _has_formula(fact: Fact, document: Rendering) -> bool:
    return _LATEX_LAYOUT.sub("", fact["math"]) in _LATEX_LAYOUT.sub("", document.markdown)


def _meets_baseline(fact: Fact, document: Rendering) -> bool:
    """Checks that a blank page has at most `max_length` letters and digits, and that any other has some."""
    length = sum(character.isalnum() for character in document.text)
    max_length: int | None = fact.get("max_length")
    return length > 0 if max_length is None else length <= max_length


def _search(phrase: str, fact: Fact, document: Rendering) -> list[int]:
    phrase = normalize(phrase)
    text = _searched_part(fact, document.text)
    if not fact.get("case_sensitive", True):
        phrase = phrase.lower()
        text = text.lower()
    return match_starts(phrase, text, fact.get("max_diffs") or 0)


def _searched_part(fact: Fact, text: str) -> str:
    """Keeps only the first or last characters, if the fact is about a header or a footer."""
    ends = []
    if fact.get("first_n"):
        ends.append(text[: fact["first_n"]])
    if fact.get("last_n"):
        ends.append(text[-fact["last_n"] :])
    return "\n".join(ends) if ends else text


def _has_surroundings(fact: Fact, table: Grid, place: Place) -> bool:
    for key, direction in (_NEIGHBOURS | _HEADINGS).items():
        if not fact.get(key):
            continue
        texts = [normalize(cell.text) for cell in table.cells_from(place, direction)]
        if key in _NEIGHBOURS:
            texts = texts[:1]
        if normalize(fact[key]) not in texts:
            return False
    return True


_CHECKS: dict[str, Callable[[Fact, Rendering], bool]] = {
    "present": _is_present,
    "absent": _is_absent,
    "order": _is_in_order,
    "table": _has_cell,
    "math": _has_formula,
    "baseline": _meets_baseline,
}
