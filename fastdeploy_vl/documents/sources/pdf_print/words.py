"""Cuts a page's printed lines into words."""

import re
import statistics
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from fastdeploy_vl.core.elements import around
from fastdeploy_vl.documents.sources.pdf_print import bidi
from fastdeploy_vl.documents.sources.pdf_print.characters import SOFT_HYPHEN, is_mark
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph
from fastdeploy_vl.documents.sources.pdf_print.spacing import find_spaces
from fastdeploy_vl.documents.sources.printed import Shift, Word

# Type is smaller than its line's if it has less than this share of that size.
_MAX_SMALL_SIZE = 0.9
# Smaller type is raised or lowered from these distances on, in ems of its line. An index sinks only a little.
_MIN_RISE = 0.17
_MIN_SINK = 0.07
# Letters and digits of the line's own size need this distance, since fonts that are mixed may sit unevenly.
_MIN_FULL_SIZE_SHIFT = 0.22

_LINE_END_HYPHEN = re.compile("[-\u2010]$")
# Thai fonts draw the vowel "sara am" as two glyphs, and map the first of them to either character.
_SPLIT_SARA_AM = re.compile("[\u0e4d\u0e33]([\u0e48-\u0e4b]?)[\u0e32\u0e33]")


@dataclass(frozen=True)
class _Manner:
    """The style that all glyphs of a word have in common."""

    shift: Shift
    link: str
    struck: bool
    fixed_pitch: bool


def find_words(lines: list[list[Glyph]], first_line: int = 0) -> list[Word]:
    """Gives the words of lines whose glyphs run from left to right. Lines are numbered from `first_line`."""
    is_right_to_left = bidi.is_mostly_right_to_left([glyph for line in lines for glyph in line])
    words = []
    for number, line in enumerate(lines, first_line):
        items: list[bidi.Item] = []
        for glyph, has_space in zip(line, find_spaces(line), strict=True):
            items += [None, glyph] if has_space else [glyph]
        words += _words_of_line(bidi.in_reading_order(items, is_right_to_left), number)
    return words


def _words_of_line(items: list[bidi.Item], number: int) -> list[Word]:
    baseline, size = _main_type([glyph for glyph in items if glyph])
    groups: list[tuple[list[Glyph], _Manner, bool]] = []
    follows_space = True
    for glyph in items:
        if glyph is None:
            follows_space = True
            continue
        fixed_pitch = glyph.run.font.fixed_pitch
        manner = _Manner(_shift_of(glyph, baseline, size), glyph.link, glyph.struck, fixed_pitch)
        if follows_space or manner != groups[-1][1]:
            groups.append(([], manner, not follows_space))
        groups[-1][0].append(glyph)
        follows_space = False

    last_glyphs = groups[-1][0]
    return [
        _word(glyphs, manner, number, attached=attached, ends_line=glyphs is last_glyphs)
        for glyphs, manner, attached in groups
    ]


def _main_type(line: list[Glyph]) -> tuple[float, float]:
    """Gives the baseline and the size of a line's largest letters and digits."""
    letters = [glyph for glyph in line if glyph.text[0].isalnum()] or line
    size = max(glyph.size for glyph in letters)
    baselines = [glyph.baseline for glyph in letters if glyph.size > _MAX_SMALL_SIZE * size]
    return statistics.median_high(baselines), size


def _shift_of(glyph: Glyph, baseline: float, size: float) -> Shift:
    rise = (baseline - glyph.baseline) / size
    if glyph.size <= _MAX_SMALL_SIZE * size:
        min_rise, min_sink = _MIN_RISE, _MIN_SINK
    elif glyph.text[0].isalnum():
        min_rise = min_sink = _MIN_FULL_SIZE_SHIFT
    else:
        return Shift.NONE
    if rise >= min_rise:
        return Shift.RAISED
    return Shift.LOWERED if -rise >= min_sink else Shift.NONE


def _word(glyphs: list[Glyph], manner: _Manner, line: int, *, attached: bool, ends_line: bool) -> Word:
    # A soft hyphen that has come this far is drawn.
    text = "".join(glyph.text for glyph in glyphs).replace(SOFT_HYPHEN, "-")
    text = unicodedata.normalize("NFC", _SPLIT_SARA_AM.sub("\\1\u0e33", text))
    hyphenated = ends_line and _ends_with_hyphen_after_letter(text)
    if hyphenated:
        text = _LINE_END_HYPHEN.sub("-", text)

    # Punctuation is often set in another style than its word.
    letters = [glyph for glyph in glyphs if glyph.text[0].isalnum()] or glyphs
    typical = letters[len(letters) // 2]
    return Word(
        text=text,
        box=around(glyph.box for glyph in glyphs),
        font=typical.run.font.name,
        size=round(max(glyph.size for glyph in letters), 2),
        line=line,
        turn=typical.run.turn,
        shift=manner.shift,
        attached=attached,
        hyphenated=hyphenated,
        bold=_mostly(glyph.run.bold or glyph.doubled for glyph in letters),
        italic=_mostly(glyph.run.italic for glyph in letters),
        fixed_pitch=manner.fixed_pitch,
        struck=manner.struck,
        link=manner.link,
        sound=all(glyph.sound for glyph in glyphs) and not is_mark(text[0]),
    )


def _ends_with_hyphen_after_letter(text: str) -> bool:
    return len(text) > 1 and bool(_LINE_END_HYPHEN.search(text)) and (text[-2].isalpha() or is_mark(text[-2]))


def _mostly(votes: Iterable[bool]) -> bool:
    counted = list(votes)
    return 2 * sum(counted) > len(counted)
