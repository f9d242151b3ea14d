"""Finds blocks of code: rows in type of fixed pitch, on a page whose prose has another."""

from collections.abc import Sequence

from fastdeploy_vl.core.elements import CODE, Box
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.flow import ends_sentence
from fastdeploy_vl.documents.reading.layout.block import Block
from fastdeploy_vl.documents.reading.letters import letters_of
from fastdeploy_vl.documents.reading.lines import Line, box_of, lies_in, shared_width, text_rows
from fastdeploy_vl.documents.reading.merging.code_writing import CODE_SIGNS

_MAX_ROW_DISTANCE = 2.9  # With a blank line between them, two rows of code are at most this many ems apart.
_MAX_PART_GAP = 20  # A comment stands at most this many ems beside the rest,
_MAX_OUTDENT = 3  # or this many if it is not drawn right after it.
_MIN_SIGNED_SHARE = 0.25  # This share of the lines of code have signs that prose has not.


def code_blocks(free: Sequence[Line], sheet: Sheet) -> list[Block]:
    typed = [line for line in free if is_typed(line) and not _is_in_sentence(line, sheet)]
    others = [line for line in sheet.lines if not is_typed(line)]
    shades = sheet.page.printed.shades
    groups: list[list[Line]] = []
    for row in text_rows(typed):
        for line in row:
            group = next((group for group in reversed(groups) if _goes_on(group, line, others)), None)
            if group:
                group.append(line)
            else:
                groups.append([line])
    return [Block.of(CODE, group) for group in groups if _is_code(group, others, shades)]


def is_typed(line: Line) -> bool:
    """Tells whether a line is of fixed pitch. TeX takes braces and other signs from another font."""
    typed = [word.fixed_pitch for word in line.words if word.fixed_pitch or letters_of(word.text)]
    return not line.is_turned and bool(typed) and all(typed)


def _is_in_sentence(line: Line, sheet: Sheet) -> bool:
    """Tells whether a line is only the end of a sentence of prose, such as a long web address."""
    upper = sheet.flow.line_that_wraps_into(line)
    return upper is not None and not is_typed(upper)


def _goes_on(group: Sequence[Line], line: Line, others: Sequence[Line]) -> bool:
    if line.middle - group[-1].middle > _MAX_ROW_DISTANCE * line.size:
        return False
    is_next_drawn = abs(line.order - group[-1].order) == 1
    max_gap = _MAX_PART_GAP if is_next_drawn else _MAX_OUTDENT
    if shared_width(box_of(group), line.box) < -max_gap * line.size:
        return False
    box = box_of([*group, line])
    return not any(lies_in(other.box, box) for other in others)


def _is_code(lines: Sequence[Line], others: Sequence[Line], shades: Sequence[Box]) -> bool:
    """Tells code from typewritten prose by its signs. Among other type, a shade or indents tell it too."""
    if sum(bool(CODE_SIGNS.search(line.text)) for line in lines) >= _MIN_SIGNED_SHARE * len(lines):
        return True
    if others and len(text_rows(lines)) > 1 and any(_is_shade_of(shade, lines, others) for shade in shades):
        return True
    indents = {round(row[0].box[0] / row[0].size) for row in text_rows(lines)}
    return bool(others) and len(indents) > 2 and not any(map(ends_sentence, lines))


def _is_shade_of(shade: Box, lines: Sequence[Line], others: Sequence[Line]) -> bool:
    has_all = all(lies_in(line.box, shade) for line in lines)
    return has_all and not any(lies_in(other.box, shade) for other in others)
