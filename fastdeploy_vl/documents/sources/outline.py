"""Reads a PDF's outline, which viewers show as bookmarks."""

import ctypes
from collections import defaultdict
from typing import Any

from pypdfium2 import raw  # type: ignore[import-untyped]

from fastdeploy_vl.documents.sources.printed import Bookmark

# Only this many entries are read, since PDFium may search the whole file for each one's page.
_MAX_ENTRIES = 10_000


def bookmarks_by_page(document: Any) -> dict[int, list[Bookmark]]:
    """Gives the entries that lead to each page, by its number from 1, in the outline's order."""
    bookmarks: dict[int, list[Bookmark]] = defaultdict(list)
    seen: set[int] = set()  # A damaged outline may lead in a circle.
    waiting = [(raw.FPDFBookmark_GetFirstChild(document, None), 0)]
    while waiting and len(seen) < _MAX_ENTRIES:
        entry, depth = waiting.pop()
        if not entry or ctypes.addressof(entry.contents) in seen:
            continue
        seen.add(ctypes.addressof(entry.contents))
        waiting.append((raw.FPDFBookmark_GetNextSibling(document, entry), depth))
        waiting.append((raw.FPDFBookmark_GetFirstChild(document, entry), depth + 1))

        number = _page_number_of(document, entry)
        title = _title_of(entry)
        if number and title:
            bookmarks[number].append(Bookmark(title, depth))
    return dict(bookmarks)


def _page_number_of(document: Any, entry: Any) -> int:
    """Gives the page that an entry leads to, or 0 if it leads to none of this file."""
    action = raw.FPDFBookmark_GetAction(entry)
    if action and raw.FPDFAction_GetType(action) != raw.PDFACTION_GOTO:
        return 0
    destination = raw.FPDFBookmark_GetDest(document, entry)
    return int(raw.FPDFDest_GetDestPageIndex(document, destination)) + 1 if destination else 0


def _title_of(entry: Any) -> str:
    buffer = ctypes.create_string_buffer(raw.FPDFBookmark_GetTitle(entry, None, 0))
    raw.FPDFBookmark_GetTitle(entry, buffer, len(buffer))
    return " ".join(buffer.raw.decode("utf-16-le", "replace").replace("\0", "").split())
