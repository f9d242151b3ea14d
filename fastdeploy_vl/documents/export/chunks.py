"""Packs a document into chunks for retrieval."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastdeploy_vl.documents.export.block import NOTICE, Block
from fastdeploy_vl.documents.export.passages import Heading, Passage, passages_of

# This is about 500 tokens. A chunk is longer only by its headings, or by a table, a formula or code.
MAX_CHUNK_CHARACTERS = 2000

_SEPARATOR = "\n\n"


def chunks_of(blocks: Iterable[Block], source: str) -> Iterator[dict[str, Any]]:
    """Yields a record for each chunk, with its text, the headings above it and the places it is from."""
    outline: list[Heading] = []
    for index, passages in enumerate(_group_passages(_all_passages(blocks))):
        for passage in passages:
            if passage.heading:
                outline = _enter_section(outline, passage.heading)
        places = dict.fromkeys(place for passage in passages for place in passage.places)
        yield {
            "source": source,
            "index": index,
            "headings": [heading.title for heading in outline],
            "text": _chunk_text(passages),
            "pages": sorted({page for page, _ in places}),
            "boxes": [{"page": page, "box": box} for page, box in places if box],
            "doubtful": any(passage.block.doubtful for passage in passages),
        }


def _chunk_text(passages: Sequence[Passage]) -> str:
    """Joins passages. A list item whose parent is in an earlier chunk moves out, or it would read as code."""
    pieces = []
    min_indent = passages[0].block.indent
    for index, passage in enumerate(passages):
        if index > 0:
            pieces.append(passage.block.separator_after(passages[index - 1].block))
        min_indent = min(min_indent, passage.block.indent)
        pieces.append(textwrap.indent(passage.text, " " * (passage.block.indent - min_indent)))
    return "".join(pieces)


def _all_passages(blocks: Iterable[Block]) -> Iterator[Passage]:
    for block in blocks:
        if block.category != NOTICE:
            yield from passages_of(block, MAX_CHUNK_CHARACTERS)


def _group_passages(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Yields the passages of each chunk."""
    group: list[Passage] = []
    length = 0
    for passage in passages:
        if group and _starts_new_chunk(passage, group[-1], length):
            yield group
            group = []
            length = 0
        group.append(passage)
        length += passage.block.indent + len(passage.text) + len(_SEPARATOR)
    if group:
        yield group


def _starts_new_chunk(passage: Passage, previous: Passage, chunk_length: int) -> bool:
    """Tells whether a passage starts a chunk. A heading or a caption stays with what it introduces."""
    if previous.heading:
        if passage.heading is None:
            return False
        is_subheading = passage.heading.level > previous.heading.level
        return not is_subheading
    if passage.heading:
        return True
    if passage.indivisible and previous.block.category == "Caption":
        return False
    return chunk_length + passage.block.indent + len(passage.text) > MAX_CHUNK_CHARACTERS


def _enter_section(outline: Sequence[Heading], heading: Heading) -> list[Heading]:
    """Returns the headings that are in force after a new one, from the highest level down."""
    parents = [parent for parent in outline if parent.level < heading.level]
    return [*parents, heading]
