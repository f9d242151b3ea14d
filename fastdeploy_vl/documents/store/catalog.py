"""Decides which name a file gets, and which earlier results are its own.

Earlier results are a file's own if they came from its path. Failing that, they are if they have its content
and came from a file that it stands for: see `twins.py`. Each such name then meets one of three fates.

| The name | Fate |
|---|---|
| Is in the right folder, has the file's stem, and is not edited | The first such name is used again. |
| Has the file's content, and is edited or merely lies in another folder | It stays beside the one in use. |
| Has other content, or is left from before a move | It is superseded, and goes once the file is published. |
"""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.documents.store import migration
from fastdeploy_vl.documents.store.index import Index
from fastdeploy_vl.documents.store.layout import numbered_names
from fastdeploy_vl.documents.store.rows import Rows
from fastdeploy_vl.documents.store.slot import Slot
from fastdeploy_vl.documents.store.twins import Twins

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    """A file's place in the output folder: the name that it uses, and its other names."""

    slot: Slot
    staying: Sequence[Slot]  # These keep their files.
    superseded: Sequence[Slot]  # These are removed once `slot` is published.

    @property
    def all_slots(self) -> list[Slot]:
        return [self.slot, *self.staying, *self.superseded]


class Catalog:
    """Hands out the names of one output folder to the files of one run."""

    def __init__(self, root: Path, files: Sequence[Path], rows: Rows) -> None:
        """`files` are all of this run's. None of them loses its results to another with the same content."""
        self._index = Index(root)
        self._rows = rows
        self._in_this_run = {os.path.realpath(file) for file in files if os.path.isfile(file)}
        self._slots: dict[Path, Slot] = {}  # The key, called a place, is `folder / name`.
        self._claimed: set[Slot] = set()
        self._surveyed: set[Path] = set()
        # These names were never published, and their source is gone. The key is `folder / its file name`.
        self._abandoned: dict[Path, list[Slot]] = {}
        self._twins: dict[str, Twins] = {}  # For each SHA-256, this has the earlier files with that content.
        self._unused_names: dict[Path, Iterator[str]] = {}

    def claim(self, file: Path, sha256: str, folder: Path, stem: str) -> Claim:
        """Reserves a name for the file in `folder`, and hands it its earlier results and its row."""
        source = os.path.realpath(file)
        self._survey(folder, stem)
        self._return_to_originals(source, sha256)

        at_path = self._slots_at(source)
        moved = self._take_moved_slots(source, sha256, folder, at_path)
        earlier = [*at_path, *moved]
        rightly_named = [slot for slot in earlier if slot.folder == folder and slot.stem == stem]
        usable = [slot for slot in rightly_named if not slot.is_edited()]
        chosen = usable[0] if usable else self._take_free_slot(folder, stem)

        staying = []
        superseded = []
        for slot in earlier:
            if slot is chosen:
                continue
            is_only_elsewhere = slot in at_path and slot.stem == stem
            if slot.sha256 == sha256 and (is_only_elsewhere or slot.is_edited()):
                staying.append(slot)
            else:
                superseded.append(slot)

        claim = Claim(chosen, staying, superseded)
        self._record(claim, file, sha256)
        return claim

    def other_holders(self, sha256: str, claim: Claim) -> list[Slot]:
        """Lists the names of other files that have this content."""
        slots = (self._slot(place) for place in self._index.by_content(sha256))
        return [slot for slot in slots if slot.sha256 == sha256 and slot not in claim.all_slots]

    def _record(self, claim: Claim, file: Path, sha256: str) -> None:
        """Writes a claim down. Superseded names keep their source, to be found again after a kill."""
        source = os.path.realpath(file)
        for slot in claim.all_slots:
            self._claimed.add(slot)
            if slot.source and slot.source != source:
                self._rows.move(slot.source, file)

        chosen = claim.slot
        is_from_elsewhere = chosen.locate_source() != source
        if chosen.source and is_from_elsewhere and not chosen.is_source_gone():
            chosen.originals = list(dict.fromkeys([chosen.source, *chosen.originals]))
        for slot in (chosen, *claim.staying):
            slot.assign(source)
        for slot in claim.all_slots:
            self._index.add(slot, source, sha256)

    def _slot(self, place: Path) -> Slot:
        if place not in self._slots:
            self._slots[place] = migration.open_slot(place.parent, place.name)
        return self._slots[place]

    def _survey(self, folder: Path, stem: str) -> None:
        """Indexes the names of this stem. They may be copies, or from a run with a subfolder as output."""
        if folder / stem in self._surveyed:
            return
        self._surveyed.add(folder / stem)
        for name in numbered_names(stem):
            slot = self._slot(folder / name)
            if slot.is_free:
                return
            self._index.add(slot, slot.locate_source(), slot.sha256)
            if slot.source and not slot.sha256 and slot.is_source_gone():
                self._abandoned.setdefault(folder / os.path.basename(slot.source), []).append(slot)

    def _slots_at(self, source: str) -> list[Slot]:
        """Lists the unclaimed names that belong to the file at this real path."""
        slots = [self._slot(place) for place in dict.fromkeys(self._index.by_source(source))]
        return [slot for slot in slots if slot not in self._claimed and slot.locate_source() == source]

    def _return_to_originals(self, source: str, sha256: str) -> None:
        """Gives a changed copy's results back to its original, if that is unchanged and has none."""
        for slot in self._slots_at(source):
            if slot.sha256 in (None, sha256):
                continue
            for original in slot.originals:
                is_unchanged = os.path.isfile(original) and digest_of(Path(original)) == slot.sha256
                if is_unchanged and not self._has_results(original):
                    logger.warning(
                        "%r has changed; its earlier results stay as those of %r", source, original
                    )
                    self._rows.move(source, Path(original))
                    slot.assign(original)
                    self._index.add(slot, original, slot.sha256)
                    break

    def _has_results(self, source: str) -> bool:
        return any(self._slot(place).source == source for place in self._index.by_source(source))

    def _take_moved_slots(
        self, source: str, sha256: str, folder: Path, at_path: Sequence[Slot]
    ) -> list[Slot]:
        """Gives the names that the file had at another path, unless this path has its content already."""
        if any(slot.sha256 == sha256 for slot in at_path):
            return []
        moved = self._unclaimed(self._twins_of(sha256).take(source, folder))
        if moved or at_path:
            return [slot for slot in moved if slot not in at_path]
        # A vanished file of this name may have been interrupted here. Its saved pages will show if they fit.
        return self._unclaimed(self._abandoned.get(folder / os.path.basename(source), []))[:1]

    def _twins_of(self, sha256: str) -> Twins:
        """Collects the names that have this content or were begun for it, except this run's files'."""
        if sha256 not in self._twins:
            slots = [self._slot(place) for place in self._index.by_content(sha256)]
            matching = [slot for slot in slots if slot.source and slot.sha256 in (sha256, None)]
            self._twins[sha256] = Twins(
                slot for slot in matching if slot.locate_source() not in self._in_this_run
            )
        return self._twins[sha256]

    def _unclaimed(self, slots: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot not in self._claimed]

    def _take_free_slot(self, folder: Path, stem: str) -> Slot:
        """Goes on where the last search for this stem ended, so many files of one name cost no more."""
        names = self._unused_names.setdefault(folder / stem, numbered_names(stem))
        slots = (self._slot(folder / name) for name in names)
        slot = next(slot for slot in slots if slot.is_free)
        slot.stem = stem
        return slot
