"""Renders a page's elements as HTML that is safe to show, with formulas as MathML."""

import contextlib
import html
import re
from collections.abc import Mapping
from typing import Any

import nh3
from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.core.tables import INLINE_TAGS
from fastdeploy_vl.documents.export.markdown import block_markdown

# A longer formula is not converted, which bounds the time that one can take.
_MAX_FORMULA_CHARACTERS = 10_000
# Nor is a formula that defines macros, since they can expand without bound.
_MACRO_DEFINITION = re.compile(r"\\(?:(?:re)?newcommand|def|newenvironment|DeclareMathOperator)")
# The converter sets a single letter in italics unless a space stands here.
_BEFORE_UPRIGHT_LETTER = re.compile(r"(?<=\\mathrm\{)(?=[a-zA-Z]\})")

# This matches what stands between two dollar signs that are currency signs, as in "$5 or $9".
_TEXT_BETWEEN_PRICES = re.compile(
    r"(?=[)\],/]|.*\s[^\W\d]{2})"  # It starts with punctuation, or has a word after a space,
    r"[^\\^_=]*"  # and it has no LaTeX command or operator.
)
_HTML_CELL = re.compile(r"(?P<tag><t[dh](?: \w+=\"\d+\")*>)(?P<content>.*?)(?=</t[dh]>)")
# In a cell, math must have a command or an operator, and a dollar sign before a digit does not close it.
_CELL_MATH = re.compile(r"\$(?P<latex>[^$<>]*[\\^_=][^$<>]*)\$(?!\d)")

# The sanitizer removes every tag and attribute that is not listed here.
_MATHML_TAGS = {
    "math",
    "menclose",
    "mfrac",
    "mi",
    "mn",
    "mo",
    "mover",
    "mpadded",
    "mphantom",
    "mroot",
    "mrow",
    "mspace",
    "msqrt",
    "mstyle",
    "msub",
    "msubsup",
    "msup",
    "mtable",
    "mtd",
    "mtext",
    "mtr",
    "munder",
    "munderover",
}
_MATHML_ATTRIBUTES = {
    "accent",
    "columnalign",
    "display",
    "displaystyle",
    "fence",
    "form",
    "linethickness",
    "mathvariant",
    "stretchy",
}
_HEADING_TAGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
_TEXT_TAGS = {"p", "ul", "ol", "li", "blockquote", "pre", "code", "hr", "a", *INLINE_TAGS}
_TABLE_TAGS = {"table", "thead", "tbody", "tr", "th", "td"}
_ALLOWED_TAGS = _HEADING_TAGS | _TEXT_TAGS | _TABLE_TAGS | _MATHML_TAGS
_ALLOWED_ATTRIBUTES = {
    "a": {"href"},
    "ol": {"start"},
    "th": {"rowspan", "colspan"},
    "td": {"rowspan", "colspan"},
    **dict.fromkeys(_MATHML_TAGS, _MATHML_ATTRIBUTES),
}


def _render_math(latex: str, options: Mapping[str, Any]) -> str:
    """Converts LaTeX to MathML. A formula that cannot be converted is shown as its source."""
    is_display = options["display_mode"]
    if not is_display and _TEXT_BETWEEN_PRICES.fullmatch(latex):
        return html.escape(f"${latex}$")
    if len(latex) <= _MAX_FORMULA_CHARACTERS and not _MACRO_DEFINITION.search(latex):
        with contextlib.suppress(Exception):  # The library's errors share no base class.
            spaced = _BEFORE_UPRIGHT_LETTER.sub(" ", latex)
            return convert(spaced, display="block" if is_display else "inline")
    return f"<code>{html.escape(latex)}</code>"


_MARKDOWN = MarkdownIt("commonmark", {"breaks": True}).enable(["table", "strikethrough"])
_MARKDOWN.use(dollarmath_plugin, renderer=_render_math, allow_labels=False, double_inline=True)


def html_of(element: Element) -> str:
    """Renders an element's Markdown, and sanitizes the result."""
    markdown = block_markdown(element.category, element.text.strip(), printed=element.typeset is not None)
    if markdown.startswith("<table>"):
        # The Markdown renderer does not look into an HTML table, so its math is rendered first.
        markdown = _HTML_CELL.sub(_render_cell, markdown)
    return nh3.clean(
        _MARKDOWN.render(markdown),
        tags=_ALLOWED_TAGS,
        attributes=_ALLOWED_ATTRIBUTES,
        url_schemes={"http", "https", "mailto"},
        set_tag_attribute_values={"a": {"target": "_blank"}},
    )


def _render_cell(cell: re.Match[str]) -> str:
    return cell["tag"] + _CELL_MATH.sub(_render_cell_math, cell["content"])


def _render_cell_math(math: re.Match[str]) -> str:
    return _render_math(html.unescape(math["latex"]), {"display_mode": False})
