"""A document's finished pages on disk. Its Markdown and JSON are always made from these."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.store.layout import read_object, write_object

PAGE_VERSION = 3

_PAGE_FILE = re.compile(r"page-(\d+)\.json")
RESULT_ADAPTER = TypeAdapter(PageResult)


class SavedPage(NamedTuple):
    result: PageResult
    key: str | None  # This names the model and the options that read it, where they are known.


class SavedPages:
    """The pages of one version of a file. Those of any other version are invisible."""

    def __init__(self, state: Path, sha256: str) -> None:
        self._state = state
        self._sha256 = sha256

    def get(self, number: int) -> SavedPage | None:
        stored = read_object(self._path(number))
        if stored.get("sha256") != self._sha256:
            return None
        result = decode_result(stored)
        return SavedPage(result, stored.get("key")) if result else None

    def put(self, page: SavedPage) -> None:
        stored = {"sha256": self._sha256, "key": page.key, **encode_result(page.result)}
        write_object(self._path(page.result.number), stored)

    def numbers_of_any_version(self) -> list[int]:
        return [number for number, _ in page_files(self._state)]

    def remove_other_versions(self) -> None:
        for _, path in page_files(self._state):
            if read_object(path).get("sha256") != self._sha256:
                path.unlink()

    def _path(self, number: int) -> Path:
        return self._state / f"page-{number}.json"


def page_files(folder: Path) -> list[tuple[int, Path]]:
    """Lists the saved pages in a folder with their numbers, in order."""
    pages = []
    for path in folder.glob("page-*.json"):
        match = _PAGE_FILE.fullmatch(path.name)
        if match:
            pages.append((int(match[1]), path))
    return sorted(pages)


def encode_result(result: PageResult) -> dict[str, Any]:
    return {"version": PAGE_VERSION, "result": RESULT_ADAPTER.dump_python(result, mode="json")}


def decode_result(stored: Mapping[str, Any]) -> PageResult | None:
    """Gives None for a damaged file, whose page is then read again."""
    if stored.get("version") != PAGE_VERSION:
        return None
    try:
        return RESULT_ADAPTER.validate_python(stored.get("result"))
    except ValidationError:
        return None
