"""Notes how an element is printed, for the structure of the whole document."""

import statistics
from collections.abc import Sequence

from rapidfuzz import fuzz

from fastdeploy_vl.core.elements import Typeset
from fastdeploy_vl.documents.reading.letters import letters_of
from fastdeploy_vl.documents.reading.merging.spans import Span
from fastdeploy_vl.documents.sources.printed import Printed

_MIN_BOOKMARK_SIMILARITY = 90  # A bookmark names a heading if they share this percentage of their letters.


def typeset_of(spans: Sequence[Span], printed: Printed) -> Typeset:
    words = [span.word for span in spans if span.word]
    with_letters = [word for word in words if letters_of(word.text)] or words
    sizes = [word.size for word in with_letters for _ in word.text]
    return Typeset(
        size=round(statistics.median(sizes or [0]) / printed.pixels_per_point, 1),
        bold=all(word.bold for word in with_letters),
        italic=all(word.italic for word in with_letters),
        broken_words=tuple(span.broken for span in spans if span.broken),
    )


def outline_depth(text: str, printed: Printed) -> int | None:
    """Gives the depth of the bookmark that has this text, with or without its number."""
    letters = letters_of(text)
    for bookmark in printed.bookmarks:
        title = letters_of(bookmark.title)
        is_same_but_for_number = letters.lstrip("0123456789") == title.lstrip("0123456789")
        if title and (is_same_but_for_number or fuzz.ratio(letters, title) >= _MIN_BOOKMARK_SIMILARITY):
            return bookmark.depth
    return None
