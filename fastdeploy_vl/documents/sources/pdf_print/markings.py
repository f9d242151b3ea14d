"""Notes on each glyph whether it is part of a link, and whether it is struck through."""

from collections import defaultdict
from collections.abc import Sequence

from fastdeploy_vl.core.elements import Box, Size, size_of
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph, along_and_across
from fastdeploy_vl.documents.sources.pdf_print.grid import Grid
from fastdeploy_vl.documents.sources.pdf_print.objects import centre_of, contains

# All these lengths are in ems.
_STRIKE_HEIGHTS = (0.14, 0.48)  # A strike runs this far above the baseline. An underline runs below.
_MAX_STRIKE_THICKNESS = 0.2
_MAX_STRIKE_OVERRUN = 1.5  # A strike ends with its text. A table's rule or a chart's grid line goes on.
_MAX_LINK_OVERRUN = 0.05  # Punctuation that sticks out of a link by more than this is no part of it.

# Glyphs fill at least this share of a strike's length.
_MIN_STRUCK_SHARE = 0.4
_CLOSING_PUNCTUATION = frozenset(".,;:)]")


def without_redacted(
    links: Sequence[tuple[Box, str]],
    shown: list[Glyph],
    hidden: list[Glyph],
    shades: Sequence[Box],
    page_size: Size,
) -> list[tuple[Box, str]]:
    """Drops each link with a hidden letter or a bare bar in it, since its address may tell what is hidden."""
    if not links:
        return []
    letters: Grid[Glyph] = Grid(page_size)
    for glyph in shown:
        letters.add(glyph.box, glyph)
    blanks: Grid[Box] = Grid(page_size)
    for box in [*(glyph.box for glyph in hidden if glyph.text.isalnum()), *shades]:
        if not any(contains(box, centre_of(glyph.box)) for glyph in letters.near(box)):
            blanks.add(box, box)

    redacted = {
        address
        for box, address in links
        if any(contains(box, centre_of(blank)) for blank in blanks.near(box))
    }
    return [link for link in links if link[1] not in redacted]


def mark_links(glyphs: list[Glyph], links: Sequence[tuple[Box, str]], page_size: Size) -> None:
    grid: Grid[tuple[Box, str]] = Grid(page_size)
    for link in links:
        grid.add(link[0], link)
    for glyph in glyphs:
        for box, address in grid.near(glyph.box):
            if contains(box, centre_of(glyph.box)) and not _sticks_out(glyph, box):
                glyph.link = address


def _sticks_out(glyph: Glyph, link_box: Box) -> bool:
    """Tells whether a glyph is punctuation that only lies in the margin that writers put around a link."""
    if glyph.text not in _CLOSING_PUNCTUATION:
        return False
    link_end = max(along_and_across(corner, glyph.run.degrees)[0] for corner in (link_box[:2], link_box[2:]))
    return glyph.end - link_end > _MAX_LINK_OVERRUN * glyph.size


def mark_struck(
    glyphs: list[Glyph], rules: list[Box], struck_out: Sequence[Box], page_size: Size
) -> set[Box]:
    """Marks the glyphs that a rule or a StrikeOut annotation runs through, and gives the rules that do."""
    if not (rules or struck_out):
        return set()
    annotation_grid: Grid[Box] = Grid(page_size)
    for box in struck_out:
        annotation_grid.add(box, box)
    rule_grid: Grid[Box] = Grid(page_size)
    for rule in rules:
        rule_grid.add(rule, rule)

    crossed: dict[Box, list[Glyph]] = defaultdict(list)
    for glyph in glyphs:
        glyph.struck = any(contains(box, centre_of(glyph.box)) for box in annotation_grid.near(glyph.box))
        for rule in set(rule_grid.near(_with_strike_height(glyph))):
            if _runs_through(rule, glyph):
                crossed[rule].append(glyph)

    strikes = {rule for rule in crossed if _ends_with_its_text(rule, crossed[rule])}
    for rule in strikes:
        for glyph in crossed[rule]:
            glyph.struck = True
    return strikes


def _with_strike_height(glyph: Glyph) -> Box:
    """Gives a box that a strike must touch, even if it passes over a full stop."""
    left, top, right, bottom = glyph.box
    reach = 0 if glyph.text.isalnum() else round(_STRIKE_HEIGHTS[1] * glyph.size)
    return left - reach, top - reach, right + reach, bottom + reach


def _extent(rule: Box, degrees: float) -> tuple[float, float, float]:
    """Gives a rule's start and end along a line at this angle, and the place of its middle across it."""
    if degrees == 0:
        return rule[0], rule[2], (rule[1] + rule[3]) / 2
    one_end, one_side = along_and_across(rule[:2], degrees)
    other_end, other_side = along_and_across(rule[2:], degrees)
    return min(one_end, other_end), max(one_end, other_end), (one_side + other_side) / 2


def _runs_through(rule: Box, glyph: Glyph) -> bool:
    start, end, across = _extent(rule, glyph.run.flow_degrees)
    lowest, highest = _STRIKE_HEIGHTS
    if not lowest <= (glyph.baseline - across) / glyph.size <= highest:
        return False
    thickness, length = sorted(size_of(rule))
    is_along = end - start > (thickness + length) / 2
    # A box is rounded outwards on both sides.
    is_thin = thickness - 2 <= _MAX_STRIKE_THICKNESS * glyph.size
    return is_along and is_thin and start <= (glyph.start + glyph.end) / 2 <= end


def _ends_with_its_text(rule: Box, glyphs: list[Glyph]) -> bool:
    start, end, _ = _extent(rule, glyphs[0].run.flow_degrees)
    overrun = max(min(glyph.start for glyph in glyphs) - start, end - max(glyph.end for glyph in glyphs))
    filled = sum(glyph.end - glyph.start for glyph in glyphs)
    has_letters = any(glyph.text[0].isalnum() or not glyph.sound for glyph in glyphs)
    is_filled = filled >= _MIN_STRUCK_SHARE * (end - start)
    return has_letters and is_filled and overrun <= _MAX_STRIKE_OVERRUN * glyphs[0].size
