"""A document as a run of blocks, whose paragraphs and tables go on across page breaks."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from markdown_it import MarkdownIt
from markdown_it.rules_block.table import escapedSplit

from fastdeploy_vl.core.elements import CHART, LIST_ITEM, MARGINS, TABLE, TEXT, Box, Element
from fastdeploy_vl.core.tables import Cell, Rows
from fastdeploy_vl.documents.export import tables
from fastdeploy_vl.documents.export.markdown import HTML_TABLE, block_markdown, picture_link
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.models.otsl import otsl_to_html

PicturePaths = Mapping[tuple[int, int], str]
NO_PICTURES: PicturePaths = {}
PARSER = MarkdownIt("commonmark").enable("table")
NOTICE = "Notice"  # a comment of ours, and none of the document's text

_ASIDES = (*MARGINS, "Footnote")  # they may stand between the halves of a block
_GOES_ON = r"(?:continued|cont['\u2019]?d\.?|cont\.|suite|fortsetzung|续表?)"
_CONTINUED = re.compile(  # "Prices (continued)", "Table 2, continued", "Continued on page 3"
    rf"[(\[\uff08]{_GOES_ON}[)\]\uff09]|续表"
    rf"|^\W*(?:(?:table|tabelle|figure) \S+\W+|.*[-,:\u2013\u2014] |to be )?{_GOES_ON}"
    r"(?: (?:on|from|overleaf|auf|von)\b.*)?\W*$",
    re.IGNORECASE,
)
_MARKED = re.compile(r"#|\||```|\$\$|<|[-*+•] |\(?\w{1,3}[.)] ")  # the start of a line that is no plain prose
_ADDRESS = re.compile(r"\S*(://|@|www\.)")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_NUMBER = re.compile(r"(?:[A-Z]{3} ?)?\W*\d[\d\W]*\w{0,3}")
_MARKUP = re.compile(r"\\([*_$~`\\])|(?<!\w)\*\*|\*\*(?!\w)")  # escapes, and bold
_LABELLED = re.compile(r"[^:]{1,30}: .{0,40}\d\S*")
_HYPHENATED = ("self", "well", "half", "quasi")
_SENTENCE_WORDS = 12  # fewer without a full stop may be a line of an address or a label


@dataclass
class Block:
    category: str
    parts: list[str]  # of its text, as its elements have it
    places: list[tuple[int, Box | None]]  # pages and boxes
    picture: str | None = None
    rows: Rows | None = None  # if it is one table and nothing else
    doubtful: bool = False

    def markdown(self) -> str:
        if self.category == NOTICE:
            return self.parts[0]
        if self.rows and len(self.places) > 1:
            return tables.rows_markdown(self.rows)
        text = block_markdown(self.category, "".join(self.parts))
        return "\n\n".join(filter(None, [self.picture and picture_link(self.picture), text]))

    def tables(self) -> list[Rows]:
        if self.rows or self.category not in (TABLE, CHART):
            return [self.rows] if self.rows else []
        found = [rows for _, rows, _ in tables.read_tables(otsl_to_html(self.parts[0]))]
        return found or list(filter(None, [tables.chart_rows(self.parts[0])]))


def blocks_of(
    pages: Iterable[PageResult], *, margins: bool, markers: bool = False, pictures: PicturePaths = NO_PICTURES
) -> Iterator[Block]:
    """From pages as the JSON has them. Only a page's last blocks wait for the next one."""
    held: list[Block] = []  # a page's last block, and the asides after it
    previous = 0
    for page in pages:
        number = page.number
        own = [
            block
            for index, element in enumerate(page.elements)
            for block in _split(element, number, pictures.get((number, index)))
        ]
        if (
            held
            and number == previous + 1
            and (first := _first_of_body(own)) is not None
            and _join(held[0], own[first])
        ):
            del own[first]
        else:
            yield from _shown(held, margins)
            held = []
        notices = [f"<!-- page {number} -->"] * markers + [f"<!-- page {number} could not be read -->"] * (
            page.failed
        )
        held += [Block(NOTICE, [text], [(number, None)]) for text in notices]
        # A block that was joined stays the last one, if this page has nothing else.
        body = [index for index, block in enumerate(own, len(held)) if not _is_aside(block)]
        held, last = held + own, body[-1] if body else 0
        yield from _shown(held[:last], margins)
        held, previous = held[last:], number
    yield from _shown(held, margins)


def markdown_of(blocks: Iterable[Block]) -> Iterator[str]:
    texts = filter(None, (block.markdown().strip("\n") for block in blocks))
    return ("\n" * bool(index) + text + "\n" for index, text in enumerate(texts))


def page_markdown(page: PageResult, *, margins: bool) -> str:
    """Gives one page's Markdown as a document would have it, without the last line break."""
    if page.failed:
        return ""
    return "".join(markdown_of(blocks_of([page], margins=margins))).removesuffix("\n")


def _shown(blocks: Iterable[Block], margins: bool) -> Iterator[Block]:
    return (block for block in blocks if margins or block.category not in MARGINS)


def _is_aside(block: Block) -> bool:
    """Such as a footer, or "Table 2 (continued)"."""
    text = block.parts[0]
    return block.category in _ASIDES or (
        len(text) < 80 and not block.rows and bool(_CONTINUED.search(text)) and not text[:1].islower()
    )


def _first_of_body(blocks: Sequence[Block]) -> int | None:
    return next((index for index, block in enumerate(blocks) if not _is_aside(block)), None)


