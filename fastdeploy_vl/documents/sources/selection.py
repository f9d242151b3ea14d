"""The pages that a user asks for."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, whole_number

_RANGE = re.compile(r"\s*(?P<first>\d{1,9})\s*(?:(?P<dash>-)\s*(?P<last>\d{1,9})?\s*)?")


class PageRange(NamedTuple):
    """Both ends are included. A range that is open at its end has infinity there."""

    first: int
    last: float


def page_ranges(pages: str | Iterable[int] | None) -> list[PageRange]:
    """Reads text such as `1-3,7,9-`, or page numbers. None means all pages."""
    if pages is None:
        return [PageRange(1, math.inf)]
    if isinstance(pages, str):
        return [_parse_range(part, pages) for part in pages.split(",")]

    numbers = []
    if isinstance(pages, Iterable):
        numbers = [whole_number("a page", number, 1) for number in pages]
    if not numbers:
        raise InputError(f"pages must be text such as '1-3,7', or page numbers, not {brief(pages)}")
    return [PageRange(number, number) for number in numbers]


def chosen_pages(ranges: Sequence[PageRange], page_count: int) -> list[int]:
    """Lists the pages of a file that lie in the ranges, in order and each once."""
    numbers: set[int] = set()
    for first, last in ranges:
        numbers.update(range(first, int(min(last, page_count)) + 1))
    if not numbers:
        message = f"it ends at page {page_count}, before those that were asked for"
        raise InputError(message, code="no_such_page")
    return sorted(numbers)


def _parse_range(part: str, pages: str) -> PageRange:
    match = _RANGE.fullmatch(part)
    if match:
        first = int(match["first"])
        last = float(match["last"] or math.inf) if match["dash"] else first
        if 1 <= first <= last:
            return PageRange(first, last)
    raise InputError(f"pages must look like 1-3,7,9- and count from 1, not {brief(pages)}")
