"""Defines what the driver and its workers tell each other, and what the output remembers of each file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from fastdeploy_vl.corpus.storage import Place
from fastdeploy_vl.documents.options import ReadingOptions
from fastdeploy_vl.documents.store.layout import key_of
from fastdeploy_vl.documents.writing_options import WritingOptions


class Source(NamedTuple):
    """An input file, as the listing shows it."""

    place: Place
    shown_as: str  # This is its path or URL in the user's own spelling.
    relative_path: str  # It starts from the inputs' common folder, and may have `..` in it.
    size: int
    version: str

    @property
    def key(self) -> str:
        """Names this version of the file."""
        return key_of(self.place.url, self.version)


class Status(str, Enum):
    READ = "read"
    FLAGGED = "flagged"  # It was read, and some page or field is in doubt.
    FAILED = "failed"  # The file, a page or its fields failed. The next run tries again.
    SET_ASIDE = "set aside"  # It kept killing workers.
    SKIPPED = "skipped"  # It is neither a PDF nor an image.


@dataclass(frozen=True, kw_only=True)
class Entry:
    """Records what became of a file. A group's record has one on each line."""

    url: str
    source: str
    version: str
    revision: int  # Of two entries for one URL, the one with the higher revision holds.
    status: Status
    name: str  # This is the Markdown's path in the output, without `.md`.
    errors: Sequence[str] = ()
    # The rest describes the files in the output. They may be of an earlier version, if this one failed.
    files_version: str | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # Each has its SHA-256, by its path in the output.
    read_by: Mapping[str, int] = field(default_factory=dict)  # This counts each reader's pages.
    flags: Sequence[str] = ()
    fields: Mapping[str, Any] | None = None
    field_flags: Mapping[str, str] = field(default_factory=dict)

    @property
    def page_count(self) -> int:
        return sum(self.read_by.values())


class Task(NamedTuple):
    """A file that is to be read."""

    source: Source
    name: str  # This is the Markdown's path in the output, without `.md`.
    earlier: Entry | None = None  # This is the file's latest entry from an earlier run.

    def entry(self, status: Status, **details: Any) -> Entry:
        return Entry(
            url=self.source.place.url,
            source=self.source.shown_as,
            version=self.source.version,
            revision=self.earlier.revision + 1 if self.earlier else 1,
            status=status,
            name=self.name,
            **details,
        )

    def unread(self, status: Status, errors: Sequence[str] = ()) -> Entry:
        """Gives the entry of a reading that wrote nothing. The files of an earlier one stay."""
        earlier = self.earlier
        if not earlier:
            return self.entry(status, errors=errors)
        return self.entry(
            status,
            errors=errors,
            files_version=earlier.files_version,
            files=earlier.files,
            read_by=earlier.read_by,
            flags=earlier.flags,
            fields=earlier.fields,
            field_flags=earlier.field_flags,
        )


@dataclass(frozen=True, repr=False)
class Job:
    """All that a worker needs besides its groups. It may hold keys and a password, so it is never shown."""

    model: str
    reading: ReadingOptions
    writing: WritingOptions
    output: Place
    has_work: bool  # Without work, a worker only checks that its model and options suit the output.
