"""A document in pieces for retrieval."""

import bisect
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastdeploy_vl.core.elements import Box
from fastdeploy_vl.documents.export.blocks import NOTICE, PARSER, Block

MOST_CHARACTERS = 2000  # about 500 tokens; only a table, a formula or code makes a longer chunk
_LEVELS = {"Title": 1, "Section-header": 2}  # for a heading that has no marks
_SENTENCE_END = re.compile(r"(?<=[.!?]\s)|(?<=[\u3002\uff01\uff1f\n])")


class _Piece(NamedTuple):
    text: str
    block: Block
    level: int = 0  # if it is a heading
    title: str = ""
    whole: bool = False  # never cut, and never parted from the caption before it
    places: Sequence[tuple[int, Box | None]] = ()


def chunks_of(blocks: Iterable[Block], source: str) -> Iterator[dict[str, Any]]:
    """A heading begins a chunk. Those that follow each other stay with the text under the last."""
    headings, held, size, count = dict[int, str](), list[_Piece](), 0, 0

    def chunk() -> dict[str, Any]:
        places = dict.fromkeys(place for piece in held for place in piece.places)
        return {
            "source": source,
            "index": count,
            "headings": list(headings.values()),
            "text": "\n\n".join(piece.text for piece in held),
            "pages": sorted({page for page, _ in places}),
            "boxes": [{"page": page, "box": box} for page, box in places if box],
            "doubtful": any(piece.block.doubtful for piece in held),
        }

    for piece in (piece for block in blocks if block.category != NOTICE for piece in _placed(block)):
        if held and piece.level:
            cut = not 0 < held[-1].level < piece.level
        else:
            introduced = held and (held[-1].level or (piece.whole and held[-1].block.category == "Caption"))
            cut = not introduced and size + len(piece.text) > MOST_CHARACTERS
        if held and cut:
            yield chunk()
            held, size, count = [], 0, count + 1
        if piece.level:
            headings = {level: title for level, title in headings.items() if level < piece.level} | {
                piece.level: piece.title
            }
        held.append(piece)
        size += len(piece.text) + 2
    if held:
        yield chunk()


def _placed(block: Block) -> Iterator[_Piece]:
    """Prose has a part for each page. Their letters and digits tell which of them a piece is from."""
    ends, done = list(itertools.accumulate(map(_letters, block.parts[:-1]))), 0
    for piece in _pieces(block):
        first, done = bisect.bisect_right(ends, done), done + _letters(piece.text)
        last = max(bisect.bisect_left(ends, done), first)
        yield piece._replace(places=block.places[first : last + 1] if ends else block.places)


def _letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def _pieces(block: Block) -> Iterator[_Piece]:
    """A model without a layout has its headings and paragraphs within one block."""
    if not (text := block.markdown()):
        return
    if block.category in _LEVELS and not text.startswith("#"):
        yield _Piece(text, block, _LEVELS[block.category], " ".join(text.split()))
        return
    if block.tables():
        yield _Piece(text, block, whole=True)
        return
    lines, tokens = text.split("\n"), PARSER.parse(text)
    starts = {token.map[0]: index for index, token in enumerate(tokens) if token.map and not token.level}
    edges = sorted({0, *starts, len(lines)})
    for start, end in itertools.pairwise(edges):
        own, token = (
            "\n".join(lines[start:end]).strip("\n"),
            tokens[starts[start]] if start in starts else None,
        )
        if token and token.type == "heading_open":
            words = (
                child.content or " " * child.type.endswith("break")
                for child in tokens[starts[start] + 1].children or ()
            )
            yield _Piece(own, block, int(token.tag[1]), "".join(words))
        elif own.startswith(("$$", "```")):
            yield _Piece(own, block, whole=True)
        else:
            yield from (_Piece(part, block) for part in _within_limit(own))


def _within_limit(text: str) -> Iterator[str]:
    """Cut between sentences, or failing that between words."""
    part = ""
    for sentence in _SENTENCE_END.split(text):
        long = len(sentence) > MOST_CHARACTERS
        for run in textwrap.wrap(sentence, MOST_CHARACTERS, drop_whitespace=False) if long else [sentence]:
            if len(part) + len(run) > MOST_CHARACTERS:
                yield part.strip()
                part = ""
            part += run
    yield from filter(None, [part.strip()])
