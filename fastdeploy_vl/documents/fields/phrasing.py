"""Cuts a page into phrases: from its PDF's words, and where it has none, from what the model read."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import CHART, FORMULA, PICTURE, Box, Element, size_of
from fastdeploy_vl.documents.export.plain_text import without_inline_markup
from fastdeploy_vl.documents.export.splitting import split_element
from fastdeploy_vl.documents.export.spreadsheets import grid_of
from fastdeploy_vl.documents.fields.keys import is_unspaced, key_of
from fastdeploy_vl.documents.fields.text import Phrase, Source, Token
from fastdeploy_vl.documents.reading.lines import is_filler
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.sources.printed import Shift, Word

_MIN_PRINTED_SHARE = 0.5  # An element with this share of its words in the print adds nothing to it.
_MAX_LETTER_GAP = 8  # The ideographs of a spread label, such as "合  计", are at most this many ems apart.

# Text without a box is laid out on a grid of this many pixels.
_LINE_HEIGHT = 26
_GRID_WIDTH = 1600
_LINE_PITCH = 1.3  # This is in ems,
_LETTER_WIDTH = 0.5  # and so is this.
_CELL_FILL = 0.8  # A cell's text takes at most this share of its column.

_BLOCK_MARKUP = re.compile(r"^\s*(?:#+|[-*]) |\\$")
_CELL_BREAK = re.compile(r"\t| {3,}")


def phrases_of(result: PageResult, words: Sequence[Word], *, is_transcript: bool) -> list[Phrase]:
    """`words` are those of the upright page. With `is_transcript`, a chat model wrote its elements."""
    printed = [_printed_phrase(result.number, line) for line in _printed_lines(words)]
    printed_key = key_of(" ".join(phrase.text for phrase in printed))
    top = result.size[1]  # Text without a box goes under the page.
    read: list[Phrase] = []
    for element in result.elements:
        rows = _rows_of(element)
        if not rows or _is_printed(rows, printed_key):
            continue
        if is_transcript and printed and element.doubt:
            continue  # Beside a PDF's own words, this is most likely a remark about the page.
        box = None if is_transcript else element.box
        if box is None:
            box = (0, top, _GRID_WIDTH, top + _LINE_HEIGHT * len(rows))
            top = box[3]
        source = Source.TRANSCRIPT if is_transcript else Source.READING
        read += _laid_out(rows, box, result.number, element, source)
    return printed + read


def _printed_lines(words: Sequence[Word]) -> list[list[Word]]:
    # A footnote's mark would pass for a digit of the amount before it.
    kept = [word for word in words if not (word.turn or is_filler(word) or _is_footnote_mark(word))]
    lines: list[list[Word]] = []
    for _, group in itertools.groupby(kept, key=lambda word: word.line):
        line = list(group)
        if not any(word.sound for word in line):
            continue
        if lines and _is_spread_label(lines[-1], line):
            lines[-1] += line
        elif lines and _is_upright_label(lines[-1], line):
            lines[-1] += [replace(word, box=lines[-1][0].box, attached=True) for word in line]
        else:
            lines.append(line)
    return lines


def _is_footnote_mark(word: Word) -> bool:
    return word.shift is Shift.RAISED and not word.text.isalpha() and word.text != "°"


def _is_spread_label(before: Sequence[Word], after: Sequence[Word]) -> bool:
    last = before[-1]
    first = after[0]
    is_level = abs(first.box[1] - last.box[1]) < last.size / 2
    is_near = 0 < first.box[0] - last.box[2] < _MAX_LETTER_GAP * last.size
    return is_level and is_near and _are_lone_ideographs([*before, *after])


def _is_upright_label(before: Sequence[Word], after: Sequence[Word]) -> bool:
    """Tells whether an ideograph continues a label that runs downwards, which then stands at its top."""
    top = before[0]
    depth = after[0].box[1] - top.box[1]
    is_under = abs(after[0].box[0] - top.box[0]) < top.size / 2 and 0 < depth < 2 * len(before) * top.size
    return is_under and _are_lone_ideographs([*before, *after])


def _are_lone_ideographs(words: Sequence[Word]) -> bool:
    return all(len(word.text) == 1 and is_unspaced(word.text) for word in words)


def _printed_phrase(page: int, words: Sequence[Word]) -> Phrase:
    text = ""
    tokens = []
    for word in words:
        if text and not word.attached:
            text += " "
        tokens.append(Token(len(text), len(text) + len(word.text), word.box))
        text += word.text

    doubt = ""
    if not all(word.sound for word in words):
        doubt = "some characters of its line cannot be believed"
    elif any(word.struck for word in words):
        doubt = "some of its line is struck through"
    size = max(statistics.median(word.size for word in words), 1)
    return Phrase(page, text, tokens, size, doubt=doubt)


def _rows_of(element: Element) -> list[list[str]]:
    """Gives an element's lines as plain text, each as a list of its cells."""
    if element.category in (PICTURE, CHART, FORMULA):
        return []
    rows: list[list[str]] = []
    for segment in split_element(element.category, element.text):
        if segment.rows:
            rows += ([" ".join(cell.split()) for cell in row] for row in grid_of(segment.rows))
            continue
        for line in segment.text.splitlines():
            cells = _CELL_BREAK.split(_BLOCK_MARKUP.sub("", line).strip(" "))
            rows.append([without_inline_markup(cell) for cell in cells])
    return [row for row in rows if any(row)]


def _is_printed(rows: Sequence[Sequence[str]], printed_key: str) -> bool:
    keys = [key_of(word) for row in rows for cell in row for word in cell.split()]
    return bool(printed_key) and sum(key in printed_key for key in keys) >= _MIN_PRINTED_SHARE * len(keys)


def _laid_out(
    rows: Sequence[Sequence[str]], box: Box, page: int, element: Element, source: Source
) -> Iterator[Phrase]:
    """Spreads the rows and their cells evenly over a box."""
    width, height = size_of(box)
    row_height = height / len(rows)
    size = max(row_height / _LINE_PITCH, 1)
    for row_index, row in enumerate(rows):
        top = round(box[1] + row_index * row_height)
        column_width = width / len(row)
        for column, text in enumerate(row):
            if not text:
                continue
            left = box[0] + column * column_width
            step = min(_LETTER_WIDTH * size, _CELL_FILL * column_width / len(text))
            tokens = []
            for word in re.finditer(r"\S+", text):
                start, end = word.span()
                word_box = (round(left + start * step), top, round(left + end * step) + 1, round(top + size))
                tokens.append(Token(start, end, word_box))
            yield Phrase(page, text, tokens, size, source, element.box, element.doubt)
