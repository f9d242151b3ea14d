"""Writes text with inline markup as plain text, for chunks' headings and for spreadsheets.

A raised or lowered mark never joins the digits beside it, and struck text stays marked as struck.
"""

import re

from markdown_it import MarkdownIt

from fastdeploy_vl.core.tables import INLINE_TAG

_PARSER = MarkdownIt("commonmark").enable("strikethrough")

_STRUCK = "~~"
_TAGS_AS_PLAIN_TEXT = {"<br>": "\n", "<sup>": "^", "<sub>": "_", "<s>": _STRUCK, "</s>": _STRUCK}
_TOKENS_AS_PLAIN_TEXT = {"softbreak": " ", "hardbreak": " ", "s_open": _STRUCK, "s_close": _STRUCK}
_MARK_BEFORE_DIGIT = re.compile(r"</su[pb]>(?=\d)")
_MARK_IN_MATH = re.compile(r"(?<!\\)\$(?P<position>[\^_])\{(?P<mark>[^{}$\n]*)\}\$")
_ESCAPE_OR_MATH = re.compile(r"\\.|(?P<math>\$[^$\n]+\$)")
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")


def without_tags(text: str) -> str:
    """Returns a cell's text with signs in place of its tags, as in "15^2". Tags of emphasis are dropped."""
    text = _MARK_BEFORE_DIGIT.sub(" ", text)
    return INLINE_TAG.sub(lambda tag: _TAGS_AS_PLAIN_TEXT.get(tag[0], ""), text).strip()


def without_inline_markup(markdown: str) -> str:
    """Returns what a line of Markdown shows. A formula stays LaTeX."""
    markdown = _MARK_IN_MATH.sub(_mark_as_tag, markdown)
    markdown = _ESCAPE_OR_MATH.sub(_protect_math, markdown)
    markdown = _MARK_BEFORE_DIGIT.sub(" ", markdown)
    [inline] = _PARSER.parseInline(markdown)
    pieces = []
    for token in inline.children or ():
        if token.type == "html_inline":
            pieces.append(_TAGS_AS_PLAIN_TEXT.get(token.content, ""))
        else:
            pieces.append(_TOKENS_AS_PLAIN_TEXT.get(token.type, token.content))
    return " ".join("".join(pieces).split())


def _mark_as_tag(mark: re.Match[str]) -> str:
    tag = "sup" if mark["position"] == "^" else "sub"
    return f"<{tag}>{mark['mark']}</{tag}>"


def _protect_math(match: re.Match[str]) -> str:
    """Escapes a formula's ASCII punctuation, so that the Markdown parser leaves it as it is."""
    if not match["math"]:
        return match[0]
    return _PUNCTUATION.sub(r"\\\g<0>", match["math"])
