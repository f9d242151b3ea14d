"""The output folder: which names are ours, and how a document's files replace their forerunners."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.files import write_whole

STATE = ".fastdeploy-vl"
_PICTURES = "_files"
_PICTURE_NAME = re.compile(r"page-(\d+)-(\d+\.png|boxes\.jpg)")
_SIDE_FILE = re.compile(r"(fields|.*\.chunks)(-\d+)?\.(csv|jsonl)")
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


def is_our_output(path: Path) -> bool:
    if _SIDE_FILE.fullmatch(path.name):
        return os.path.isdir(path.parent / STATE)
    stem = path.stem if path.suffix in (".md", ".json") else path.name.removesuffix(_PICTURES)
    return stem != path.name and os.path.isdir(path.parent / STATE / stem)


class Slots:
    """Gives each source the first of `stem`, `stem-2`... that is its own or free, looking at each once."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self._seen = Counter[str]()  # by stem, how many names
        self._owned = defaultdict[tuple[str, str], list[str]](list)  # those among them, by stem and source

    def take(self, source: Path, suits: Callable[["Slot"], bool] = bool) -> "Slot":
        owner = os.path.realpath(source)
        stem = os.fsencode(source.stem)[:_MAX_STEM_BYTES].decode(errors="ignore").lstrip(".") or "document"
        names = itertools.chain(self._owned.pop((stem, owner), ()), self._unseen(stem))
        while not (slot := Slot(self._output, name := next(names))).is_open_to(owner) or not suits(slot):
            self._owned[stem, str(slot.owner)].append(name)
        slot.claim(owner)
        return slot

    def _unseen(self, stem: str) -> Iterator[str]:
        while True:
            self._seen[stem] += 1
            yield stem if self._seen[stem] == 1 else f"{stem}-{self._seen[stem]}"


class Slot:
    """One source's files. Until `publish`, all that is new stays in `state`."""

    def __init__(self, output: Path, name: str) -> None:
        self.markdown, self.json = output / f"{name}.md", output / f"{name}.json"
        self.pictures, self.state = output / f"{name}{_PICTURES}", output / STATE / name
        self._record = read_object(self.state / "owner.json") or {}
        self.owner, self.key_v1 = self._record.get("source"), self._record.get("key")

    def is_open_to(self, owner: str) -> bool:
        if self._record:
            return self.owner == owner and self._unedited()
        return not any(map(os.path.lexists, (self.markdown, self.json, self.pictures)))

    def claim(self, owner: str) -> None:
        if self.owner != owner:
            self._update(source=owner)

    def relative(self, picture: str) -> str:
        return f"{self.pictures.name}/{picture}"

    def publish(
        self,
        json_pieces: Iterable[str],
        markdown_pieces: Iterable[str],
        pictures: dict[int, Path],
        pages: set[int],
    ) -> None:
        """`pictures` has the folders of new ones by page, and `pages` are all that the document has.

        Both texts are whole before either replaces anything. Their digests tell a later edit.
        """
        drafts = {self.json: self.state / "draft.json", self.markdown: self.state / "draft.md"}
        for draft, pieces in zip(drafts.values(), (json_pieces, markdown_pieces), strict=True):
            with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.writelines(pieces)
        if not self._unedited():
            raise InputError(f"{self.markdown} or its JSON was changed during the run, and is kept")
        self._update(written=[digest_of(path) for path in (*drafts, *drafts.values()) if path.exists()])
        for old in list(self.pictures.glob("page-*")):
            if (named := _PICTURE_NAME.fullmatch(old.name)) and (
                int(named[1]) in pictures or int(named[1]) not in pages
            ):
                old.unlink()
        for folder in pictures.values():
            for picture in folder.iterdir():
                self.pictures.mkdir(exist_ok=True)
                shutil.move(picture, self.pictures / picture.name)
            folder.rmdir()
        for path, draft in drafts.items():
            draft.replace(path)

    def _unedited(self) -> bool:
        return all(
            path.is_file() and digest_of(path) in self._record.get("written", ())
            for path in (self.markdown, self.json)
            if os.path.lexists(path)
        )

    def _update(self, **fields: object) -> None:
        self._record |= fields
        write_whole(self.state / "owner.json", json.dumps(self._record).encode())


class OwnFiles:
    """A set of files that is written anew as a whole. One that somebody has edited is never touched."""

    def __init__(self, folder: Path, record: Path) -> None:
        self._folder, self._record = folder, record
        self.were_written = record.exists()

    def replace(self, contents: Iterable[tuple[str, bytes]]) -> list[Path]:
        """A name that is taken gets `-2`, and so on. The names are relative to the folder."""
        known: dict[str, list[str]] = read_object(self._record) or {}
        planned: dict[str, bytes] = {}
        for name, data in contents:
            stem, suffix = os.path.splitext(name)
            names = itertools.chain([name], (f"{stem}-{number}{suffix}" for number in itertools.count(2)))
            planned[next(each for each in names if self._is_free(each, known))] = data
        new = {name: [hashlib.sha256(data).hexdigest()] for name, data in planned.items()}
        # First with both digests, so that a kill leaves no file of ours looking edited.
        write_whole(
            self._record,
            json.dumps({name: known.get(name, []) + new.get(name, []) for name in known | new}).encode(),
        )
        for name, data in planned.items():
            write_whole(self._folder / name, data)
        for name in known.keys() - new.keys():
            if self._is_free(name, known):
                (self._folder / name).unlink(missing_ok=True)
        write_whole(self._record, json.dumps(new).encode())
        return [self._folder / name for name in planned]

    def _is_free(self, name: str, known: dict[str, list[str]]) -> bool:
        path = self._folder / name
        return not os.path.lexists(path) or (path.is_file() and digest_of(path) in known.get(name, ()))


def read_object(path: Path) -> dict[str, Any] | None:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None
