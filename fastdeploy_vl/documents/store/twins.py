"""Among earlier files of equal content, finds the one that a file at a new path most likely is."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path

from fastdeploy_vl.documents.store.slot import Slot


class Twins:
    """The names of files with one content. Each earlier file is handed out once, the oldest first."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._slots_by_source: dict[str, list[Slot]] = {}
        self._namesakes: dict[tuple[Path, str], deque[str]] = defaultdict(deque)
        self._gone_namesakes: dict[str, deque[str]] = defaultdict(deque)
        self._gone: deque[str] = deque()

        for slot in slots:
            assert slot.source
            file_name = os.path.basename(slot.source)
            self._slots_by_source.setdefault(slot.source, []).append(slot)
            self._namesakes[slot.folder, file_name].append(slot.source)
            if slot.is_source_gone():
                self._gone_namesakes[file_name].append(slot.source)
                self._gone.append(slot.source)

    def take(self, source: str, folder: Path) -> list[Slot]:
        """Gives one earlier file's names, for the file at `source` whose results go to `folder`."""
        file_name = os.path.basename(source)
        best_first = (
            self._namesakes[folder, file_name],  # Its folder was renamed or copied.
            self._gone_namesakes[file_name],  # It was moved to another mirrored folder.
            self._gone,  # It was renamed.
        )
        for candidates in best_first:
            while candidates:
                slots = self._slots_by_source.pop(candidates.popleft(), None)
                if slots:
                    return slots
        return []
