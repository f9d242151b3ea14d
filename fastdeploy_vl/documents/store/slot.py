"""One name in an output folder, such as `report` or `report-2`, with its files and its state."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from fastdeploy_vl.documents.store.layout import PICTURES_SUFFIX, STATE, Extra, read_object, write_object
from fastdeploy_vl.documents.store.own_files import OwnFiles

OWNER_VERSION = 2

OWNER_RECORD = "owner.json"
FILES_RECORD = "files.json"


class Slot:
    """The paths that go with a name, and its `owner.json`, which says whose results they hold."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.markdown = folder / f"{name}.md"
        self.json = folder / f"{name}.json"
        self.pictures = folder / f"{name}{PICTURES_SUFFIX}"
        self.state = folder / STATE / name
        self.staging = self.state / "staged"  # Files wait here until they are published.
        self._load()

    def _load(self) -> None:
        record = read_object(self.state / OWNER_RECORD)
        # This is the real path of the file that has the name, and that path as seen from the folder.
        self.source: str | None = record.get("source")
        self.relative_source: str | None = record.get("relative_source")
        # The name was made from this stem, perhaps with a number added.
        self.stem: str = record.get("stem", self.name)
        # This is the digest of the source as it was last published. It is None until then.
        self.sha256: str | None = record.get("sha256")
        # The source is a copy of the files at these real paths, whose results it has taken over.
        self.originals: list[str] = record.get("originals", [])
        # These kinds of optional files, such as chunks, are kept up to date by every run.
        self.extras = {extra for extra in Extra if extra.value in record.get("extras", ())}

    @property
    def is_free(self) -> bool:
        """Tells whether no source has the name, and no file of the user's."""
        return not self.source and not any(map(os.path.lexists, (self.markdown, self.json, self.pictures)))

    def locate_source(self) -> str | None:
        """Gives the source's path today, which differs if it was moved or copied with this folder."""
        nearby = self._nearby_source()
        return nearby if nearby and os.path.exists(nearby) else self.source

    def is_source_gone(self) -> bool:
        """Tells whether the source no longer exists, going by its path relative to the folder if known.

        So if this folder was copied without its source, the source is gone even though the original exists.
        """
        path = self._nearby_source() or self.source
        return not (path and os.path.exists(path))

    def files(self) -> OwnFiles:
        return OwnFiles(self.folder, self.state / FILES_RECORD)

    def is_edited(self) -> bool:
        """Tells whether the Markdown or the JSON is no longer as we wrote it."""
        files = self.files()
        return files.is_foreign(self.markdown.name) or files.is_foreign(self.json.name)

    def assign(self, source: str) -> None:
        """Gives the name to the file at this real path."""
        relative_source = self.path_from_here(source)
        if (self.source, self.relative_source) != (source, relative_source):
            self.source = source
            self.relative_source = relative_source
            self.save()

    def path_from_here(self, source: str) -> str:
        return os.path.relpath(source, os.path.realpath(self.folder))

    def add_extras(self, extras: Iterable[Extra]) -> None:
        if not self.extras.issuperset(extras):
            self.extras.update(extras)
            self.save()

    def mark_published(self, sha256: str) -> None:
        if self.sha256 != sha256:
            self.sha256 = sha256
            self.save()

    def save(self) -> None:
        record = {
            "version": OWNER_VERSION,
            "source": self.source,
            "relative_source": self.relative_source,
            "stem": self.stem,
            "sha256": self.sha256,
            "originals": self.originals,
            "extras": sorted(extra.value for extra in self.extras),
        }
        write_object(self.state / OWNER_RECORD, record)

    def clear(self) -> list[Path]:
        """Deletes our files and saved pages, and gives the files that stay because they were edited."""
        edited = self.files().replace({})
        self.remove_empty_pictures_folder()
        for path in list(self.state.iterdir()):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in (OWNER_RECORD, FILES_RECORD):
                path.unlink()
        return edited

    def release(self) -> None:
        """Frees the name after `clear`, so that it belongs to no source."""
        (self.state / OWNER_RECORD).unlink()
        (self.state / FILES_RECORD).unlink()
        self._load()
        # If edited files stay, so does the empty folder: it marks them as output, never to be read as input.
        if self.is_free:
            self.state.rmdir()

    def remove_empty_pictures_folder(self) -> None:
        with contextlib.suppress(OSError):
            self.pictures.rmdir()

    def _nearby_source(self) -> str | None:
        if self.relative_source is None:
            return None
        return os.path.normpath(os.path.join(os.path.realpath(self.folder), self.relative_source))
