"""Tells which of the gaps in a printed line are spaces between words."""

import statistics
from itertools import groupby, pairwise

from fastdeploy_vl.documents.sources.pdf_print.characters import is_unspaced
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph

# All these lengths are in ems.
_MIN_SPACE = 0.13  # Kerning opens less than this, and the space of a tight line is wider.
_MIN_TYPED_SPACE = 0.04  # A space character that leaves less room than this is not printed.
_MIN_SPACE_BESIDE_IDEOGRAPH = 0.45  # Typesetters put a quarter of an em between ideographs and Latin letters.
_MIN_SPACE_AFTER_SHIFT = 0.18  # TeX leaves a little room around an exponent or an index.
_MAX_LETTER_SPACING = 0.6  # Letters that are farther apart stand alone, as a table's column heads may.
_MAX_TIGHTENING = 0.25  # Letters are drawn together by at most this much.
_MAX_LEVEL_OFFSET = 0.1
# A listing may spread each token over its columns, which leaves gaps. Its spaces take a whole column.
_MIN_LISTING_SPACING = 0.03
_MIN_SPACE_IN_LISTING = 0.35

_BULLETS = frozenset("•‣▪■●○◆➢✓☐☑☒-\u2013")

# Letter-spacing is told from at least this many gaps between letters. Fewer may be one-letter words.
_MIN_SPACED_GAPS = 3


def find_spaces(line: list[Glyph]) -> list[bool]:
    """Tells for each of a line's glyphs, from left to right, whether a space stands on its left."""
    gaps = _gaps(line)
    letter_spacings = _letter_spacings(line, gaps)
    spaces = [False]
    for (before, after), gap, letter_spacing in zip(pairwise(line), gaps, letter_spacings, strict=True):
        if after.space_before:
            spaces.append(gap - min(letter_spacing, 0) >= _MIN_TYPED_SPACE)
        else:
            spaces.append(gap - letter_spacing >= _min_space(before, after, letter_spacing))
    return spaces


def _gaps(line: list[Glyph]) -> list[float]:
    """Gives the gap in ems before each glyph but the first. An index under an exponent leaves none."""
    gaps = []
    end = line[0].end
    for before, after in pairwise(line):
        # Large type may reach over a whole row of small type, whose own gaps still count.
        if after.run is before.run:
            end = before.end
        gaps.append((after.start - end) / max(before.size, after.size))
        end = max(end, after.end)
    return gaps


def _min_space(before: Glyph, after: Glyph, letter_spacing: float) -> float:
    if letter_spacing >= _MIN_LISTING_SPACING and before.run.font.fixed_pitch and after.run.font.fixed_pitch:
        return _MIN_SPACE_IN_LISTING
    is_bullet = before.text in _BULLETS
    if not is_bullet and (is_unspaced(before.text) or is_unspaced(after.text)):
        return _MIN_SPACE_BESIDE_IDEOGRAPH
    if abs(after.baseline - before.baseline) > _MAX_LEVEL_OFFSET * after.size:
        return _MIN_SPACE_AFTER_SHIFT
    return _MIN_SPACE


def _letter_spacings(line: list[Glyph], gaps: list[float]) -> list[float]:
    """Gives for each gap the usual room between the letters around it, which is 0 in ordinary text."""
    pairs = list(pairwise(line))
    spacings: list[float] = []
    for _, stretch in groupby(range(len(pairs)), key=lambda index: _fonts_of(pairs[index])):
        indices = list(stretch)
        between_letters = [gaps[index] for index in indices if _may_be_in_one_word(*pairs[index])]
        spacing = statistics.median_low(between_letters) if len(between_letters) >= _MIN_SPACED_GAPS else 0
        is_plausible = -_MAX_TIGHTENING <= spacing <= _MAX_LETTER_SPACING
        spacings += [spacing if is_plausible else 0] * len(indices)
    return spacings


def _fonts_of(pair: tuple[Glyph, Glyph]) -> tuple[object, object]:
    return pair[0].run.font, pair[1].run.font


def _may_be_in_one_word(before: Glyph, after: Glyph) -> bool:
    return before.text.isalpha() and after.text.isalpha() and not after.space_before
