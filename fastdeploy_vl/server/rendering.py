"""A page's elements as HTML that is safe to show, with formulas as MathML."""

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

_LONGEST_FORMULA = 10_000
_MACROS = re.compile(
    r"\\(?:(?:re)?newcommand|def|newenvironment|DeclareMathOperator)"
)  # they can expand without bound
_BETWEEN_CURRENCY_SIGNS = re.compile(r"(?=[)\],/]|.*\s[^\W\d]{2})[^\\^_=]*")
_CELL = re.compile(r"(<t[dh](?: \w+=\"\d+\")*>)(.*?)(?=</t[dh]>)")
_CELL_MATH = re.compile(r"\$([^$<>]*[\\^_=][^$<>]*)\$(?!\d)")
_MATH_TAGS = {
    *(
        "math",
        "mrow",
        "mi",
        "mn",
        "mo",
        "mtext",
        "mspace",
        "mfrac",
        "msqrt",
        "mroot",
        "mstyle",
        "mpadded",
        "mphantom",
    ),
    *("msub", "msup", "msubsup", "munder", "mover", "munderover", "mtable", "mtr", "mtd", "menclose"),
}
_MATH_ATTRIBUTES = {
    "display",
    "displaystyle",
    "mathvariant",
    "stretchy",
    "fence",
    "form",
    "accent",
    "linethickness",
    "columnalign",
}
_TAGS = {
    *("p", "h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "li", "blockquote", "pre", "code", "hr", "a"),
    *("table", "thead", "tbody", "tr", "th", "td", *INLINE_TAGS, *_MATH_TAGS),
}
_ATTRIBUTES = {
    "a": {"href"},
    "ol": {"start"},
    **dict.fromkeys(("th", "td"), frozenset({"rowspan", "colspan"})),
    **dict.fromkeys(_MATH_TAGS, _MATH_ATTRIBUTES),
}


def _math(latex: str, options: Mapping[str, Any]) -> str:
    """A formula that cannot be converted shows as its source."""
    if not options["display_mode"] and _BETWEEN_CURRENCY_SIGNS.fullmatch(latex):
        return html.escape(f"${latex}$")
    if len(latex) <= _LONGEST_FORMULA and not _MACROS.search(latex):
        with contextlib.suppress(Exception):  # the library's errors share no base
            return convert(latex, display="block" if options["display_mode"] else "inline")
    return f"<code>{html.escape(latex)}</code>"


_MARKDOWN = MarkdownIt("commonmark", {"breaks": True}).enable(["table", "strikethrough"])
_MARKDOWN.use(dollarmath_plugin, renderer=_math, allow_labels=False, double_inline=True)


def html_of(element: Element) -> str:
    markdown = block_markdown(element.category, element.text.strip())
    if markdown.startswith("<table>"):  # one with spans, into which Markdown does not look
        markdown = _CELL.sub(lambda cell: cell[1] + _CELL_MATH.sub(_cell_math, cell[2]), markdown)
    return nh3.clean(
        _MARKDOWN.render(markdown),
        tags=_TAGS,
        attributes={tag: set(names) for tag, names in _ATTRIBUTES.items()},
        url_schemes={"http", "https", "mailto"},
        set_tag_attribute_values={"a": {"target": "_blank"}},
    )


def _cell_math(found: re.Match[str]) -> str:
    return _math(html.unescape(found[1]), {"display_mode": False})
