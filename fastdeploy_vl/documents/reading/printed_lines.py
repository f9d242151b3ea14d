"""Turns the record of a printed page into lines, with the signs that are drawn and not set in type."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import Box, around, size_of
from fastdeploy_vl.documents.reading.lines import MIN_LEADER_DOTS, Line, lies_in
from fastdeploy_vl.documents.reading.printed_markers import with_checkboxes, with_plain_bullets
from fastdeploy_vl.documents.reading.stacked_fractions import with_fractions
from fastdeploy_vl.documents.sources.printed import Printed, Word

_MIN_SOUND_SHARE = 0.5  # A line with a smaller share of sound characters is mere ink, as on a scan.
_MAX_UNDERSCORE_WIDTH = 0.8  # A wider rule between two words, in ems, is a blank to fill in.
_MAX_DASH_PIXELS = 60  # No drawn underscore or minus is wider in any usual type.
_MINUS_HEIGHTS = (0.15, 0.5)  # A minus lies this many ems above the baseline.
_LONG_LEADER = re.compile(r"\.{8,}")
_SHORT_LEADER = "." * MIN_LEADER_DOTS


def lines_of(printed: Printed) -> list[Line]:
    """Gives the lines whose words can be believed. A drawn checkbox becomes a word, such as ☒."""
    dashes = [box for box in [*printed.rules, *printed.pictures] if _is_dash(box)]
    all_words = with_plain_bullets(with_fractions(printed.words, printed.rules))
    lines: list[Line] = []
    for _, group in itertools.groupby(all_words, key=lambda word: word.line):
        words = _with_whole_leaders(
            [part for word in group for part in _split_at_leader(_with_double_quotes(word))]
        )
        words = _with_underscores([_with_minus(word, dashes) for word in words], dashes)
        sound = sum(len(word.text) for word in words if word.sound)
        if sound >= _MIN_SOUND_SHARE * sum(len(word.text) for word in words):
            lines.append(Line(words, len(lines)))
    return with_checkboxes(lines, printed) if lines else []


def _with_double_quotes(word: Word) -> Word:
    """Joins two single quotation marks, which some fonts print for a double one."""
    text = word.text.replace("\u2018\u2018", "\u201c").replace("\u2019\u2019", "\u201d")
    return word if text == word.text else replace(word, text=text)


def _split_at_leader(word: Word) -> list[Word]:
    """Makes a short word of its own from a long row of dots, as in `Scope..........3`."""
    leader = _LONG_LEADER.search(word.text)
    if not leader or word.turn:
        return [word]

    # The letters on both sides have about their usual width, and the dots have the rest.
    left, top, right, bottom = word.box
    before, after = word.text[: leader.start()], word.text[leader.end() :]
    start = min(round(left + len(before) * word.size / 2), right)
    end = max(round(right - len(after) * word.size / 2), start)
    parts = [
        replace(word, text=before, box=(left, top, start, bottom), hyphenated=False),
        replace(word, text=_SHORT_LEADER, box=(start, top, end, bottom), attached=False, hyphenated=False),
        replace(word, text=after, box=(end, top, right, bottom), attached=False),
    ]
    return [part for part in parts if part.text]


def _is_dash(box: Box) -> bool:
    width, height = size_of(box)
    return 2 * height <= width < _MAX_DASH_PIXELS


def _with_minus(word: Word, dashes: Sequence[Box]) -> Word:
    """Gives a number the minus that is drawn right before it."""
    if not word.text[0].isdigit():
        return word
    left, top, right, bottom = word.box
    lowest, highest = _MINUS_HEIGHTS
    for dash in dashes:
        height = (bottom - (dash[1] + dash[3]) / 2) / word.size
        is_before = (
            -1 <= left - dash[2] <= word.size / 4 and size_of(dash)[0] < _MAX_UNDERSCORE_WIDTH * word.size
        )
        if is_before and lowest <= height <= highest:
            return replace(word, text=f"\u2212{word.text}", box=(dash[0], top, right, bottom))
    return word


def _with_whole_leaders(words: list[Word]) -> list[Word]:
    """Makes one word of each row of dots with spaces between them."""
    joined = []
    for is_dot, group in itertools.groupby(words, key=lambda word: word.text in (".", "·")):
        run = list(group)
        if is_dot and len(run) >= MIN_LEADER_DOTS:
            run = [replace(run[0], text=_SHORT_LEADER, box=around(word.box for word in run), attached=False)]
        joined += run
    return joined


def _with_underscores(words: list[Word], dashes: Sequence[Box]) -> list[Word]:
    """Joins the words between which an underscore is drawn as a rule, as TeX does."""
    joined = words[:1]
    for word in words[1:]:
        last = joined[-1]
        baseline = min(last.box[3], word.box[3])
        tolerance = round(word.size / 4)
        gap = (last.box[2], baseline - tolerance // 2, word.box[0], baseline + tolerance)
        max_width = _MAX_UNDERSCORE_WIDTH * word.size
        if any(lies_in(rule, gap) and size_of(rule)[0] < max_width for rule in dashes):
            joined[-1] = replace(
                last,
                text=f"{last.text}_{word.text}",
                box=around([last.box, word.box]),
                hyphenated=word.hyphenated,
                sound=last.sound and word.sound,
            )
        else:
            joined.append(word)
    return joined
