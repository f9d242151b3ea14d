"""Finds what the PDF's words cannot tell, though the layout may be plain."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import (
    CODE,
    FORMULA,
    PICTURE,
    TABLE,
    TEXT,
    Box,
    area,
    around,
    expand,
)
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.layout.block import Block, NotPlain
from fastdeploy_vl.documents.reading.layout.characters import suspect_words
from fastdeploy_vl.documents.reading.layout.clusters import clusters_of
from fastdeploy_vl.documents.reading.layout.formulas import has_math
from fastdeploy_vl.documents.reading.lines import lies_in, words_in
from fastdeploy_vl.documents.reading.markers import is_bullet_of

_MAX_UNSOUND_SHARE = 0.1  # A page with a larger share of unsound characters has a broken font.
_MAX_OVERLAP = 0.25  # The boxes of two blocks may overlap by this many ems, as tight lines do.
_MAX_UNSOUND_BLOCKS = 1  # Where more blocks have such characters, the fault is the font's.

_BROKEN_FONT = "a font's characters cannot be believed"
_UNSOUND_WORD = "some characters cannot be believed"
_MATH_IN_TEXT = "a text has math that its characters do not tell"
_STACKED_SIGNS = re.compile("[∑∏∫√\u0302-\u0307\u20d7]")


def check_characters(sheet: Sheet) -> None:
    """Raises unless the page has words, and its fonts can be believed."""
    words = sheet.page.words
    if not sheet.lines:
        raise NotPlain("the page has no sound words")
    unsound = sum(len(word.text) for word in words if not word.sound)
    if unsound > _MAX_UNSOUND_SHARE * sum(len(word.text) for word in words):
        raise NotPlain(_BROKEN_FONT)
    # Only a reading of the whole page has enough words to speak against a font.
    suspects = suspect_words(sheet.lines)
    if suspects:
        raise NotPlain(f"a font may have wrong characters, as in {brief(suspects[0].text)}")


def with_doubts(blocks: Sequence[Block], sheet: Sheet, marks: Sequence[Box]) -> list[Block]:
    """Gives the blocks with a doubt for each that the model must read."""
    # Some words that are not sound have become bullets in the lines.
    in_lines = {word.box for word in words_in(sheet.lines) if word.sound}
    unsound = [word.box for word in sheet.page.words if not word.sound and word.box not in in_lines]
    # The box of a picture without any text may reach into that of a paragraph, and nothing is lost.
    pictures = [block for block in blocks if block.is_bare_picture]
    others = _with_overlaps_merged([block for block in blocks if block not in pictures], sheet)
    blocks = [*pictures, *(_judged(block, unsound, marks, sheet) for block in others)]
    for box in unsound:
        if not any(lies_in(box, expand(block.box, sheet.body_size)) for block in blocks):
            raise NotPlain(_BROKEN_FONT)
    if sum(block.doubt == _UNSOUND_WORD for block in blocks) > _MAX_UNSOUND_BLOCKS:
        raise NotPlain(_BROKEN_FONT)
    return blocks


def _judged(block: Block, unsound: Sequence[Box], marks: Sequence[Box], sheet: Sheet) -> Block:
    if block.doubt or block.category == PICTURE:
        return block
    reach = expand(block.box, sheet.body_size)
    is_unsound = any(lies_in(box, reach) for box in unsound)
    if has_math(block.lines) and block.category != CODE:
        if is_unsound or any(_STACKED_SIGNS.search(line.text) for line in block.lines):
            return replace(block, doubt=_MATH_IN_TEXT)
    elif any(lies_in(box, block.box) for box in unsound):
        return replace(block, doubt=_UNSOUND_WORD)

    for mark in marks:
        if lies_in(mark, block.box) and not any(is_bullet_of(mark, line) for line in block.lines):
            return replace(block, doubt="a text has a drawn sign")
    return block


def _with_overlaps_merged(blocks: Sequence[Block], sheet: Sheet) -> list[Block]:
    """Makes one region of blocks that run into each other, since their order is not plain."""
    merged = list(blocks)
    while True:
        clusters = clusters_of([block.box for block in merged], -_MAX_OVERLAP * sheet.body_size)
        if len(clusters) == len(merged):
            return merged
        merged = [_as_one([merged[index] for index in cluster]) for cluster in clusters]


def _as_one(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    largest = max(blocks, key=lambda block: area(block.box))
    lines = [line for block in blocks for line in block.lines]
    box = around(block.box for block in blocks)
    # The parts of a formula stand all over its paragraph. Anything else may be misjudged altogether.
    if not has_math(lines) or any(block.category == TABLE for block in blocks):
        raise NotPlain("its parts run into each other")
    category = largest.category if largest.category in (FORMULA, PICTURE) else TEXT
    return Block(category, box, lines, largest.doubt or _MATH_IN_TEXT)
