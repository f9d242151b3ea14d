"""Results by what their page shows, so that a changed file costs only its changed pages.

Each document keeps a log of the entries that it has used, by the version of its file. That is how the
entries of an old version are found and deleted.
"""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fastdeploy_vl.core.files import write_whole
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.store.keys import ReadingKeys
from fastdeploy_vl.documents.store.layout import (
    STATE,
    append_line,
    key_of,
    read_lines,
    read_object,
    write_object,
)
from fastdeploy_vl.documents.store.saved import decode_result, encode_result

UNKNOWN_VERSION = "unknown"

_LOG_LINE = re.compile(r"(?P<version>\w+) (?P<entry>[0-9a-f]{64})")


class UseLog:
    """The entries of the cache that one document has used."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "cached.txt"

    def add(self, version: str, entry: str) -> None:
        append_line(self._path, f"{version} {entry}")

    def uses(self) -> list[tuple[str, str]]:
        """Lists each version of the file with an entry that it used."""
        matches = (_LOG_LINE.fullmatch(line) for line in read_lines(self._path))
        return list(dict.fromkeys((match["version"], match["entry"]) for match in matches if match))

    def keep_only(self, version: str) -> None:
        lines = [f"\n{version} {entry}" for used_by, entry in self.uses() if used_by == version]
        write_whole(self._path, "".join(lines).encode())


def cache_folder(root: Path) -> Path:
    return root / STATE / ".pages"


class PageCache:
    def __init__(self, root: Path, keys: ReadingKeys) -> None:
        self._folder = cache_folder(root)
        self._keys = keys
        self._run = secrets.token_hex(8)

    def get_or_read(
        self, page: Page, log: UseLog, version: str, read: Callable[[], PageResult]
    ) -> PageResult:
        """Gives an earlier run's result for a page that looks the same, or else reads it and keeps that.

        This run's own entries are passed over, so that what is asked does not depend on timing.
        """
        content = _content_of(page)
        for key in self._keys.accepted:
            entry = key_of(key, *content)
            stored = read_object(self._path(entry))
            result = decode_result(stored)
            if result and stored.get("run") != self._run:
                log.add(version, entry)
                return replace(result, number=page.number)

        result = read()
        if not result.is_interrupted:
            entry = key_of(self._keys.current, *content)
            with contextlib.suppress(OSError):  # Saving the page will tell of a full disk.
                log.add(version, entry)  # The log comes first, so that no entry can escape deletion.
                write_object(self._path(entry), {"run": self._run, **encode_result(result)})
        return result

    def forget_other_versions(self, log: UseLog, version: str) -> None:
        """Deletes the entries that only other versions of the file have used."""
        uses = log.uses()
        current = {entry for used_by, entry in uses if used_by == version}
        for _, entry in uses:
            if entry not in current:
                self._path(entry).unlink(missing_ok=True)
        log.keep_only(version)

    def forget_unowned(self) -> None:
        """Deletes what cannot be traced to a document, and so may be the old text of one that has changed."""
        self.forget_other_versions(UseLog(self._folder), version="none")
        for half_written in self._folder.glob(".*.partial"):
            half_written.unlink()

    def _path(self, entry: str) -> Path:
        return self._folder / f"{entry}.json"


def _content_of(page: Page) -> list[object]:
    pixels = hashlib.sha256(page.image.tobytes()).hexdigest()
    return [page.image.size, pixels, [word.text for word in page.words], repr(list(page.given))]
