"""Results by what their page shows, so that a changed file costs only its changed pages.

Each document holds its own readings, by the version of its file, so its text is nowhere else and goes with
it. The top of the output folder only has pointers, through which other documents find those readings.
"""

import contextlib
import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.sources.printed import whole_words
from fastdeploy_vl.documents.store.keys import ReadingKeys
from fastdeploy_vl.documents.store.layout import STATE, key_of, read_object, stays_inside, write_object
from fastdeploy_vl.documents.store.saved import decode_result, encode_result


class Readings:
    """One document's readings. An entry is a digest of a page's content, the model and the options."""

    def __init__(self, root: Path, state: Path) -> None:
        self._root = root
        self._folder = state / "readings"

    def find(self, entry: str) -> Iterator[Path]:
        """Yields where the entry may be: in any version of this document, or where its pointer leads."""
        for version in self.versions():
            yield self._folder / version / f"{entry}.json"
        target = self._target_of(entry)
        if target:
            yield target

    def put(self, version: str, entry: str, stored: Mapping[str, Any]) -> None:
        path = self._folder / version / f"{entry}.json"
        write_object(path, stored)
        write_object(self._pointer(entry), {"path": str(path.relative_to(self._root))})

    def versions(self) -> list[str]:
        return [folder.name for folder in self._folder.glob("*")]

    def copy_to(self, other: "Readings") -> None:
        for version in self.versions():
            for path in self._entries(version):
                other.put(version, path.stem, read_object(path))

    def remove(self, version: str) -> None:
        for path in self._entries(version):
            if self._target_of(path.stem) == path:
                self._pointer(path.stem).unlink()
        shutil.rmtree(self._folder / version)

    def _entries(self, version: str) -> list[Path]:
        return list((self._folder / version).glob("*.json"))

    def _target_of(self, entry: str) -> Path | None:
        target = read_object(self._pointer(entry)).get("path")
        return self._root / target if isinstance(target, str) and stays_inside(target) else None

    def _pointer(self, entry: str) -> Path:
        return self._root / STATE / ".pointers" / entry


class PageCache:
    """Looks pages up for one run."""

    def __init__(self, keys: ReadingKeys) -> None:
        self._keys = keys
        self._run = secrets.token_hex(8)

    def get_or_read(
        self, page: Page, readings: Readings, version: str, read: Callable[[], PageResult]
    ) -> PageResult:
        """Gives an earlier run's result for a page that looks the same, or else reads it and keeps that."""
        content = _content_of(page)
        result = self._earlier_result(content, readings)
        if result:
            stored = encode_result(result)
        else:
            result = read()
            stored = encode_result(result) | {"run": self._run}

        if not result.is_interrupted:
            with contextlib.suppress(OSError):  # Saving the page will tell of a full disk.
                readings.put(version, key_of(self._keys.key_for(result), *content), stored)
        return replace(result, number=page.number)

    def _earlier_result(self, content: list[object], readings: Readings) -> PageResult | None:
        """Passes over this run's own readings, so that what is asked does not depend on timing."""
        for key in self._keys.with_model:
            for path in readings.find(key_of(key, *content)):
                stored = read_object(path)
                result = decode_result(stored)
                if result and stored.get("run") != self._run:
                    return result
        return None


def _content_of(page: Page) -> list[object]:
    pixels = hashlib.sha256(page.image.tobytes()).hexdigest()
    content: list[object] = [page.image.size, pixels, whole_words(page.words), repr(list(page.given))]
    # A link's address is in the result, but not in the pixels.
    links = [(word.text, word.link) for word in page.words if word.link]
    if links:
        content.append(links)
    return content
