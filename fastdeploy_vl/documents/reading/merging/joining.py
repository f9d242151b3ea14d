"""Makes one element of a paragraph that the model has cut at a line's end, and of a row of choices."""

from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import LIST_ITEM, TEXT, around
from fastdeploy_vl.documents.reading.flow import Flow, is_next_choice
from fastdeploy_vl.documents.reading.merging.leftovers import Placed


def with_parts_joined(ordered: Sequence[Placed], flow: Flow) -> list[Placed]:
    """Appends each element to the one that it goes on from, wherever the model listed it."""
    joined = dict(enumerate(ordered))
    prose = [
        index for index, each in joined.items() if each.lines and each.element.category in (TEXT, LIST_ITEM)
    ]
    ending_with = {ordered[index].lines[-1]: index for index in prose}

    previous = None
    for index in sorted(prose, key=lambda index: ordered[index].lines[0].order):
        first_line = ordered[index].lines[0]
        upper = flow.line_that_wraps_into(first_line)
        if upper is None and previous and is_next_choice(previous, first_line):
            upper = previous
        last_line = joined[index].lines[-1]
        if upper and ending_with.get(upper, index) != index:
            target = ending_with.pop(upper)
            joined[target] = _as_one(joined[target], joined.pop(index))
            ending_with[last_line] = target
        previous = last_line
    return list(joined.values())


def _as_one(first: Placed, second: Placed) -> Placed:
    text = f"{first.element.text} {second.element.text.removeprefix('- ')}"
    box = around([first.box, second.box]) if first.box and second.box else None
    return Placed(replace(first.element, text=text), [*first.lines, *second.lines], box)
