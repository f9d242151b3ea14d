"""Removes what is left of a published file's former names and former content."""

import logging
import os
from pathlib import Path

from fastdeploy_vl.documents.store import migration
from fastdeploy_vl.documents.store.catalog import Catalog
from fastdeploy_vl.documents.store.document import StoredDocument
from fastdeploy_vl.documents.store.page_cache import Readings
from fastdeploy_vl.documents.store.rows import Rows

logger = logging.getLogger(__name__)


class Cleanup:
    """The removals of one run. A run that is killed leaves the rest to the next run over the same file."""

    def __init__(self, root: Path, catalog: Catalog, rows: Rows) -> None:
        self.has_changed_files = False
        self._root = root
        self._catalog = catalog
        self._rows = rows
        self._old_readings: list[tuple[Readings, str]] = []

    def after_publishing(self, document: StoredDocument) -> list[Path]:
        """Leaves nothing but this version of the file. It gives the edited files, which have to stay."""
        sha256 = document.source.sha256
        if document.old_contents:
            self._announce_change(document)
        self._rows.settle(document.source.path, sha256)

        document.saved.remove_other_versions()
        for slot in (document.slot, *document.claim.staying):
            migration.discard_older_pages(slot, sha256)
        for half_written in document.slot.state.glob(".*.partial"):
            half_written.unlink()
        edited = self._remove_superseded(document)

        for version in document.readings.versions():
            if version != sha256:
                self._old_readings.append((document.readings, version))
        return edited

    def finish(self) -> None:
        """Deletes the readings of old versions. Until the run ends, another file may want them."""
        for readings, version in self._old_readings:
            readings.remove(version)
        if self.has_changed_files:
            migration.discard_unowned_readings(self._root)

    def _announce_change(self, document: StoredDocument) -> None:
        name = str(document.source.path)
        logger.warning("%r has changed, so its earlier results are replaced", name)
        self.has_changed_files = True
        for content in document.old_contents:
            for twin in self._catalog.other_holders(content, document.claim):
                logger.warning(
                    "what %r held before is still in %r, from an equal file", name, str(twin.markdown)
                )

    def _remove_superseded(self, document: StoredDocument) -> list[Path]:
        edited = []
        for slot in document.claim.superseded:
            is_same_content = slot.sha256 == document.source.sha256
            if is_same_content and slot.markdown.exists():
                logger.info("%r is now %r, like its source", str(slot.markdown), str(document.slot.markdown))
            Readings(self._root, slot.state).copy_to(document.readings)

            remaining = slot.clear()
            edited += remaining
            if remaining and is_same_content:
                # The name stays the file's, so that these files are named if its content changes.
                slot.assign(os.path.realpath(document.source.path))
            else:
                slot.release()
        return edited
