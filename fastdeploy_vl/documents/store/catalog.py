"""Decides which name a file gets, and which earlier results are its own.

Earlier results belong to a file if they came from its path, or if they have its content and came from a
file that it has replaced: one that is gone, or one of the same name in a copied folder.
"""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_vl.documents.store import migration
from fastdeploy_vl.documents.store.index import Index
from fastdeploy_vl.documents.store.slot import Slot

_MAX_STEM_BYTES = 200  # File systems allow 255, and suffixes need some room.


@dataclass(frozen=True)
class Claim:
    """A file's place in the output folder."""

    slot: Slot  # Its results go here.
    superseded: Sequence[Slot]  # These go once it is published: they have its old name or its old content.
    staying: Sequence[Slot]  # These stay beside it, as the user edited them or they lie in another folder.
    earlier_paths: Sequence[
        str
    ]  # It was at these real paths before. The last one had today's content, if any.

    @property
    def others(self) -> list[Slot]:
        return [*self.superseded, *self.staying]


class Catalog:
    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        """`files` are all of this run's. None of them loses its results to another with the same content."""
        self._index = Index(root)
        self._in_this_run = {os.path.realpath(file) for file in files if os.path.isfile(file)}
        self._slots: dict[Path, Slot] = {}
        self._claimed: set[Slot] = set()
        self._surveyed: set[Path] = set()
        self._abandoned: dict[Path, list[Slot]] = {}
        self._twins: dict[str, dict[str, list[Slot]]] = {}
        self._unused_names: dict[Path, Iterator[str]] = {}

    def claim(self, file: Path, sha256: str, folder: Path) -> Claim:
        """Finds the file's earlier results, and reserves a name for it in `folder`."""
        source = os.path.realpath(file)
        stem = _stem_of(file)
        self._survey(folder, stem)

        at_path = self._slots_at(source)
        moved: list[Slot] = []
        if not any(slot.sha256 == sha256 for slot in at_path):
            moved = self._slots_moved_to(source, sha256, folder)
        if not (at_path or moved):
            moved = self._abandoned_slot(source, folder)
        leftovers = self._leftovers_of(at_path, source, sha256)
        earlier = list(dict.fromkeys([*leftovers, *at_path, *moved]))
        earlier_paths = [slot.source for slot in earlier if slot.source and slot.source != source]

        usable = (slot for slot in [*at_path, *moved] if _can_serve(slot, folder, stem))
        chosen = next(usable, None) or self._free_slot(folder, stem)
        superseded = []
        staying = []
        for slot in earlier:
            if slot is chosen:
                continue
            is_current = slot.sha256 == sha256
            if is_current and (slot in at_path or slot.is_edited()):
                staying.append(slot)
            else:
                superseded.append(slot)

        self._claimed.update([chosen, *earlier])
        for slot in (chosen, *staying):
            slot.assign(source)
            self._index.add(slot, sha256)
        return Claim(chosen, superseded, staying, earlier_paths)

    def _slot(self, place: Path) -> Slot:
        if place not in self._slots:
            self._slots[place] = migration.open_slot(place.parent, place.name)
        return self._slots[place]

    def _survey(self, folder: Path, stem: str) -> None:
        """Indexes the names of this stem. A run with a subfolder as its output may have written them."""
        if folder / stem in self._surveyed:
            return
        self._surveyed.add(folder / stem)
        for name in _names_for(stem):
            slot = self._slot(folder / name)
            if slot.is_free:
                return
            self._index.add(slot, slot.sha256)
            if slot.source and not slot.sha256 and _is_gone(slot):
                self._abandoned.setdefault(folder / os.path.basename(slot.source), []).append(slot)

    def _abandoned_slot(self, source: str, folder: Path) -> list[Slot]:
        """Gives a name that a vanished namesake never filled, since its saved pages may fit this file."""
        return self._unclaimed(self._abandoned.get(folder / os.path.basename(source), []))[:1]

    def _slots_at(self, source: str) -> list[Slot]:
        """Lists the names that belong to this path, also where the project was moved or copied as a whole."""
        found = []
        for place in dict.fromkeys(self._index.by_source(source)):
            slot = self._slot(place)
            came_along = slot.relocated_source == source and slot.source not in self._in_this_run
            if slot not in self._claimed and (slot.source == source or came_along):
                found.append(slot)
        return found

    def _slots_moved_to(self, source: str, sha256: str, folder: Path) -> list[Slot]:
        """Lists the names of the one earlier file that this one most likely is."""
        twins = self._twins_of(sha256)
        fallback = None
        for path, slots in twins.items():
            same_name = os.path.basename(path) == os.path.basename(source)
            if same_name and any(slot.folder == folder for slot in slots):
                return self._unclaimed(twins.pop(path))
            if _is_gone(slots[0]) and (fallback is None or same_name):
                fallback = path
        return self._unclaimed(twins.pop(fallback)) if fallback else []

    def _leftovers_of(self, at_path: Sequence[Slot], source: str, sha256: str) -> list[Slot]:
        """Lists further results of a changed file's old content, from folders that it has since left."""
        leftovers = []
        for old_content in {slot.sha256 for slot in at_path if slot.sha256} - {sha256}:
            for path, slots in self._twins_of(old_content).items():
                if os.path.basename(path) == os.path.basename(source) and _is_gone(slots[0]):
                    leftovers += self._unclaimed(slots)
        return leftovers

    def _twins_of(self, sha256: str) -> dict[str, list[Slot]]:
        """Groups the names with this content by their source, leaving out the files of this run."""
        if sha256 not in self._twins:
            twins = defaultdict(list)
            for place in self._index.by_content(sha256):
                slot = self._slot(place)
                is_in_run = not self._in_this_run.isdisjoint([slot.source, slot.relocated_source])
                # A name without any content yet is that of a run which was interrupted.
                if slot.source and slot.sha256 in (sha256, None) and not is_in_run:
                    twins[slot.source].append(slot)
            self._twins[sha256] = dict(twins)
        return self._twins[sha256]

    def _unclaimed(self, slots: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot not in self._claimed]

    def _free_slot(self, folder: Path, stem: str) -> Slot:
        """Goes on where the last search for this stem ended, so many files of one name cost no more."""
        names = self._unused_names.setdefault(folder / stem, _names_for(stem))
        slots = (self._slot(folder / name) for name in names)
        return next(slot for slot in slots if slot.is_free)


def _stem_of(file: Path) -> str:
    shortened = os.fsencode(file.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
    return shortened.lstrip(".") or "document"


def _names_for(stem: str) -> Iterator[str]:
    yield stem
    for number in itertools.count(2):
        yield f"{stem}-{number}"


def _can_serve(slot: Slot, folder: Path, stem: str) -> bool:
    """Tells whether a file may keep a name that it had."""
    is_named_right = re.fullmatch(rf"{re.escape(stem)}(-\d+)?", slot.name) is not None
    return slot.folder == folder and is_named_right and not slot.is_edited()


def _is_gone(slot: Slot) -> bool:
    """Tells whether the source has left its place, in this copy of the project or altogether."""
    return not any(path and os.path.exists(path) for path in (slot.source, slot.relocated_source))
