"""Gives the texts that rules enclose as one cell. They help the grid in place of a model's cells."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence

from fastdeploy_vl.documents.reading.lines import Line, in_row_order, text_rows
from fastdeploy_vl.documents.reading.tables.rules import Rules


def ruled_cells(lines: Sequence[Line], rules: Rules) -> list[str]:
    """Gives the text of each box of rules that the PDF draws in one go."""
    first_end = min(line.box[2] for line in lines)
    last_start = max(line.box[0] for line in lines)
    boxes = defaultdict(list)
    for line in lines:
        # The frame around all columns parts none of them.
        uprights = [place for place in rules.upright_at(line.middle) if first_end <= place <= last_start]
        if uprights:
            heights = rules.level_along(line.box[0], line.box[2])
            top = max((height for height in heights if height < line.middle), default=0)
            column = bisect.bisect(uprights, (line.box[0] + line.box[2]) / 2)
            boxes[top, column].append(line)

    # Where some columns have no rule between them, a box may hold several cells of any kind.
    shared = {column for (_, column), own in boxes.items() if _has_row_of_values(own)}
    cells = [own for (_, column), own in boxes.items() if column not in shared and _is_drawn_in_one_go(own)]
    return [" ".join(line.text for line in in_row_order(cell)) for cell in cells]


def _has_row_of_values(lines: Sequence[Line]) -> bool:
    return any(sum(line.is_number for line in row) > 1 for row in text_rows(lines))


def _is_drawn_in_one_go(lines: Sequence[Line]) -> bool:
    orders = sorted(line.order for line in lines)
    return all(later - earlier <= 1 for earlier, later in itertools.pairwise(orders))
