"""Groups the remaining lines into paragraphs, and tells headings, items, captions and footnotes from text."""

from collections.abc import Mapping, Sequence

from fastdeploy_vl.core.elements import CAPTION, FOOTNOTE, LIST_ITEM, SECTION_HEADER, TEXT, Box
from fastdeploy_vl.documents.reading.captions import is_caption
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.flow import ENUMERATOR, Flow, has_bullet
from fastdeploy_vl.documents.reading.footnotes import Footnotes
from fastdeploy_vl.documents.reading.layout.block import Block
from fastdeploy_vl.documents.reading.layout.breaks import Breaks
from fastdeploy_vl.documents.reading.layout.headings import Headings
from fastdeploy_vl.documents.reading.lines import Line, body_size_of
from fastdeploy_vl.documents.reading.markers import is_bullet_of, with_rows_joined

_MIN_BODY_LINES = 4  # Fewer lines beside the tables and figures do not show the size of the body's type.


def paragraph_blocks(free: Sequence[Line], sheet: Sheet, marks: Sequence[Box]) -> list[Block]:
    """`marks` are the boxes of small drawn things, some of which are bullets."""
    lines = with_rows_joined(free, sheet.flow)
    flow = Flow(lines)
    body_size = body_size_of(lines) if len(lines) >= _MIN_BODY_LINES else sheet.body_size
    bulleted = {line for line in lines if any(is_bullet_of(mark, line) for mark in marks)}

    breaks = Breaks(lines, flow, body_size, bulleted)
    paragraphs = [paragraph for run in flow.runs(lines) for paragraph in breaks.paragraphs_in(run)]
    values = {label: line for line in lines if (label := flow.label_or_choice_before(line))}
    paragraphs = _with_values(paragraphs, values)

    headings = Headings(sheet, body_size)
    footnotes = Footnotes(lines, sheet.page.printed.rules)
    markers = {paragraph[0].words[0].text for paragraph in paragraphs}

    def category_of(paragraph: Sequence[Line]) -> str:
        first = paragraph[0]
        if has_bullet(first) or first in bulleted:
            return LIST_ITEM
        if is_caption(first):
            return CAPTION
        if first not in values and headings.has(paragraph):
            return SECTION_HEADER
        if footnotes.begins_with(first):
            return FOOTNOTE
        return LIST_ITEM if _is_enumerator(first.words[0].text, markers) else TEXT

    return [Block.of(category_of(paragraph), paragraph) for paragraph in paragraphs]


def _with_values(paragraphs: Sequence[list[Line]], values: Mapping[Line, Line]) -> list[list[Line]]:
    """Appends a form's value, or a choice, to the paragraph that ends with its label."""
    by_first_line = {paragraph[0]: paragraph for paragraph in paragraphs}
    for paragraph in sorted(paragraphs, key=lambda paragraph: paragraph[0].box[0]):
        while paragraph[0] in by_first_line and values.get(paragraph[-1]) in by_first_line:
            paragraph.extend(by_first_line.pop(values[paragraph[-1]]))
    return list(by_first_line.values())


def _is_enumerator(word: str, first_words: set[str]) -> bool:
    """Tells an item's number from an initial, as in "M. Curie", which no neighbouring letter accompanies."""
    if not ENUMERATOR.fullmatch(word):
        return False
    if len(word) == 2 and word[0].isupper() and word[1] == ".":
        return any(f"{chr(ord(word[0]) + step)}." in first_words for step in (-1, 1))
    return True
