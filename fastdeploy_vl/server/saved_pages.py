"""A page's result as a string that a client keeps, and sends back so that the page is not read again.

The server holds nothing between requests. A client may send anything, so each string is checked.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pydantic_core

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.store.saved import decode_result, encode_result
from fastdeploy_vl.inputs.images import MAX_IMAGE_SIDE
from fastdeploy_vl.protocol.errors import ApiError

_ROTATIONS = (0, 90, 180, 270)


class FileIdentity(NamedTuple):
    """The file that a page was read from."""

    sha256: str
    page_count: int


@dataclass(frozen=True)
class SavedPages:
    """The pages that a client has sent back. They are all of one file."""

    file: FileIdentity | None  # It is None if there are no pages.
    results: dict[int, PageResult]  # The keys are the pages' numbers.

    def check_belong_to(self, file: FileIdentity) -> None:
        if self.file not in (None, file):
            raise _refusal("they were read from another file")


def save_page(result: PageResult, file: FileIdentity) -> str:
    stored = {**file._asdict(), **encode_result(result)}
    return base64.b64encode(json.dumps(stored).encode()).decode()


def load_pages(strings: Sequence[str]) -> SavedPages:
    loaded = [_load_page(string) for string in strings]
    files = {file for file, _ in loaded}
    if len(files) > 1:
        raise _refusal("they were read from several files")
    results = {result.number: result for _, result in loaded}
    return SavedPages(next(iter(files), None), results)


def _load_page(string: str) -> tuple[FileIdentity, PageResult]:
    damaged = _refusal("one is not the `saved` of a page that this server has read")
    try:
        stored = pydantic_core.from_json(base64.b64decode(string, validate=True), allow_inf_nan=False)
        file = FileIdentity(str(stored["sha256"]), int(stored["page_count"]))
    except (ValueError, KeyError, TypeError, OverflowError):
        raise damaged from None
    result = decode_result(stored)
    if result is None or not 1 <= result.number <= file.page_count or not _is_possible(result):
        raise damaged
    return file, result


def _is_possible(result: PageResult) -> bool:
    """Tells whether the page has the geometry that the later stages rely on."""
    if result.failed:
        return not result.elements
    has_size = all(0 < side <= MAX_IMAGE_SIDE for side in result.size)
    return has_size and result.rotation in _ROTATIONS and all(map(_has_possible_box, result.elements))


def _has_possible_box(element: Element) -> bool:
    return all(abs(edge) <= MAX_IMAGE_SIDE for edge in element.box or ())


def _refusal(reason: str) -> ApiError:
    return ApiError(400, f"saved_pages: {reason}", param="saved_pages")
