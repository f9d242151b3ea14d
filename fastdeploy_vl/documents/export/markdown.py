"""A page's elements as Markdown."""

import re
import urllib.parse
from collections.abc import Mapping, Sequence

from fastdeploy_vl.core.elements import CHART, FORMULA, MARGINS, TABLE, Element
from fastdeploy_vl.documents.export import tables
from fastdeploy_vl.documents.export.prose import with_plain_signs
from fastdeploy_vl.documents.export.safety import safe_markdown, safe_math, split_fenced
from fastdeploy_vl.models.otsl import otsl_to_html

_DISPLAY = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\\\[((?:(?!(?<!\\)\\\[).)+?)(?<!\\)\\\]", re.DOTALL)
HTML_TABLE = re.compile(r"(<table[\s>].*?(?:</table>|\Z))", re.DOTALL | re.IGNORECASE)


def to_markdown(elements: Sequence[Element], pictures: Mapping[int, str], *, margins: bool) -> str:
    """`pictures` has relative paths by element index. `margins` keeps running headers and footers."""
    blocks = []
    for index, element in enumerate(elements):
        if margins or element.category not in MARGINS:
            if index in pictures:
                blocks.append(picture_link(pictures[index]))
            blocks.append(block_markdown(element.category, element.text.strip()))
    return "\n\n".join(filter(None, blocks))


def picture_link(path: str) -> str:
    return f"![]({urllib.parse.quote(path, errors='surrogateescape')})"


def block_markdown(category: str, text: str) -> str:
    if category == FORMULA:
        return _formula(text)
    if category in (TABLE, CHART):
        table = tables.table_markdown(otsl_to_html(text))
        if table := table or (tables.chart_markdown(text) if category == CHART else None):
            return table
    if "```" in text:  # a table or a delimiter may then be code
        return safe_markdown(text) if len(split_fenced(text)) > 1 else _prose(text)
    pieces = enumerate(HTML_TABLE.split(text))
    return "\n\n".join(
        filter(None, ((i % 2 and tables.table_markdown(p)) or _prose(p.strip()) for i, p in pieces))
    )


def _prose(text: str) -> str:
    text = re.sub(r"\A`(\$[^`]+\$)`\Z", r"\1", text)
    return safe_markdown(with_plain_signs(text))


def _formula(text: str) -> str:
    text = re.sub(r"\A```(?:latex|tex|math)?|```\Z", "", text).strip("` \n")
    text = re.sub(
        r"\\(?:documentclass|usepackage)(?:\[[^\[\]]*\])?\{[^{}]*\}|\\(?:begin|end)\{document\}", "", text
    ).strip()
    if whole := re.fullmatch(r"\$([^$]+)\$|\\\(((?:(?!\\\)).)+)\\\)", text, re.DOTALL):
        return _display(whole[1] or whole[2])
    if not _DISPLAY.search(text):
        bare = re.sub(
            r"\A(\$\$|\\\[)|\$\Z" if text.startswith(("$$", "\\[")) else r"\A\Z", "", text
        )  # cut off
        return _prose(text) if re.search(r"(?<!\\)\$|\\\(", bare) else _display(bare)
    pieces = _DISPLAY.split(text)
    blocks = [_display(p) if i % 3 else _prose(p.strip()) for i, p in enumerate(pieces) if p]
    return "\n\n".join(filter(None, blocks))


def _display(latex: str) -> str:
    """A blank line would end the block."""
    lines = [line.strip() for line in safe_math(latex).splitlines() if line.strip()]
    return "\n".join(["$$", *lines, "$$"]) if lines else ""
