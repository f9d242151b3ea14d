"""An output folder during one run. This is the store's whole interface to `parse`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.fields.record import Record
from fastdeploy_vl.documents.fields.schema import Schema
from fastdeploy_vl.documents.options import ReadingPlan
from fastdeploy_vl.documents.store import migration
from fastdeploy_vl.documents.store.catalog import Catalog
from fastdeploy_vl.documents.store.cleanup import Cleanup
from fastdeploy_vl.documents.store.document import SourceFile, StoredDocument
from fastdeploy_vl.documents.store.extractions import Extractions
from fastdeploy_vl.documents.store.keys import ReadingKeys, model_keys
from fastdeploy_vl.documents.store.layout import OutputOptions
from fastdeploy_vl.documents.store.page_cache import PageCache
from fastdeploy_vl.documents.store.publishing import Publication, Published
from fastdeploy_vl.documents.store.rows import Rows

logger = logging.getLogger(__name__)


class OutputFolder:
    def __init__(
        self,
        outputs: OutputOptions,
        plan: ReadingPlan,
        open_model: Callable[[], Asker],
        schema: Schema | None,
        files: Sequence[Path],
    ) -> None:
        """Opens the folder for a run over `files`. The caller holds its lock.

        `open_model` is called only for a page that the model has read, or is to read.
        """
        root = outputs.folder
        try:
            migration.upgrade_folder(root)
        except OSError as error:
            raise _unwritable(root, error) from None

        def find_model_keys() -> list[str]:
            asker = open_model()
            try:
                return model_keys(root, plan, asker, migration.former_identities(root, asker))
            except OSError as error:
                raise _unwritable(root, error) from None

        self._keys = ReadingKeys(plan, find_model_keys)
        self._outputs = outputs
        self._plan = plan
        self._schema = schema
        self._family = plan.family.name
        self._older_pages = migration.OlderPages(plan, open_model, self._keys)
        self._cache = PageCache(self._keys)
        self._rows = Rows(root)
        self._catalog = Catalog(root, files, self._rows)
        self._cleanup = Cleanup(root, self._catalog, self._rows)
        self.fields = Extractions(self._rows, schema, self._keys)

    def open_document(self, file: Path, page_count: int) -> StoredDocument:
        """Gives a file its name, and all that earlier runs made of it."""
        alias = self._outputs.alias_of(file)
        source = SourceFile(file, alias.source, digest_of(file), page_count)
        claim = self._catalog.claim(file, source.sha256, self._outputs.folder_for(file), alias.stem)
        claim.slot.add_extras(self._outputs.extras)
        for slot in claim.all_slots:
            claim.slot.add_extras(slot.extras)
            self._older_pages.adopt(slot, source.sha256)
        return StoredDocument(self._outputs.folder, source, claim, self._keys, self._cache)

    def publish(
        self, document: StoredDocument, failures: Mapping[int, str], record: Record | None
    ) -> Published:
        """Writes the document's files, and then removes what is left of its old name and its old content."""
        if document.old_contents and all(page.failed for page in document.pages(failures)):
            raise FastDeployVLError("the file has changed, but its earlier results stay until a page is read")

        publication = Publication(document, failures, margins=self._plan.margins)
        header = self._header(document.source, record)
        published, edited = publication.write(header, page_markers=self._outputs.page_markers)
        edited += self._cleanup.after_publishing(document)
        if document.old_contents:
            published.outdated = edited
        # This comes last, so that after a kill the next run notices the change again.
        document.slot.mark_published(document.source.sha256)
        return published

    def forget_old_versions(self) -> None:
        """Deletes the last of changed files' old text. Call it when the run ends."""
        self._cleanup.finish()

    def write_fields_csv(self) -> Path | None:
        """Writes fields.csv, even without a schema if a file with a row has moved or changed."""
        if not (self._schema or self._rows.is_csv_stale):
            return None
        path = self._rows.write_csv()
        if self._cleanup.has_changed_files:
            for edited in self._rows.edited_csvs:
                logger.warning("%r was edited, so it is kept, and may hold earlier values", str(edited))
        return path

    def _header(self, source: SourceFile, record: Record | None) -> dict[str, Any]:
        header = {
            "source": source.shown_as,
            "sha256": source.sha256,
            "page_count": source.page_count,
            "model": self._plan.model.name,
            "family": self._family,
            "dpi": self._plan.dpi,
        }
        if self._plan.model.adapter:
            header["lora"] = self._plan.model.adapter
        if record:
            header["fields"] = record.fields
            header["field_flags"] = record.flags
            header["field_evidence"] = record.evidence
        return header


def _unwritable(root: Path, error: OSError) -> FastDeployVLError:
    return FastDeployVLError(f"cannot write to {root}: {explain(error)}")
