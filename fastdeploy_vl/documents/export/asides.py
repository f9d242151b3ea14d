"""Recognises what may stand between the halves of a paragraph or table that a page break divides."""

import re

from fastdeploy_vl.core.elements import MARGINS, TEXT
from fastdeploy_vl.documents.structure.markup import without_markup

_ASIDE_CATEGORIES = (*MARGINS, "Footnote")
_MAX_NOTE_CHARACTERS = 79  # A continuation note fits on one line.
_MIN_FULL_LINE_CHARACTERS = 60  # The first line of a longer paragraph fills the page's width.
_SENTENCE_ENDS = (".", "!", "?", "\N{IDEOGRAPHIC FULL STOP}")

_CONTINUED = r"(?:continued|cont['\u2019]?d\.?|cont\.|suite|fortsetzung|续表?)"
# These two may stand anywhere in a note, as in "Prices (continued)".
_CONTINUED_IN_BRACKETS = rf"[(\[\uff08]{_CONTINUED}[)\]\uff09]"
_CONTINUED_TABLE_IN_CHINESE = "续表"
# Without brackets the word must fit a whole note, since "Continued operations" is a heading.
_TABLE_OR_FIGURE_LABEL = r"(?:table|tabelle|figure) \S+\W+"  # "Table 2, continued"
_TITLE_AND_PUNCTUATION = r".*[-,:\u2013\u2014] "  # "Prices - continued"
_LEAD_IN = rf"(?:{_TABLE_OR_FIGURE_LABEL}|{_TITLE_AND_PUNCTUATION}|to be )"
_PAGE_REFERENCE = r"(?: (?:on|from|overleaf|auf|von)\b.*)"  # "Continued on page 3"
_WHOLE_NOTE = rf"^\W*{_LEAD_IN}?{_CONTINUED}{_PAGE_REFERENCE}?\W*$"

_CONTINUATION_NOTE = re.compile(
    "|".join([_CONTINUED_IN_BRACKETS, _CONTINUED_TABLE_IN_CHINESE, _WHOLE_NOTE]), re.IGNORECASE
)


def is_aside(category: str, text: str, *, is_table: bool, at_edge: bool) -> bool:
    """Tells whether a block is a header or footer, a footnote, or a note like "(continued)".

    `at_edge` says that it is a line that stands apart in the page's top or bottom margin.
    """
    if category in _ASIDE_CATEGORIES:
        return True
    if is_table:
        return False
    if at_edge and category == TEXT and not _may_be_body(text):
        return True
    return is_continuation_note(text)


def is_continuation_note(text: str) -> bool:
    """Tells whether a text only says that something goes on."""
    if len(text) > _MAX_NOTE_CHARACTERS:
        return False
    line = without_markup(text)
    # A text that starts in lower case is the rest of a sentence, such as "continued to rise".
    return not line[:1].islower() and bool(_CONTINUATION_NOTE.search(line))


def _may_be_body(text: str) -> bool:
    """Tells whether a line in the margin may be a checkbox, or the first or last line of a paragraph."""
    line = without_markup(text)
    if line.startswith("- ") or line[:1].islower():
        return True
    if not line[:1].isupper() and line.endswith(_SENTENCE_ENDS):
        return True  # A script without case does not show where a sentence begins.
    is_unfinished = line.endswith(("-", ",")) or line.rpartition(" ")[2].islower()
    return is_unfinished and not line.endswith(_SENTENCE_ENDS) and len(line) >= _MIN_FULL_LINE_CHARACTERS
