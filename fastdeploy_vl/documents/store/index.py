"""Finds names in an output folder by their source's path or content, without looking at every name."""

import json
import os
from pathlib import Path

from fastdeploy_vl.documents.store.layout import STATE, append_line, key_of, read_lines
from fastdeploy_vl.documents.store.slot import Slot


class Index:
    """Lists of names, which only grow. A name may have changed hands since, so callers must check it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._real_root = os.path.realpath(root)
        self._lists: dict[str, dict[Path, None]] = {}  # The inner dictionaries serve as ordered sets.

    def by_source(self, source: str) -> list[Path]:
        """Gives the names that a real path has had, each as its folder joined with the name."""
        return [place for key in self._source_keys(source) for place in self._list(key)]

    def by_content(self, sha256: str) -> list[Path]:
        return list(self._list(key_of("content", sha256)))

    def add(self, slot: Slot, sha256: str | None) -> None:
        keys = self._source_keys(slot.source) if slot.source else []
        if sha256:
            keys.append(key_of("content", sha256))

        place = slot.folder / slot.name
        for key in keys:
            if place not in self._list(key):
                append_line(self._path(key), json.dumps(str(place.relative_to(self._root))))
                self._list(key)[place] = None

    def _source_keys(self, source: str) -> list[str]:
        """The first key survives a move of the output alone, and the second a move of the whole project."""
        return [key_of("path", source), key_of("relative path", os.path.relpath(source, self._real_root))]

    def _list(self, key: str) -> dict[Path, None]:
        if key not in self._lists:
            places = (_place_in(line) for line in read_lines(self._path(key)))
            self._lists[key] = {self._root / place: None for place in places if place}
        return self._lists[key]

    def _path(self, key: str) -> Path:
        return self._root / STATE / ".index" / key


def _place_in(line: str) -> Path | None:
    """Reads a line, unless it was cut short or leads out of the output folder."""
    try:
        place = Path(json.loads(line))
    except (ValueError, TypeError):
        return None
    return None if place.is_absolute() or ".." in place.parts else place
