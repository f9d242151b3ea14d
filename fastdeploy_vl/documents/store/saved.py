"""Readings that are on disk, so that no page is read twice."""

import hashlib
import json
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fastdeploy_vl.core.elements import Size
from fastdeploy_vl.core.files import write_whole
from fastdeploy_vl.documents.records import Reading
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.store.slots import STATE, Slot, read_object
from fastdeploy_vl.models.recipe import Answer, Recipe, Region

_VERSION = 2
_READING = TypeAdapter(Reading)


def key_of(*causes: object) -> str:
    return hashlib.sha256(json.dumps(causes).encode()).hexdigest()


@dataclass(frozen=True)
class _ReadingV1:
    reply: str
    page_size: Size
    model_size: Size
    problems: list[str]


class SavedPages:
    """A source's own, by number. `key` stands for the file's content, the model and the settings."""

    def __init__(self, slot: Slot, key: str, recipe: Recipe, key_v1: Callable[[], str | None]) -> None:
        self._slot, self.key, self._recipe, self._key_v1 = slot, key, recipe, key_v1

    def get(self, number: int) -> Reading | None:
        stored = read_object(self._path(number)) or {}
        if "version" in stored:
            return _reading_in(stored) if stored.get("key") == self.key else None
        if stored and self._matches_v1 and (reading := self._upgraded(stored)):
            self.put(number, reading)
            return reading
        return None

    def put(self, number: int, reading: Reading) -> None:
        _write(self._path(number), reading, key=self.key)

    def _path(self, number: int) -> Path:
        return self._slot.state / f"page-{number}.json"

    @cached_property
    def _matches_v1(self) -> bool:
        return bool(self._slot.key_v1) and self._slot.key_v1 == self._key_v1()

    def _upgraded(self, stored: dict[str, Any]) -> Reading | None:
        try:
            old = TypeAdapter(_ReadingV1).validate_python(stored)
        except ValidationError:
            return None
        region = Region((0, 0, *old.page_size), old.model_size, self._recipe.category)
        elements, flaws = self._recipe.elements(Answer(old.reply), region)
        return Reading(old.page_size, elements, [*old.problems, *flaws])


class PagesByContent:
    """Those of earlier runs, found by what the page shows: its file may have moved, or changed elsewhere."""

    def __init__(self, output: Path, settings_key: str) -> None:
        self._folder, self._settings_key, self._run = (
            output / STATE / ".pages",
            settings_key,
            secrets.token_hex(8),
        )

    def key_for(self, page: Page) -> str:
        pixels = hashlib.sha256(page.image.tobytes()).hexdigest()
        return key_of(
            self._settings_key, page.image.size, pixels, [word.text for word in page.words], repr(page.given)
        )

    def get(self, key: str) -> Reading | None:
        stored = read_object(self._folder / f"{key}.json")
        return _reading_in(stored) if stored and stored.get("run") != self._run else None

    def put(self, key: str, reading: Reading) -> None:
        _write(self._folder / f"{key}.json", reading, run=self._run)


def _write(path: Path, reading: Reading, **more: str) -> None:
    write_whole(path, json.dumps({"version": _VERSION, **more, "reading": asdict(reading)}).encode())


def _reading_in(stored: dict[str, Any]) -> Reading | None:
    try:
        return _READING.validate_python(stored.get("reading")) if stored.get("version") == _VERSION else None
    except ValidationError:
        return None