def _split(element: Element, page: int, picture: str | None) -> Iterator[Block]:
    """A model without a layout writes its tables into the page's one text."""
    category, text, box = (
        element.category,
        element.text.strip(),
        element.box,
    )
    pieces: Iterable[tuple[str, Rows | None]] = [(text, _sole_table(text) if category == TABLE else None)]
    if category == TEXT and "```" not in text and re.search(r"\||<table", text, re.IGNORECASE):
        pieces = _around_tables(text)
    for piece, rows in pieces:
        if piece.strip() or picture:
            yield Block(
                category,
                [piece.strip()],
                [(page, box)],
                picture,
                rows,
                bool(element.doubt),
            )


def _sole_table(text: str) -> Rows | None:
    match tables.read_tables(otsl_to_html(text)):
        case [("", rows, "")]:
            return list(itertools.dropwhile(lambda row: not row, rows))
    return None


def _around_tables(text: str) -> Iterator[tuple[str, Rows | None]]:
    for index, piece in enumerate(HTML_TABLE.split(text)):
        if index % 2:
            yield piece, _sole_table(piece)
            continue
        lines, done = re.split(r"\r\n|\r|\n", piece), 0
        for token in PARSER.parse(piece):
            if token.type == "table_open" and token.map and not token.level:
                yield "\n".join(lines[done : token.map[0]]), None
                start, done = token.map
                yield _pipe_table(lines[start:done])
        yield "\n".join(lines[done:]), None


def _pipe_table(lines: Sequence[str]) -> tuple[str, Rows]:
    """Markdown drops the cells beyond the header's, so a table with such cells is written again, wider."""
    texts = [escapedSplit(re.sub(r"^\||(?<!\\)\|$", "", line.strip())) for line in (lines[0], *lines[2:])]
    width = max(map(len, texts))
    rows = [
        [Cell(html.unescape(_MARKUP.sub(r"\1", text.strip()))) for text in row + [""] * (width - len(row))]
        for row in texts
    ]
    return "\n".join(lines) if width == len(texts[0]) else tables.rows_markdown(rows), rows


def _join(block: Block, rest: Block) -> bool:
    """Adds `rest` to `block`, if that is what it goes on from."""
    if block.rows and rest.rows:
        if (rows := _further_rows(block.rows, rest.rows)) is None:
            return False
        block.rows += rows
    elif block.category in (TEXT, LIST_ITEM) and rest.category == TEXT and not (block.rows or rest.rows):
        if (halves := _joined_prose(block.parts[-1], rest.parts[0], block.category == LIST_ITEM)) is None:
            return False
        block.parts[-1:] = halves
    else:
        return False
    block.places += rest.places
    block.doubtful |= rest.doubtful
    return True


def _joined_prose(first: str, second: str, in_list: bool) -> list[str] | None:
    """A sentence must plainly be unfinished: two paragraphs as one are worse than one as two."""
    last_line = first.rpartition("\n")[2]
    if not (last_line and second) or _MARKED.match(second) or _ADDRESS.match(second):
        return None
    if last_line.startswith(("#", "|", "```", "$$")) or (
        _MARKED.match(last_line) and not in_list and not second[0].islower()
    ):
        return None
    end, start = first[-1], second[0]
    if end == "-" and first[-2:-1].isalpha() and start.isalpha():
        whole = last_line.split()[-1] + next(iter(re.findall(r"\w+", second)), "")
        keeps_hyphen = (
            not start.islower()
            or whole.lower() in f"{first} {second}".lower()
            or whole.lower().partition("-")[0] in _HYPHENATED
        )
        return [first if keeps_hyphen else first[:-1], second]
    if _UNSPACED.match(end):
        return [first, second] if (end.isalpha() or end in "\uff0c\u3001") and len(last_line) >= 20 else None
    if _LABELLED.fullmatch(last_line) or not (end.isalnum() or end in ",;)%\u2013\u2014"):
        return None
    words = first.rpartition("\n\n")[2].split()
    long_enough = len(words) >= _SENTENCE_WORDS and (
        end == "," or (words[-1].isalpha() and not words[-1][0].isupper())
    )
    return [first, " " + second] if second.split()[0].islower() or (long_enough and start.isalnum()) else None


def _further_rows(rows: Rows, more: Rows) -> Rows | None:
    """Those of `more` without a repeated header. None if it is another table."""
    if sum(cell.columns for cell in rows[0]) != sum(cell.columns for cell in more[0]):
        return None
    header = rows[: max(sum(1 for _ in itertools.takewhile(lambda row: all(c.header for c in row), rows)), 1)]
    if repeated := sum(itertools.takewhile(bool, map(_same_text, header, more))):
        return more[repeated:]
    # Models mark a page's first row as a header, whatever it is. So numbers tell more than that mark.
    above, first, *body = (list(map(_number_form, row)) for row in (rows[0], more[0], *rows[-3:]))
    goes_on = (
        any(a and a == b for row in body for a, b in zip(first, row, strict=False))
        and (first != above or not rows[0][0].header)
        if any(body[-1])
        else not any(cell.header for cell in more[0])
    )
    if not goes_on:
        return None
    return [[Cell(cell.text, cell.rows, cell.columns) for cell in more[0]], *more[1:]]


def _number_form(cell: Cell) -> str:
    if not _NUMBER.fullmatch(text := cell.text.strip()):
        return ""
    return (
        "year"
        if re.fullmatch(r"(19|20)\d\d", text)
        else "decimal"
        if re.search(r"[.,]\d\d?\b", text)
        else "whole"
    )


def _same_text(one: Sequence[Cell], other: Sequence[Cell]) -> bool:
    return [cell.text.casefold().split() for cell in one] == [cell.text.casefold().split() for cell in other]
