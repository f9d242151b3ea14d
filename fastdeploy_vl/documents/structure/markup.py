"""Takes the inline markup out of an element's Markdown, so that its words can be compared."""

import re

_ESCAPE = r"\\(?P<escaped>[!-/:-@\[-`{-~])"
_CODE_SPAN = r"`(?P<code>[^`\n]+)`"
RAISED_OR_LOWERED_MARK = r"\$[\^_]\{[^{}$\n]*\}\$"
_LINK_START = r"\[(?=[^\[\]\n]*\]\()"
LINK_END = r"\]\([^()\s]*\)"
_EMPHASIS_OR_STRIKETHROUGH = r"\*+|~~"
_MARKUP = re.compile(
    "|".join([_ESCAPE, _CODE_SPAN, RAISED_OR_LOWERED_MARK, _LINK_START, LINK_END, _EMPHASIS_OR_STRIKETHROUGH])
)
HEADING_MARKER = re.compile(r"\A\s*(?P<hashes>#{1,6})\s+")


def without_markup(markdown: str) -> str:
    """Returns the words of a text. Footnote marks and the addresses of links go too."""
    return _MARKUP.sub(lambda markup: markup["escaped"] or markup["code"] or "", markdown)


def plain_line(markdown: str) -> str:
    """Returns the words of a heading or a short text on one line."""
    text = without_markup(HEADING_MARKER.sub("", markdown))
    return " ".join(text.split())
