"""One name in an output folder, such as `report` or `report-2`, with its files and its state."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from fastdeploy_vl.documents.store.layout import PICTURES_SUFFIX, STATE, Extra, read_object, write_object
from fastdeploy_vl.documents.store.own_files import OwnFiles

OWNER_VERSION = 2


class Slot:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.markdown = folder / f"{name}.md"
        self.json = folder / f"{name}.json"
        self.pictures = folder / f"{name}{PICTURES_SUFFIX}"
        self.state = folder / STATE / name
        self.staging = self.state / "staged"

        record = read_object(self.state / "owner.json")
        self.source: str | None = record.get("source")  # This is the real path of the file that has the name.
        self.sha256: str | None = record.get("sha256")  # This is the content that was last published.
        self.extras = {extra for extra in Extra if extra.value in record.get("extras", ())}
        self._relative_source: str | None = record.get("relative_source")

    @property
    def relocated_source(self) -> str | None:
        """Gives the source's path as seen from here. It differs once both are moved or copied together."""
        if self._relative_source is None:
            return None
        return os.path.normpath(os.path.join(os.path.realpath(self.folder), self._relative_source))

    @property
    def is_free(self) -> bool:
        """Tells whether no source has the name, and no file of the user's."""
        return not self.source and not any(map(os.path.lexists, (self.markdown, self.json, self.pictures)))

    def files(self) -> OwnFiles:
        return OwnFiles(self.folder, self.state / "files.json")

    def is_edited(self) -> bool:
        """Tells whether the Markdown or the JSON is no longer as we wrote it."""
        files = self.files()
        return files.is_foreign(self.markdown.name) or files.is_foreign(self.json.name)

    def assign(self, source: str) -> None:
        """Gives the name to the file at this real path."""
        relative_source = os.path.relpath(source, os.path.realpath(self.folder))
        if (self.source, self._relative_source) != (source, relative_source):
            self.source = source
            self._relative_source = relative_source
            self.save()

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
            "relative_source": self._relative_source,
            "sha256": self.sha256,
            "extras": sorted(extra.value for extra in self.extras),
        }
        write_object(self.state / "owner.json", record)

    def remove(self) -> list[Path]:
        """Deletes our files and the state, and gives the files that stay because they were edited."""
        edited = self.files().replace({})
        self.remove_empty_pictures_folder()
        shutil.rmtree(self.state)
        self.source = None
        self.sha256 = None
        self.extras = set()
        self._relative_source = None
        if edited:
            self.state.mkdir()  # This marks what stays as output, so that it is never read as an input.
        return edited

    def remove_empty_pictures_folder(self) -> None:
        with contextlib.suppress(OSError):
            self.pictures.rmdir()
