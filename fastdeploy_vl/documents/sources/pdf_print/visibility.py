"""Finds the glyphs that a reader can read.

The page is rendered again without its text. A glyph counts only if that changes the pixels all over its box,
which rules out invisible, clipped and covered text, and text in nearly its background's colour. Where glyphs
overlap, one could pass by the ink of another, so their runs are then hidden in turns: each turn
renders the page without a group of runs that do not overlap each other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

from PIL import Image

from fastdeploy_vl.core.elements import Size, area, intersection, size_of
from fastdeploy_vl.documents.sources.pdf_print.accents import EMPTY_BOXES, is_accent
from fastdeploy_vl.documents.sources.pdf_print.characters import UNKNOWN
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph
from fastdeploy_vl.documents.sources.pdf_print.grid import Grid
from fastdeploy_vl.documents.sources.pdf_print.ink import Ink
from fastdeploy_vl.documents.sources.pdf_print.runs import Run

Pair: TypeAlias = tuple[Glyph, Glyph]  # The first is drawn before the second.

# Type of fewer pixels, or of fewer points, than this is only a speck.
_MIN_SIZE = 2.5
_MIN_POINTS = 1.25
# Two glyphs overlap if they share this much of the smaller one's box. Rounding accounts for less.
_MIN_OVERLAP = 0.2
# A letter cannot be read if the boxes of other glyphs cover this share of its own.
_MAX_COVERED = 0.4
# Glyphs that are drawn in a row are only kerned if their origins are this many ems apart, as in TeX's logos.
_MIN_KERNED_STEP = 0.15
# One character that is drawn twice within this many ems is one glyph, in bold or with a shadow.
_MAX_DOUBLE_OFFSET = 0.12
# Overlapping runs are taken out in at most this many turns, since each costs a rendering.
_MAX_TURNS = 4
# A glyph that is this many times as high as a letter's em has room for it between its strokes.
_MIN_ROOMY_HEIGHT = 2
_SOLID = frozenset("#█▉▊▇▓■◼⬛▮▬●")  # These leave no such room.
# A letter stands out on another glyph if their brightness differs by this much, from 0 to 1.
_MIN_CONTRAST = 0.4
# Two glyphs belong to one word if their gap is under this many ems.
_MAX_GAP_IN_WORD = 0.12


@dataclass(frozen=True)
class Renderings:
    """The pictures that are compared."""

    shown: Image.Image  # This is the page as a reader gets it.
    # This is the loaded page with all its text. It is `shown`, unless the loaded page is a copy whose
    # annotations were flattened into its content.
    whole: Image.Image
    bare: Image.Image  # This is the loaded page without any text.
    render: Callable[[], Image.Image]  # It renders the loaded page as it is now.


@dataclass(frozen=True)
class Sight:
    """Records what a reader sees of a page's glyphs."""

    glyphs: list[Glyph]
    overlapping: list[Pair]  # These pairs are both readable, though they share a place.
    inked: set[Glyph]  # These left a mark, even if they cannot be read.


def look_at(glyphs: list[Glyph], runs: list[Run], renderings: Renderings, pixels_per_point: float) -> Sight:
    """Keeps the glyphs that can be read. The rest of a word that is partly hidden is no longer sound."""
    ink = Ink(renderings.whole, renderings.bare, renderings.shown)
    min_size = max(_MIN_SIZE, _MIN_POINTS * pixels_per_point)
    glyphs = [glyph for glyph in glyphs if not glyph.is_blank and glyph.size >= min_size]
    inked = _inked(glyphs, ink)
    pairs = _overlapping([glyph for glyph in glyphs if glyph in inked], renderings.shown.size)

    doubles = _doubles(pairs)
    glyphs = [glyph for glyph in glyphs if glyph not in doubles]
    visible = inked - doubles
    pairs = _among(pairs, visible)

    visible -= _without_ink_of_their_own(glyphs, pairs, runs, renderings)
    visible -= _overprinted(_among(pairs, visible))
    _distrust_cut_words(glyphs, visible)
    return Sight([glyph for glyph in glyphs if glyph in visible], _among(pairs, visible), inked)


def _among(pairs: list[Pair], glyphs: set[Glyph]) -> list[Pair]:
    return [pair for pair in pairs if glyphs.issuperset(pair)]


def _inked(glyphs: list[Glyph], ink: Ink) -> set[Glyph]:
    """Gives the glyphs that leave a mark. A trace is enough for a point or a dash beside a clear glyph."""
    clear = {glyph for glyph in glyphs if ink.spans(glyph.box)}
    traced = set()
    for pair in pairwise(glyphs):
        for glyph, neighbour in (pair, pair[::-1]):
            if glyph in clear or neighbour not in clear or _is_letter(glyph):
                continue
            if glyph.run.brightness == neighbour.run.brightness and ink.has_trace(glyph.box):
                traced.add(glyph)
    return clear | traced


def _is_letter(glyph: Glyph) -> bool:
    """Tells whether a glyph is a letter or a digit, or might be one."""
    return glyph.text[0].isalnum() or glyph.text == UNKNOWN


def _overlapping(glyphs: list[Glyph], page_size: Size) -> list[Pair]:
    """Gives the pairs of glyphs that share their place, apart from accents and kerned neighbours."""
    grid: Grid[Glyph] = Grid(page_size)
    pairs = []
    for glyph in glyphs:
        left, top, right, bottom = glyph.box
        touching = [
            other
            for other in grid.near(glyph.box)
            if other.box[2] > left and other.box[3] > top and other.box[0] < right and other.box[1] < bottom
        ]
        pairs += [(other, glyph) for other in dict.fromkeys(touching) if _share_a_place(other, glyph)]
        grid.add(glyph.box, glyph)
    return pairs


