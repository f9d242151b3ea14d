"""Defines the result of a page's layout analysis."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fastdeploy_vl.core.elements import PICTURE, Box
from fastdeploy_vl.documents.reading.lines import Line, box_of


class NotPlain(Exception):
    """The model must read the whole page. The message says why."""


@dataclass(frozen=True, eq=False)
class Block:
    """A paragraph, table, formula or figure."""

    category: str
    box: Box
    lines: Sequence[Line]  # Those of a paragraph are in reading order.
    doubt: str = ""  # If the model must read this block, this says why.
    cells: Sequence[str] = ()  # A table's rules show that each of these texts is one cell.

    @property
    def is_bare_picture(self) -> bool:
        """Tells whether it is a picture with neither labels nor lettering."""
        return self.category == PICTURE and not (self.doubt or self.lines)

    @staticmethod
    def of(category: str, lines: Sequence[Line], doubt: str = "") -> "Block":
        return Block(category, box_of(lines), lines, doubt)


def lines_outside(blocks: Iterable[Block], lines: Sequence[Line]) -> list[Line]:
    """Gives the lines that none of the blocks has."""
    taken = {line for block in blocks for line in block.lines}
    return [line for line in lines if line not in taken]
