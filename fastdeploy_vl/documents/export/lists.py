"""Nests list items by their markers and by how far their boxes are indented.

A marker is an item's bullet, number or letter. A depth is a level of nesting, where 0 is the outermost. An
aside is a block such as a footer or a footnote, which may interrupt a list.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fastdeploy_vl.core.elements import FORMULA, LIST_ITEM, TEXT, Box
from fastdeploy_vl.documents.export.block import Block
from fastdeploy_vl.documents.export.list_markers import Marker, read_marker

# An indent is at least this share of the page's width, about 7 points. A model's boxes are off by less,
# and so is a right-aligned number with one more digit.
_MIN_INDENT_SHARE = 0.012
_MAX_DEPTH = 9  # Word processors have no more levels.
_MAX_INTERRUPTIONS = 20  # This many blocks may stand between two items of one list, which bounds the memory.


@dataclass
class _Item:
    """A list item. Its positions are in pixels, and grow in the direction of writing."""

    block: Block
    marker: Marker
    start: int | None  # This is where its box begins, moved along if the list went on in another column.
    column_start: int | None


def with_nested_lists(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yields the same blocks, with the indentation and the spacing of their lists."""
    current: _List | None = None
    interruptions: list[Block] = []  # These wait until it is known whether the list goes on after them.
    for block in blocks:
        marker = _marker_of(block)
        if marker:
            current = current or _List(right_to_left=_is_right_to_left(block.parts[0][marker.width :]))
            current.add(block, marker)
            for interruption in interruptions:
                # Without indentation it would end the outer list, and the item would lose its parent.
                interruption.indent = block.indent
        elif current and len(interruptions) < _MAX_INTERRUPTIONS and current.may_go_on_after(block):
            interruptions.append(block)
            continue
        else:
            current = None
        yield from interruptions
        interruptions = []
        yield block
    yield from interruptions


