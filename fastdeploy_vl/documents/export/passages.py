"""Cuts a block into passages: the headings, paragraphs and tables that chunks are packed from."""

import bisect
import itertools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fastdeploy_vl.documents.export.block import Block, Place
from fastdeploy_vl.documents.export.plain_text import without_inline_markup
from fastdeploy_vl.documents.export.splitting import MARKDOWN_PARSER

# A heading that does not start with "#" gets its level from its category.
_HEADING_LEVELS = {"Title": 1, "Section-header": 2}

_AFTER_SENTENCE = r"(?<=[.!?]\s)"
_AFTER_CJK_SENTENCE_OR_LINE = r"(?<=[\u3002\uff01\uff1f\n])"
_SENTENCE_BOUNDARY = re.compile(f"{_AFTER_SENTENCE}|{_AFTER_CJK_SENTENCE_OR_LINE}")


@dataclass(frozen=True)
class Heading:
    """A heading's level, where 1 is the highest, and its text without markup."""

    level: int
    title: str


@dataclass(frozen=True)
class Passage:
    """A piece of a block's Markdown that goes into a chunk whole."""

    text: str
    block: Block
    heading: Heading | None = None  # This is set if the passage is a heading.
    indivisible: bool = False  # A table, a formula or code is never cut, however long it is.
    places: tuple[Place, ...] = ()


def passages_of(block: Block, max_characters: int) -> Iterator[Passage]:
    """Yields a block's passages with the places that each is from. Prose is cut to `max_characters`."""
    passages = _split_block(block, max_characters)
    if len(block.parts) == 1:
        for passage in passages:
            yield replace(passage, places=tuple(block.places))
        return

    # Joined prose has a part for each page. Writing Markdown changes signs and spaces, so a position
    # in the text is measured by the letters and digits before it.
    page_breaks = list(itertools.accumulate(_count_alphanumerics(part) for part in block.parts[:-1]))
    start = 0
    for passage in passages:
        end = start + _count_alphanumerics(passage.text)
        first_part = bisect.bisect_right(page_breaks, start)
        last_part = max(bisect.bisect_left(page_breaks, end), first_part)
        yield replace(passage, places=tuple(block.places[first_part : last_part + 1]))
        start = end


def _count_alphanumerics(text: str) -> int:
    return sum(1 for character in text if character.isalnum())


def _split_block(block: Block, max_characters: int) -> Iterator[Passage]:
    markdown = block.markdown()
    if not markdown:
        return
    if block.category in _HEADING_LEVELS and not markdown.startswith("#"):
        title = without_inline_markup(markdown)
        yield Passage(markdown, block, Heading(_HEADING_LEVELS[block.category], title))
        return
    if block.tables():
        yield Passage(markdown, block, indivisible=True)
        return

    # A model without layout detection writes all its headings and paragraphs into one block.
    for text, heading in _split_markdown(markdown):
        if heading:
            yield Passage(text, block, heading)
        elif text.startswith(("$$", "```")):
            yield Passage(text, block, indivisible=True)
        else:
            for piece in _split_prose(text, max_characters):
                yield Passage(piece, block)


def _split_markdown(markdown: str) -> Iterator[tuple[str, Heading | None]]:
    """Yields each top-level paragraph, list and so on, along with its heading if it is one."""
    tokens = MARKDOWN_PARSER.parse(markdown)
    start_lines = {0}
    heading_by_line = {}
    for index, token in enumerate(tokens):
        if token.level > 0 or not token.map:
            continue
        line = token.map[0]
        start_lines.add(line)
        if token.type == "heading_open":
            level = int(token.tag.removeprefix("h"))
            heading_by_line[line] = Heading(level, without_inline_markup(tokens[index + 1].content))

    lines = markdown.split("\n")
    for start, end in itertools.pairwise(sorted({*start_lines, len(lines)})):
        text = "\n".join(lines[start:end]).strip("\n")
        yield text, heading_by_line.get(start)


def _split_prose(text: str, max_characters: int) -> Iterator[str]:
    """Cuts a text between sentences, and cuts a sentence that is too long by itself between words."""
    runs = []
    for sentence in _SENTENCE_BOUNDARY.split(text):
        if len(sentence) > max_characters:
            runs.extend(textwrap.wrap(sentence, max_characters, drop_whitespace=False))
        else:
            runs.append(sentence)

    piece = ""
    for run in runs:
        if len(piece) + len(run) > max_characters:
            yield piece.strip()
            piece = ""
        piece += run
    if piece.strip():
        yield piece.strip()
