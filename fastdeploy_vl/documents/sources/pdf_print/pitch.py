"""Tells a font's pitch from its glyphs, since its name may say nothing and its flags may be wrong."""

from collections import defaultdict

from fastdeploy_vl.documents.sources.pdf_print.characters import is_unspaced
from fastdeploy_vl.documents.sources.pdf_print.fonts import Font
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph

_NARROW_LETTERS = frozenset("il")
_WIDE_LETTERS = frozenset("abdehmnopuw")
# In a font of fixed pitch, a narrow letter advances by at least this share of a wide one. Otherwise by half.
_MIN_FIXED_SHARE = 0.9
# The Latin letters of a Chinese or Japanese font advance by half an em. A typewriter's advance by more.
_MIN_TYPEWRITER_ADVANCE = 0.51


def measure_pitches(glyphs: list[Glyph]) -> None:
    """Corrects `fixed_pitch` for each font whose glyphs settle it."""
    samples: dict[Font, dict[str, Glyph]] = defaultdict(dict)
    for glyph in glyphs:
        if glyph.sound:
            samples[glyph.run.font][glyph.text] = glyph

    for font, by_text in samples.items():
        narrow = [by_text[letter].advance for letter in _NARROW_LETTERS & by_text.keys()]
        wide = [by_text[letter].advance for letter in _WIDE_LETTERS & by_text.keys()]
        if any(is_unspaced(text) for text in by_text):
            font.fixed_pitch = False
        elif narrow and wide:
            is_even = min(narrow) >= _MIN_FIXED_SHARE * min(wide)
            font.fixed_pitch = is_even and (font.fixed_pitch or min(narrow) >= _MIN_TYPEWRITER_ADVANCE)
