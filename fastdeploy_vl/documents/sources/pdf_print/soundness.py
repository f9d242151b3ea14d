"""Judges whether a font's characters can be believed, by comparing them with the shapes of their glyphs."""

import re
from collections import Counter, defaultdict

from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.sources.pdf_print.characters import UNKNOWN
from fastdeploy_vl.documents.sources.pdf_print.fonts import Font
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph

# Ligatures are made of these letters. A broken one is mapped to its first letter or to its last.
_LIGATURE_LETTERS = frozenset("ftilT")
# A ligature is at least this many times as wide as one of its letters. "Th" is the narrowest by that measure.
_MIN_LIGATURE_WIDTH = 1.5
# No "f", "t", "i" or "l" of a proportional font advances by this many ems. Their ligatures do.
_MAX_NARROW_ADVANCE = 0.49
# An "f" that advances this many times as far as the font's "i" or "l" has a second letter in it.
_MAX_F_TO_STEM = 1.8
# The ink of a small capital or an x-height letter ends below this many ems. An "f" ends above.
_MIN_ASCENDER_HEIGHT = 0.62

# These stand on the baseline in every text font, be it italic, in small capitals or with old-style digits.
_ON_BASELINE = frozenset("abcdehiklmnorstuvwxABCDEFHIKLMNOPRSTUVWXZ01268ðÞ¼")
_LOW_MARKS = frozenset(".,")
_FLAT_SIGNS = frozenset("-_~^`.,'\"")
_FLOATING_MARKS = frozenset("'\"-=")
# These lengths are in ems. Round letters overshoot the baseline by far less than a descender does.
_MAX_OVERSHOOT = 0.13
_MIN_LETTER_HEIGHT = 0.3
_MAX_LOW_MARK_HEIGHT = 0.35
_MIN_FLOAT = 0.03
_MAX_DASH_HEIGHT = 0.11
# A letter that hangs this many ems below the baseline is something else, such as a large operator of TeX.
_MAX_DESCENT = 0.5
# A font's characters are nonsense if this many different ones, and this share of them, have the wrong shape.
_MIN_MISSHAPEN = 3
_MIN_MISSHAPEN_SHARE = 0.15
# A font of a few mathematical signs that pose as letters shows that by this share, and more than one.
_MIN_MISSHAPEN_SHARE_OF_FEW = 0.4
# A Type 3 font with this share of unknown glyphs has no map, and gets its other characters by chance.
_MIN_UNKNOWN_SHARE_OF_TYPE3 = 0.3

# These vowel signs are drawn before or around their consonant, and a "ra" with a virama above the next one.
_REORDERED = re.compile(
    "[\u093f\u09bf\u09c7\u09c8\u09cb\u09cc\u0a3f\u0abf\u0b47\u0b48\u0b4b\u0b4c\u0bc6-\u0bc8\u0bca-\u0bcc"
    "\u0d46-\u0d48\u0d4a-\u0d4c\u0dd9-\u0dde\u1031\u103c\u17be-\u17c5]"
    "|\u0930\u094d|\u09b0\u09cd|\u0ab0\u0acd|\u0b30\u0b4d|\u0cb0\u0ccd|\u17d2\u179a"
)
_LAST_LATIN_LETTER = "\u024f"  # Latin Extended-B ends here.


def mark_unsound(glyphs: list[Glyph]) -> None:
    """Marks the glyphs whose characters cannot be what is drawn."""
    glyphs_by_font: dict[Font, list[Glyph]] = defaultdict(list)
    for glyph in glyphs:
        # Only the boxes of level or upright lines are tight enough to tell a shape.
        if glyph.run.degrees % 90 == 0 and not glyph.run.is_vertical:
            glyphs_by_font[glyph.run.font].append(glyph)
        if _REORDERED.search(glyph.text) and not glyph.in_logical_order:
            glyph.sound = False

    for font, font_glyphs in glyphs_by_font.items():
        if _has_nonsense_codes(font, font_glyphs):
            wrong = font_glyphs
        else:
            wrong = [glyph for glyph in font_glyphs if _hangs_too_low(glyph) or _is_really_a_dash(glyph)]
            wrong += _broken_ligatures(font_glyphs)
        for glyph in wrong:
            glyph.text = UNKNOWN
            glyph.sound = False


