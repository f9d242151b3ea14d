"""Finds names in an output folder by their source's path or content, without looking at every name."""

import contextlib
import json
import os
from pathlib import Path

from fastdeploy_vl.documents.store.layout import STATE, key_of, stays_inside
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

    def add(self, slot: Slot, source: str | None, sha256: str | None) -> None:
        keys = self._source_keys(source) if source else []
        if sha256:
            keys.append(key_of("content", sha256))

        place = slot.folder / slot.name
        for key in keys:
            if place not in self._list(key):
                _append_place(self._path(key), place.relative_to(self._root))
                self._list(key)[place] = None

    def _source_keys(self, source: str) -> list[str]:
        """The first key survives a move of the output alone, and the second a move of the whole project."""
        return [key_of("path", source), key_of("relative path", os.path.relpath(source, self._real_root))]

    def _list(self, key: str) -> dict[Path, None]:
        if key not in self._lists:
            self._lists[key] = {self._root / place: None for place in _read_places(self._path(key))}
        return self._lists[key]

    def _path(self, key: str) -> Path:
        return self._root / STATE / ".index" / key


def _append_place(path: Path, place: Path) -> None:
    """Writes the line's break first, so that a line which a full disk cut short spoils no later one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="ascii") as file:
        file.write("\n" + json.dumps(str(place)))


def _read_places(path: Path) -> list[str]:
    if not path.exists():
        return []
    places = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            places.append(json.loads(line))
    return [place for place in places if isinstance(place, str) and stays_inside(place)]