class _List:
    """One list with the lists inside it."""

    def __init__(self, *, right_to_left: bool) -> None:
        self._right_to_left = right_to_left
        self._open: list[_Item] = []  # This has the last item of each open level, from the outermost.

    def add(self, block: Block, marker: Marker) -> None:
        """Gives the next item its indentation and spacing."""
        item = _Item(block, marker, self._start(block.places[0][1]), self._start(block.column))
        depth = 0
        if self._open:
            depth = min(self._depth(item), _MAX_DEPTH - 1)
            block.is_tight = self._is_tight(item, depth)
        block.is_list_item = True
        block.indent = sum(parent.marker.width for parent in self._open[:depth])
        self._open[depth:] = [item]

    def may_go_on_after(self, block: Block) -> bool:
        """Tells whether a block is an aside, or a further paragraph of an item."""
        if "```" in block.parts[0] or block.rows:
            return False  # Code is only safe from other markup at the start of a line.
        if block.is_aside:
            return True
        if block.category not in (TEXT, FORMULA) or not _in_same_column(self._open[-1].block, block):
            return False
        start = self._start(block.places[0][1])
        list_start = self._open[0].start
        return start is not None and list_start is not None and start - list_start > _min_indent(block)

    def _depth(self, item: _Item) -> int:
        """Returns an item's depth. `len(self._open)` means that it begins a sublist of the last item."""
        if item.start is None or any(other.start is None for other in self._open):
            return self._depth_by_markers(item)
        if _in_same_column(self._open[-1].block, item.block):
            return self._depth_by_indentation(item)

        depth = self._depth_in_new_column(item)
        self._move_to_column_of(item, depth)
        return depth

    def _depth_by_markers(self, item: _Item) -> int:
        candidates = self._continued_depths(item)
        if candidates:
            return candidates[-1]
        if self._begins_sublist(item):
            return len(self._open)
        candidates = self._like_depths(item)
        return candidates[-1] if candidates else 0

    def _depth_by_indentation(self, item: _Item) -> int:
        # Counting on overrules the box, since right-aligned numbers begin further out as they grow.
        candidates = self._continued_depths(item)
        if candidates:
            return self._nearest(candidates, item.start)

        min_indent = _min_indent(item.block)
        offsets = [_difference(item.start, other.start) for other in self._open]
        if offsets[-1] > min_indent:
            return len(self._open)
        if offsets[-1] >= -min_indent and self._begins_sublist(item):
            return len(self._open)
        aligned = [depth for depth in self._like_depths(item) if abs(offsets[depth]) <= min_indent]
        return aligned[-1] if aligned else self._nearest(range(len(self._open)), item.start)

    def _depth_in_new_column(self, item: _Item) -> int:
        """Returns the depth of the first item after a column or page break, where positions shift."""
        candidates = self._continued_depths(item)
        if not candidates:
            if self._begins_sublist(item):
                return len(self._open)
            candidates = self._like_depths(item)

        last = self._open[-1]
        min_indent = _min_indent(item.block)
        if abs(_difference(item.start, last.start)) <= min_indent and len(self._open) - 1 in candidates:
            return len(self._open) - 1
        indent = _difference(item.start, item.column_start)
        if last.start is None or last.column_start is None or self._open[0].start is None:
            return 0
        # This is where the item would begin in the old column. If the new column has nothing further out,
        # or has no place for it otherwise, its edge is that of the list itself.
        start = last.column_start + indent
        if start < self._open[0].start - min_indent:
            start = self._open[0].start + indent
        is_deeper = start - last.start > min_indent
        if is_deeper and not candidates:
            return len(self._open)
        return self._nearest(candidates or range(len(self._open)), start)

    def _move_to_column_of(self, item: _Item, depth: int) -> None:
        """Shifts the open levels, so that the next items can be compared with them."""
        if depth < len(self._open):
            shift = _difference(item.start, self._open[depth].start)
        else:
            shift = _difference(item.column_start, self._open[-1].column_start)
        for other in self._open:
            if other.start is not None:
                other.start += shift

    def _begins_sublist(self, item: _Item) -> bool:
        """Tells whether the markers alone show a new level, as "a)" after "2." does."""
        last = self._open[-1]
        if item.marker.is_like(last.marker) and not item.marker.is_first:
            return False
        if item.marker.values and not item.marker.is_first:
            return False
        if item.marker.values and last.marker.values:
            return item.marker.values.keys() != last.marker.values.keys() and not self._restarts_a_level(item)
        is_introduced = last.block.parts[-1].rstrip("*").endswith((":", "\N{FULLWIDTH COLON}"))
        return is_introduced and not self._like_depths(item)

    def _restarts_a_level(self, item: _Item) -> bool:
        """Tells whether an item is the first in a way of counting that an open level already uses."""
        kinds = [kind for kind, value in item.marker.values.items() if value == 1]
        return any(kind in other.marker.values for other in self._open for kind in kinds)

    def _continued_depths(self, item: _Item) -> list[int]:
        """Returns the open depths from which an item counts on, as "c)" does from "b)"."""
        return [depth for depth, other in enumerate(self._open) if item.marker.follows(other.marker)]

    def _like_depths(self, item: _Item) -> list[int]:
        """Returns the open depths whose markers are of the item's kind, such as bullets or letters."""
        return [depth for depth, other in enumerate(self._open) if item.marker.is_like(other.marker)]

    def _nearest(self, depths: Iterable[int], start: int | None) -> int:
        return min(depths, key=lambda depth: abs(_difference(start, self._open[depth].start)))

    def _is_tight(self, item: _Item, depth: int) -> bool:
        """Tells whether an item may follow the previous one without a blank line in the Markdown."""
        if any("\n\n" in part for part in self._open[-1].block.parts + item.block.parts):
            return False
        if depth == len(self._open):
            return item.marker.can_interrupt
        return depth > 0 or item.marker.symbol == self._open[0].marker.symbol

    def _start(self, box: Box | None) -> int | None:
        """Returns the edge of a box at which its text begins, negated for right-to-left text."""
        if box is None:
            return None
        left, _, right, _ = box
        return -right if self._right_to_left else left


def _marker_of(block: Block) -> Marker | None:
    if block.category not in (LIST_ITEM, TEXT) or block.picture:
        return None
    text = block.parts[0]
    if "```" in text or "<table" in text:
        return None  # These are written as blocks of their own, which would end the item.
    marker = read_marker(text)
    if marker and (block.category == LIST_ITEM or marker.is_checkbox):
        return marker
    return None


def _is_right_to_left(text: str) -> bool:
    directions = [unicodedata.bidirectional(character) for character in text]
    return directions.count("R") + directions.count("AL") > directions.count("L")


def _in_same_column(block: Block, other: Block) -> bool:
    page_number, _ = block.places[0]
    other_page_number, _ = other.places[0]
    return page_number == other_page_number and block.column == other.column


def _min_indent(block: Block) -> float:
    page_width, _ = block.page_size
    return _MIN_INDENT_SHARE * page_width


def _difference(position: int | None, other: int | None) -> int:
    """Subtracts two positions. If one is unknown, they count as equal."""
    if position is None or other is None:
        return 0
    return position - other
