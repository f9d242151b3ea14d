"""Builds an element's text from the PDF's words, and keeps from the model only what they cannot tell.

That is its math, its reading of words whose characters are not sound (cannot be trusted), and its reading of
ink that the PDF has no words for.

Both texts are cut into units and aligned, as in a diff. A unit is a word, one character of a script without
spaces, or a piece of math. A gap is what lies between two aligned pairs.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rapidfuzz.distance import Indel

from fastdeploy_vl.documents.reading.letters import UNSPACED, Stretch, folded, latin_width, letters_of
from fastdeploy_vl.documents.reading.lines import Line
from fastdeploy_vl.documents.reading.merging.broken_words import with_broken_words_closed
from fastdeploy_vl.documents.reading.merging.math_check import Verdict, judge_math
from fastdeploy_vl.documents.reading.merging.spans import Span
from fastdeploy_vl.documents.sources.printed import Word

# This tells whether there is ink without words for this many letters, after one word and before another.
# None in place of a word leaves that side unbounded.
InkBetween = Callable[[Word | None, Word | None, int], bool]

_MIN_SIMILARITY = 0.6  # Two words that share this much of their letters are the same word, misread.
_MIN_LENGTH_SHARE = 0.8  # The one that was read also has this share of the printed length.
MAX_ADDRESS_WIDTH = 12  # Narrower lines, in ems, are seldom running text.
_UNIT = re.compile(rf"(\s*)([{UNSPACED}]|[^\s{UNSPACED}]+)")
_ENDS_UNSPACED = re.compile(rf"[{UNSPACED}]$")
_STARTS_UNSPACED = re.compile(rf"[{UNSPACED}]")
_WEB_ADDRESS = re.compile(r"\W*(?:https?://|www\.)\S*[._=?&]|\W*https?:")
_JOINING_DASH = re.compile(r"\S[-\u2010\u2013\u2014/]$")


class _ReadUnit(NamedTuple):
    """A word or a piece of math of the model's."""

    characters: str
    latex: str  # This is empty unless it is math.
    space: str  # This stands before it: nothing, a space or a line break.


def spelled(lines: Sequence[Line], read: Sequence[Stretch], ink_between: InkBetween) -> list[Span]:
    """Gives the spans of these lines, which the model read as `read`."""
    printed = _printed_spans(lines)
    units = _units_of(read)
    # Where the PDF has only some typed words on a scan, the punctuation around them is ink too.
    is_mostly_ink = len(units) > 2 * len(printed) and ink_between(None, None, 1)
    spans: list[Span] = []
    read_at = printed_at = 0  # These index the first unit on each side after the last pair.
    for read_index, printed_index in _pairs(units, printed):
        before = printed[printed_at - 1].word if printed_at else None
        after = printed[printed_index].word if printed_index < len(printed) else None
        gap = printed[printed_at:printed_index]
        spans += _gap_spans(units[read_at:read_index], gap, partial(ink_between, before, after))
        if printed_index < len(printed):
            spans.append(_paired_span(units[read_index], printed[printed_index], is_mostly_ink))
        read_at = read_index + 1
        printed_at = printed_index + 1
    return with_broken_words_closed(spans, "".join(stretch.characters for stretch in read))


def _printed_spans(lines: Sequence[Line]) -> list[Span]:
    """Cuts the words as `_units_of` cuts the model's text."""
    spans: list[Span] = []
    for line in lines:
        for index, word in enumerate(line.words):
            space = "" if word.attached else " "
            if index == 0 and spans:
                space = _space_at_line_break(spans[-1], line)
            for inner_space, text in _UNIT.findall(word.text):
                spans.append(Span(text, inner_space or space, word, line, is_unreadable=not word.sound))
                space = ""
    return spans


def _space_at_line_break(last: Span, line: Line) -> str:
    """Gives what joins a line to the span before it: nothing, a space or a line break."""
    assert last.line
    is_further_down = line.middle - last.line.middle > line.size / 2
    is_beside = abs(line.middle - last.line.middle) <= line.size / 2
    if is_beside:
        return " "
    if _ENDS_UNSPACED.search(last.text) or _STARTS_UNSPACED.match(line.text):
        return ""
    # A web address breaks after a sign. A full stop before a capital ends the sentence instead.
    if _WEB_ADDRESS.fullmatch(last.text) and not (last.text.endswith(".") and line.text[0].isupper()):
        return ""
    # The lines of a postal address stay apart.
    is_short = max(last.line.width, line.width) < MAX_ADDRESS_WIDTH * line.size
    if is_short and not line.text[0].islower() and last.text[-1].isalnum() and is_further_down:
        return "\n"
    is_hyphenated = last.word is not None and last.word.hyphenated
    return "" if is_hyphenated or (is_further_down and _JOINING_DASH.search(last.text)) else " "


