"""Makes one element of a paragraph that the model has cut, and of a form's label with its value."""

from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import LIST_ITEM, TEXT, around
from fastdeploy_vl.documents.reading.flow import Flow, has_bullet
from fastdeploy_vl.documents.reading.merging.leftovers import Placed


def with_parts_joined(ordered: Sequence[Placed], flow: Flow) -> list[Placed]:
    """Appends each element to the one that it goes on from, wherever the model listed it."""
    joined = dict(enumerate(ordered))
    prose = [
        index for index, each in joined.items() if each.lines and each.element.category in (TEXT, LIST_ITEM)
    ]
    ending_with = {ordered[index].lines[-1]: index for index in prose}

    for index in sorted(prose, key=lambda index: ordered[index].lines[0].order):
        own = ordered[index].lines
        before = flow.line_that_wraps_into(own[0])
        if before is None and (len(own) == 1 or has_bullet(own[0])):
            before = flow.label_or_choice_before(own[0])
        if before and ending_with.get(before, index) != index:
            target = ending_with.pop(before)
            ending_with[joined[index].lines[-1]] = target
            joined[target] = _as_one(joined[target], joined.pop(index))
    return list(joined.values())


def _as_one(first: Placed, second: Placed) -> Placed:
    text = f"{first.element.text} {second.element.text.removeprefix('- ')}"
    box = around([first.box, second.box]) if first.box and second.box else None
    return Placed(replace(first.element, text=text), [*first.lines, *second.lines], box)
