"""Puts glyphs together that a reader sees as one: a letter and its accents, or a box and its tick."""

import unicodedata

from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph

# TeX draws these as glyphs of their own, over or under a letter. Each has its combining form.
_COMBINING_FORMS = {
    "`": "\u0300", "\u02cb": "\u0300", "\xb4": "\u0301", "\u02ca": "\u0301", "^": "\u0302",
    "\u02c6": "\u0302",
    "~": "\u0303", "\u02dc": "\u0303", "\xaf": "\u0304", "\u02c9": "\u0304", "\u02d8": "\u0306",
    "\u02d9": "\u0307", "\xa8": "\u0308", "\u02da": "\u030a", "\u02dd": "\u030b", "\u02c7": "\u030c",
    "\xb8": "\u0327", "\u02db": "\u0328",
}  # fmt: skip
# An accent above takes the place of the dot.
_DOTLESS = {"\u0131": "i", "\u0237": "j"}
EMPTY_BOXES = frozenset("☐□❏❐❑❒◻")
TICKS = frozenset("✓✔✕✖✗✘√xX\xd7")

# An accent's letter is among this many glyphs before and after it, since a letter may have several accents.
_MAX_GLYPHS_APART = 3
# An accent's baseline is at most this many ems from its letter's. TeX raises it over a capital.
_MAX_RISE = 0.6
# The middle of a combining mark may miss its letter by this many ems.
_MAX_MARK_MISS = 0.3


def is_accent(glyph: Glyph) -> bool:
    return glyph.text in _COMBINING_FORMS or _is_combining(glyph)


def composed(glyphs: list[Glyph]) -> list[Glyph]:
    """Gives the glyphs without the accents and ticks, which become part of what they stand on."""
    absorbed: set[Glyph] = set()
    for index, glyph in enumerate(glyphs):
        if not is_accent(glyph):
            continue
        neighbours = glyphs[max(index - _MAX_GLYPHS_APART, 0) : index + _MAX_GLYPHS_APART + 1]
        base = _base_of(glyph, neighbours)
        if base:
            letter = _DOTLESS.get(base.text, base.text)
            base.absorb(glyph, letter + _COMBINING_FORMS.get(glyph.text, glyph.text))
            # The accent may be drawn first, and then it has the space that precedes its letter.
            base.space_before |= glyph.space_before and glyph.order < base.order
            absorbed.add(glyph)
    return [glyph for glyph in glyphs if glyph not in absorbed]


def with_ticks(glyphs: list[Glyph], overlapping: list[tuple[Glyph, Glyph]]) -> list[Glyph]:
    """Gives the glyphs with one ticked box for each tick that is drawn over an empty box."""
    ticks: set[Glyph] = set()
    for pair in overlapping:
        for box, tick in (pair, pair[::-1]):
            if box.text in EMPTY_BOXES and tick.text in TICKS:
                box.absorb(tick, "☒")
                ticks.add(tick)
    return [glyph for glyph in glyphs if glyph not in ticks]


def _is_combining(glyph: Glyph) -> bool:
    return unicodedata.category(glyph.text[0]) == "Mn"


def _base_of(accent: Glyph, neighbours: list[Glyph]) -> Glyph | None:
    """Finds the glyph that an accent stands over or under."""
    middle = (accent.ink_start + accent.ink_end) / 2

    def miss(glyph: Glyph) -> float:
        return max(glyph.start - middle, middle - glyph.end)

    candidates = [
        glyph
        for glyph in neighbours
        if not is_accent(glyph)
        and (glyph.text[0].isalpha() or not glyph.sound or _is_combining(accent))
        and glyph.run.degrees == accent.run.degrees
        and abs(glyph.baseline - accent.baseline) < _MAX_RISE * glyph.size
    ]
    base = min(candidates, key=miss, default=None)
    max_miss = _MAX_MARK_MISS * accent.size if _is_combining(accent) else 0
    return base if base and miss(base) < max_miss else None