def _units_of(read: Sequence[Stretch]) -> list[_ReadUnit]:
    units = []
    space = " "
    for stretch in read:
        if stretch.latex:
            units.append(_ReadUnit(stretch.characters, stretch.latex, space))
            space = ""
            continue
        for blank, text in _UNIT.findall(stretch.characters):
            units.append(_ReadUnit(text, "", "\n" if "\n" in blank else blank[:1]))
        space = " " if stretch.characters[-1:].isspace() else ""
    return units


def _comparison_key(text: str) -> str:
    return letters_of(text) or folded(text)


def _pairs(units: Sequence[_ReadUnit], printed: Sequence[Span]) -> Iterator[tuple[int, int]]:
    """Yields the indices of the words that correspond, and lastly those of the two ends."""
    read_keys = [None if unit.latex else _comparison_key(unit.characters) for unit in units]
    printed_keys = [_comparison_key(span.text) for span in printed]

    def are_alike(read_index: int, printed_index: int) -> bool:
        key = read_keys[read_index]
        # A shorter word may be only the first or last part of the printed one.
        if len(units[read_index].characters) < _MIN_LENGTH_SHARE * len(printed[printed_index].text):
            return False
        return Indel.normalized_similarity(key or "", printed_keys[printed_index]) >= _MIN_SIMILARITY

    read_at = printed_at = 0
    for block in Indel.opcodes(read_keys, printed_keys).as_matching_blocks():
        # The equal words are extended by similar ones, first forwards and then backwards.
        while read_at < block.a and printed_at < block.b and are_alike(read_at, printed_at):
            yield read_at, printed_at
            read_at += 1
            printed_at += 1
        similar = 0
        room = min(block.a - read_at, block.b - printed_at)
        while similar < room and are_alike(block.a - similar - 1, block.b - similar - 1):
            similar += 1
        for offset in range(-similar, block.size):
            yield block.a + offset, block.b + offset
        read_at = block.a + block.size
        printed_at = block.b + block.size
    yield len(units), len(printed)


def _paired_span(unit: _ReadUnit, span: Span, is_mostly_ink: bool) -> Span:
    """Gives the span for an aligned pair: the printed one, mended from the model's unit where it must be."""
    word = span.word
    assert word
    if unit.space == "\n" and span.space and span.line and word is span.line.words[0]:
        span = replace(span, space="\n")
    if is_mostly_ink and unit.characters.strip(",.;:!?()") == span.text:
        return replace(span, text=unit.characters)
    if not span.is_unreadable:
        return span
    text = unit.characters
    if word.hyphenated and not text.endswith("-"):
        return span  # The model has the whole word here, of which this is only the first half.
    if len(text) < len(span.text):
        return span  # The model has skipped a glyph.
    return replace(span, text=text, is_unreadable=False)


def _gap_spans(
    units: Sequence[_ReadUnit], printed: Sequence[Span], has_ink_for: Callable[[int], bool]
) -> list[Span]:
    """Gives the spans for a gap. The PDF's win, unless the model's add math, unreadable words or ink."""
    if not units:
        return list(printed)
    if any(unit.latex for unit in units) and printed:
        verdict = judge_math(
            [Stretch(unit.characters, unit.latex) for unit in units], units[0].space, printed
        )
        if verdict is not Verdict.WRONG:
            is_doubted = verdict is Verdict.DOUBTFUL
            return [replace(span, is_doubted=is_doubted) for span in _read_spans(units, printed)]
    if _reads_every_glyph(units, printed) and _has_all_sound_words(units, printed):
        return _read_spans(units, printed)

    read_letters = letters_of("".join(unit.characters for unit in units))
    printed_letters = letters_of("".join(span.text for span in printed))
    surplus = latin_width(read_letters) - latin_width(printed_letters)
    has_more = surplus > 0 or not printed
    if has_more and _has_all_sound_words(units, printed) and has_ink_for(max(surplus, 1)):
        return _read_spans(units, printed)
    return list(printed)


def _reads_every_glyph(units: Sequence[_ReadUnit], printed: Sequence[Span]) -> bool:
    """Tells whether there are words that are not sound, and the model has read enough to stand for them."""
    glyphs = sum(len(span.text.removesuffix("-")) for span in printed)
    return (
        any(span.is_unreadable for span in printed) and sum(len(unit.characters) for unit in units) >= glyphs
    )


def _has_all_sound_words(units: Sequence[_ReadUnit], printed: Sequence[Span]) -> bool:
    """Tells whether the model's text has the sound words among these, so that taking it loses none."""
    read = letters_of("".join(unit.characters for unit in units))
    return all(letters_of(span.text) in read for span in printed if not span.is_unreadable)


def _read_spans(units: Sequence[_ReadUnit], printed: Sequence[Span]) -> list[Span]:
    """Turns the model's units into spans that take the place of the printed ones."""
    line = printed[0].line if printed else None
    spans = [
        Span(unit.latex or unit.characters, unit.space, line=line, is_math=bool(unit.latex)) for unit in units
    ]
    if printed:
        spans[0] = replace(spans[0], space=printed[0].space)
    return spans
