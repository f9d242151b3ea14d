"""Recognises what may stand between the halves of a paragraph or table that a page break divides."""

import re

from fastdeploy_vl.core.elements import MARGINS

_ASIDE_CATEGORIES = (*MARGINS, "Footnote")
_MAX_NOTE_CHARACTERS = 79  # A continuation note fits on one line.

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


def is_aside(category: str, text: str, *, is_table: bool) -> bool:
    """Tells whether a block is a running header or footer, a footnote, or a note like "(continued)"."""
    if category in _ASIDE_CATEGORIES:
        return True
    # A text that starts in lower case is the rest of a sentence, such as "continued to rise".
    if is_table or len(text) > _MAX_NOTE_CHARACTERS or text[:1].islower():
        return False
    return bool(_CONTINUATION_NOTE.search(text))