def missing_font_problems(glyphs: list[Glyph], inked: set[Glyph]) -> list[str]:
    """Names each font that is not embedded, and of which no letter beyond Latin was drawn.

    PDFium has its own substitutes for Latin letters, and takes others from the system if it can.
    """
    was_drawn: dict[str, bool] = defaultdict(bool)
    for glyph in glyphs:
        font = glyph.run.font
        if not font.is_embedded and glyph.text.isalpha() and glyph.text > _LAST_LATIN_LETTER:
            was_drawn[font.name] |= glyph in inked
    return [
        f"its text in the font {brief(name)} is missing, as the PDF does not embed it: "
        "install a font for that script"
        for name, drawn in was_drawn.items()
        if not drawn
    ]


def _has_nonsense_codes(font: Font, glyphs: list[Glyph]) -> bool:
    if font.is_type3:
        unknown_count = sum(glyph.text == UNKNOWN for glyph in glyphs)
        if unknown_count >= _MIN_UNKNOWN_SHARE_OF_TYPE3 * len(glyphs):
            return True
    # One character may have several glyphs, such as a superior form. The one on the baseline speaks for it.
    by_rise = sorted(glyphs, key=lambda glyph: -abs(glyph.baseline - glyph.ink_bottom))
    samples = {glyph.text: glyph for glyph in by_rise}
    verdicts = Counter(_has_its_shape(glyph) for glyph in samples.values())
    misshapen = verdicts[False]
    if misshapen < 2:
        return False
    share = misshapen / (misshapen + verdicts[True])
    return share >= (_MIN_MISSHAPEN_SHARE if misshapen >= _MIN_MISSHAPEN else _MIN_MISSHAPEN_SHARE_OF_FEW)


def _has_its_shape(glyph: Glyph) -> bool | None:
    """Tells whether a glyph's ink lies where its character's must. It gives None if fonts differ in that."""
    top = (glyph.baseline - glyph.ink_top) / glyph.size
    bottom = (glyph.baseline - glyph.ink_bottom) / glyph.size
    if glyph.text in _ON_BASELINE:
        return abs(bottom) < _MAX_OVERSHOOT and top > _MIN_LETTER_HEIGHT
    if glyph.text in _LOW_MARKS:
        return top < _MAX_LOW_MARK_HEIGHT
    if glyph.text in _FLOATING_MARKS:
        return bottom > _MIN_FLOAT
    return None


def _hangs_too_low(glyph: Glyph) -> bool:
    hangs = glyph.ink_bottom - glyph.baseline > _MAX_DESCENT * glyph.size
    return hangs and glyph.text.isascii() and glyph.text.isalnum()


def _is_really_a_dash(glyph: Glyph) -> bool:
    is_flat = glyph.ink_bottom - glyph.ink_top < _MAX_DASH_HEIGHT * glyph.size
    return is_flat and glyph.text.isascii() and glyph.text not in _FLAT_SIGNS


def _broken_ligatures(glyphs: list[Glyph]) -> list[Glyph]:
    """Gives the glyphs of one font that are far too wide for the one letter that they are mapped to."""
    suspects = [glyph for glyph in glyphs if glyph.text in _LIGATURE_LETTERS]
    min_advances: dict[str, float] = {}
    for glyph in suspects:
        min_advances[glyph.text] = min(glyph.advance, min_advances.get(glyph.text, glyph.advance))

    # A page may have the ligature but not the plain letter. Then a narrow letter of the font is the measure.
    stem = min((glyph.advance for glyph in glyphs if glyph.text in ("i", "l")), default=None)
    broken = []
    for glyph in suspects:
        has_narrow_twin = glyph.advance > _MIN_LIGATURE_WIDTH * min_advances[glyph.text]
        is_wide_f = (
            glyph.text == "f" and stem and glyph.advance > max(_MAX_NARROW_ADVANCE, _MAX_F_TO_STEM * stem)
        )
        if (has_narrow_twin or is_wide_f) and _ascends(glyph):
            broken.append(glyph)
    return broken


def _ascends(glyph: Glyph) -> bool:
    """Tells a ligature from a small capital, which is also wider than its letter."""
    return glyph.baseline - glyph.ink_top > _MIN_ASCENDER_HEIGHT * glyph.size
