"""The output folder: which names are ours, and the pages that are already read."""

import contextlib
import itertools
import json
import os
import re
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core.errors import InputError

STATE = ".fastdeploy-vl"
_PICTURES = "_files"
_PICTURE_NAME = re.compile(r"page-\d+-(\d+\.png|boxes\.jpg)")
_MAX_STEM_BYTES = 200


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    lock = filelock.FileLock(output / STATE / ".lock", timeout=0)
    try:
        (output / STATE).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another run is writing to {output}") from None
    except OSError as error:
        raise InputError(f"cannot write to {output}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def holds_our_pictures(folder: Path) -> bool:
    stem = folder.name.removesuffix(_PICTURES)
    return stem != folder.name and os.path.isdir(folder.parent / STATE / stem)


def write_whole(path: Path, data: bytes) -> None:
    """A kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Slots:
    """Gives each source the first of `stem`, `stem-2`... that is its own or free, looking at each once."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self._seen = Counter[str]()  # by stem, how many names
        self._owned = defaultdict[tuple[str, str], list[str]](list)  # those among them, by stem and source

    def take(self, source: Path, key: str) -> "Slot":
        """`key` stands for the source's content and the settings. Pages of another key are dropped."""
        owner = os.path.realpath(source)
        stem = os.fsencode(source.stem)[:_MAX_STEM_BYTES].decode(errors="ignore").lstrip(".") or "document"
        names = itertools.chain(self._owned.pop((stem, owner), ()), self._unseen(stem))
        while not (slot := Slot(self._output, name := next(names))).is_open_to(owner):
            self._owned[stem, str(slot.owner)].append(name)
        slot.claim(owner, key)
        return slot

    def _unseen(self, stem: str) -> Iterator[str]:
        while True:
            self._seen[stem] += 1
            yield stem if self._seen[stem] == 1 else f"{stem}-{self._seen[stem]}"


class Slot:
    """One source's files."""

    def __init__(self, output: Path, name: str) -> None:
        self.markdown, self.json = output / f"{name}.md", output / f"{name}.json"
        self.pictures, self._state = output / f"{name}{_PICTURES}", output / STATE / name
        self._record = _read(self._state / "owner.json") or {}
        self.owner = self._record.get("source")

    def is_open_to(self, owner: str) -> bool:
        if self._record:
            return self.owner == owner and self._unedited()
        return not any(map(os.path.lexists, (self.markdown, self.json, self.pictures)))

    def claim(self, owner: str, key: str) -> None:
        if self._record.get("key") != key:
            stale = [path for path in self.pictures.glob("page-*") if _PICTURE_NAME.fullmatch(path.name)]
            for path in (*self._state.glob("page-*.json"), *stale):
                path.unlink()
            self._update(source=owner, key=key)

    def saved(self, page: int) -> dict[str, Any] | None:
        return _read(self._state / f"page-{page}.json")

    def save(self, page: int, reading: dict[str, Any]) -> None:
        write_whole(self._state / f"page-{page}.json", json.dumps(reading).encode())

    def picture(self, page: int, index: int) -> Path:
        return self.pictures / f"page-{page}-{index + 1}.png"

    def drawing(self, page: int) -> Path:
        return self.pictures / f"page-{page}-boxes.jpg"

    def relative(self, picture: Path) -> str:
        return f"{self.pictures.name}/{picture.name}"

    def publish(self, path: Path, pieces: Iterable[str]) -> None:
        """Writes the Markdown or the JSON, and remembers its digest so that a later edit is noticed."""
        draft = self._state / "draft"
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(pieces)
        if not self._unedited():
            raise InputError(f"{self.markdown} or its JSON was changed during the run, and is kept")
        current = [digest_of(own) for own in (self.markdown, self.json) if own.exists()]
        self._update(written=[*current, digest_of(draft)])
        draft.replace(path)

    def _unedited(self) -> bool:
        return all(
            path.is_file() and digest_of(path) in self._record.get("written", ())
            for path in (self.markdown, self.json)
            if os.path.lexists(path)
        )

    def _update(self, **fields: object) -> None:
        self._record |= fields
        write_whole(self._state / "owner.json", json.dumps(self._record).encode())


def _read(path: Path) -> dict[str, Any] | None:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None
