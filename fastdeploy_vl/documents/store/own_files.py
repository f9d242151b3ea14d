"""Replaces the files that we wrote, and never one that somebody made or edited."""

import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.documents.store.layout import numbered_names, read_object, stays_inside, write_object


class OwnFiles:
    """A set of files, with a record of their digests. Names are relative to the folder."""

    def __init__(self, folder: Path, record: Path) -> None:
        self._folder = folder
        self._record = record
        stored = read_object(record)
        self._digests: dict[str, list[str]] = {name: stored[name] for name in stored if stays_inside(name)}

    def is_foreign(self, name: str) -> bool:
        """Tells whether something is there that we did not write in just that form."""
        path = self._folder / name
        if not os.path.lexists(path):
            return False
        return not (path.is_file() and digest_of(path) in self._digests.get(name, ()))

    def free_name(self, name: str) -> str:
        """Gives the first of `table.csv`, `table-2.csv` and so on that we may write."""
        stem, suffix = os.path.splitext(name)
        candidates = (numbered + suffix for numbered in numbered_names(stem))
        return next(candidate for candidate in candidates if not self.is_foreign(candidate))

    def replace(self, drafts: Mapping[str, Path], kept: Collection[str] = ()) -> list[Path]:
        """Moves the drafts to their names, which must be free, and removes our other files unless `kept`.

        It gives the files that should have gone, but stay because they were edited.
        """
        new_digests = {name: digest_of(draft) for name, draft in drafts.items()}
        for name, digest in new_digests.items():
            self._digests.setdefault(name, []).append(digest)
        # With the old and the new digests on record, a kill leaves no file of ours looking edited.
        write_object(self._record, self._digests)

        for name, draft in drafts.items():
            self._move_in(draft, name, new_digests[name])
            self._digests[name] = [new_digests[name]]

        edited = []
        for name in sorted(self._digests.keys() - drafts.keys() - set(kept)):
            if self.is_foreign(name):
                edited.append(self._folder / name)
            else:
                (self._folder / name).unlink(missing_ok=True)
                del self._digests[name]
        write_object(self._record, self._digests)
        return edited

    def _move_in(self, draft: Path, name: str, digest: str) -> None:
        """Leaves an equal file alone, so that its time of change stays true."""
        path = self._folder / name
        if path.is_file() and digest_of(path) == digest:
            draft.unlink()
            return
        path.parent.mkdir(exist_ok=True)
        shutil.move(draft, path)
