"""Decides which files a shard has to read, and what their results are called.

Shards do not talk to each other. Each lists all the inputs and works out all the names. They agree because
neither a file's shard nor its name depends on how far the others have come.
"""

import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.corpus.ledger import Standing
from fastdeploy_vl.corpus.records import Source, Status, Task
from fastdeploy_vl.corpus.summaries import FIELDS, INDEX
from fastdeploy_vl.documents.sources.finding import has_document_suffix
from fastdeploy_vl.documents.store.layout import numbered_names, stays_inside, stem_of

# An object's key may have these as folders. On a disk they would lead elsewhere.
_HARMLESS_FOLDERS = {".": "_", "..": "__"}
_RESULT_SUFFIXES = (".md", ".json", ".chunks.jsonl")


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def of(cls, given: object) -> "Shard":
        """Takes `I/N`, or None for the whole corpus."""
        if given is None:
            return cls()
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", given) if isinstance(given, str) else None
        if not match or int(match[1]) >= int(match[2]):
            raise InputError(f"shard must be I/N with I from 0 to N - 1, such as 0/8, not {brief(given)}")
        return cls(int(match[1]), int(match[2]))

    def has(self, source: Source) -> bool:
        """Tells whether the file is this shard's.

        Files that want the same name go to the same shard, which alone settles who gets it.
        """
        wanted_name = _wanted_name(source).encode(errors="surrogatepass")
        return zlib.crc32(wanted_name) % self.total == self.number


@dataclass
class Plan:
    """A shard's files."""

    tasks: list[Task] = field(default_factory=list)
    settled: Counter[Status] = field(default_factory=Counter)  # This counts the files that need no reading.
    set_aside: list[Source] = field(default_factory=list)  # These are among them.


def make_plan(
    sources: Sequence[Source], standings: Mapping[str, Standing], shard: Shard, *, retry_set_aside: bool
) -> Plan:
    names = _Names(standings)
    plan = Plan()
    for source, name in zip(sources, names.assign(sources), strict=True):
        if not shard.has(source):
            continue
        standing = standings.get(source.place.url)
        if standing is None or names.is_disputed(standing) or _is_due(source, standing, retry_set_aside):
            plan.tasks.append(Task(source, name))
            continue
        plan.settled[standing.status] += 1
        if standing.status is Status.SET_ASIDE:
            plan.set_aside.append(source)
    return plan


def _is_due(source: Source, standing: Standing, retry_set_aside: bool) -> bool:
    """Tells whether a file that an earlier run has met must be read again."""
    if standing.version != source.version:
        return True
    if standing.status is Status.SET_ASIDE:
        return retry_set_aside
    return standing.status is Status.FAILED


class _Names:
    """Gives out names as `parse --keep-folders` does. A file keeps the name that it once got."""

    def __init__(self, standings: Mapping[str, Standing]) -> None:
        self._owners: dict[str, str] = {}
        # Shards that listed different inputs may have given one name to two files. Both are read again.
        self._disputed: set[str] = set()
        for url, standing in standings.items():
            if standing.status is Status.SKIPPED or not stays_inside(standing.name):
                continue
            if self._owners.setdefault(standing.name, url) != url:
                self._disputed.add(standing.name)
        self._untried: dict[str, Iterator[str]] = {}
        self._folders: set[str] = set()

    def is_disputed(self, standing: Standing) -> bool:
        return standing.status is not Status.SKIPPED and standing.name in self._disputed

    def assign(self, sources: Sequence[Source]) -> list[str]:
        names = {url: name for name, url in self._owners.items()}
        for folder in {posixpath.dirname(_wanted_name(source)) for source in sources}:
            self._folders.update([folder, *map(str, PurePosixPath(folder).parents)])
        # A file with another suffix is seldom a document, so it must not take the name of one.
        for source in sorted(sources, key=lambda source: not has_document_suffix(source.relative_path)):
            url = source.place.url
            if url not in names:
                names[url] = self._take(_wanted_name(source), url)
        return [names[source.place.url] for source in sources]

    def _is_free(self, name: str) -> bool:
        """Tells whether no file has the name, and no folder lies where its results would go."""
        if name in self._owners:
            return False
        return not any(name + suffix in self._folders for suffix in _RESULT_SUFFIXES)

    def _take(self, wanted: str, url: str) -> str:
        name = wanted
        while not self._is_free(name):
            # The search goes on where it last ended, so many files of one name cost no more.
            name = next(self._untried.setdefault(wanted, numbered_names(wanted)))
        self._owners[name] = url
        return name


def _wanted_name(source: Source) -> str:
    *folders, file_name = source.relative_path.split("/")
    harmless = [_HARMLESS_FOLDERS.get(folder, folder) for folder in folders]
    if harmless and harmless[0] in (INDEX, FIELDS):
        harmless[0] += "_"  # The folder would otherwise take the place of that file.
    return posixpath.join(*harmless, stem_of(Path(file_name)))