def _share_a_place(earlier: Glyph, later: Glyph) -> bool:
    step = abs(later.start - earlier.start)
    if later.order == earlier.order + 1 and step > _MIN_KERNED_STEP * min(earlier.size, later.size):
        return False
    if earlier.run.degrees == later.run.degrees:
        # The boxes of slanted or small type overlap even where its advances do not.
        shared_advance = min(earlier.end, later.end) - max(earlier.start, later.start)
        if shared_advance < _MAX_GAP_IN_WORD * min(earlier.size, later.size):
            return False
    if is_accent(earlier) != is_accent(later):
        return False
    shared = area(intersection(earlier.box, later.box))
    return shared > _MIN_OVERLAP * min(area(earlier.box), area(later.box))


def _doubles(pairs: list[Pair]) -> set[Glyph]:
    """Gives the glyphs that are drawn again in the same place. The last of them stands for all."""
    doubles = set()
    for earlier, later in pairs:
        offset = max(abs(later.start - earlier.start), abs(later.baseline - earlier.baseline))
        if earlier.text == later.text and offset < _MAX_DOUBLE_OFFSET * later.size:
            doubles.add(earlier)
            later.doubled = offset > 0 and earlier.run.brightness == later.run.brightness
            later.space_before |= earlier.space_before
    return doubles


def _without_ink_of_their_own(
    glyphs: list[Glyph], pairs: list[Pair], runs: list[Run], renderings: Renderings
) -> set[Glyph]:
    """Gives the glyphs of overlapping runs that make no difference to the page, as a name under a label."""
    turns = _turns(pairs)
    if not turns:
        return set()

    # A run without glyphs doubles another one, and would keep that one's ink on the page.
    runs_with_glyphs = {glyph.run for glyph in glyphs}
    _show(runs_with_glyphs, True)
    has_doubles = any(run.painted and run not in runs_with_glyphs for run in runs)
    whole = renderings.render() if has_doubles else renderings.whole

    # Runs whose turn never comes cannot be tested, and count as hidden.
    hidden = {glyph for glyph in glyphs if turns.get(glyph.run, 0) >= _MAX_TURNS}
    for turn in range(min(max(turns.values()) + 1, _MAX_TURNS)):
        taken_out = {run for run in turns if turns[run] == turn}
        _show(taken_out, False)
        ink = Ink(whole, renderings.render(), whole)
        _show(taken_out, True)
        tested = [glyph for glyph in glyphs if glyph.run in taken_out]
        hidden |= set(tested) - _inked(tested, ink)
    return hidden


def _show(runs: Iterable[Run], shown: bool) -> None:
    for run in runs:
        run.show(shown)


def _turns(pairs: list[Pair]) -> dict[Run, int]:
    """Gives each run that overlaps another its turn to be hidden, from 0, by greedy graph colouring.

    No two runs of the same turn overlap.
    """
    rivals: dict[Run, set[Run]] = defaultdict(set)
    for earlier, later in pairs:
        if earlier.run is not later.run:
            rivals[earlier.run].add(later.run)
            rivals[later.run].add(earlier.run)

    turns: dict[Run, int] = {}
    for run in sorted(rivals, key=lambda run: run.order):
        taken = {turns[rival] for rival in rivals[run] if rival in turns}
        turns[run] = min(set(range(len(taken) + 1)) - taken)
    return turns


def _overprinted(pairs: list[Pair]) -> set[Glyph]:
    """Gives the letters that show, but are so mixed with other glyphs that they cannot be read."""
    covered_area: dict[Glyph, int] = defaultdict(int)
    for pair in pairs:
        for glyph, other in (pair, pair[::-1]):
            if _is_letter(glyph) and _obscures(other, glyph):
                covered_area[glyph] += area(intersection(glyph.box, other.box))
    return {glyph for glyph, covered in covered_area.items() if covered > _MAX_COVERED * area(glyph.box)}


def _obscures(other: Glyph, letter: Glyph) -> bool:
    """Tells whether a glyph in a letter's place gets in the way of reading it."""
    stands_out = abs(other.run.brightness - letter.run.brightness) >= _MIN_CONTRAST
    if stands_out and other.order < letter.order and not _is_letter(other):
        return False  # It is the letter's background, as a disc is behind a white number.
    if other.text in _SOLID:
        return True
    if other.text in EMPTY_BOXES or other.text in "○◯":
        return False
    is_watermark = other.run.is_diagonal != letter.run.is_diagonal or (stands_out and other.run.is_faint)
    is_roomy = size_of(other.box)[1] >= _MIN_ROOMY_HEIGHT * letter.size
    is_small_print = letter.size >= _MIN_ROOMY_HEIGHT * other.size
    return not (is_watermark or is_roomy or is_small_print)


def _distrust_cut_words(glyphs: list[Glyph], visible: set[Glyph]) -> None:
    """Makes each letter unknown that touches a hidden one, since what is left of the word may mislead."""
    for before, after in pairwise(glyphs):
        if (before in visible) == (after in visible) or after.space_before:
            continue
        max_gap = _MAX_GAP_IN_WORD * after.size
        touch = abs(after.start - before.end) < max_gap and abs(after.baseline - before.baseline) < max_gap
        if touch and _is_letter(before) and _is_letter(after):
            remaining = before if before in visible else after
            remaining.text = UNKNOWN
            remaining.sound = False
