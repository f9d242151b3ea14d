"""An output folder during one run. This is the store's whole interface to `parse`."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.fields.extraction import Record
from fastdeploy_vl.documents.fields.schema import Schema
from fastdeploy_vl.documents.options import ReadingPlan
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.store import migration
from fastdeploy_vl.documents.store.catalog import Catalog
from fastdeploy_vl.documents.store.cleanup import Cleanup
from fastdeploy_vl.documents.store.document import SourceFile, StoredDocument
from fastdeploy_vl.documents.store.keys import reading_keys
from fastdeploy_vl.documents.store.layout import OutputOptions, key_of
from fastdeploy_vl.documents.store.page_cache import PageCache
from fastdeploy_vl.documents.store.publishing import Publication, Published
from fastdeploy_vl.documents.store.rows import Rows

logger = logging.getLogger(__name__)

_WHOLE_RECORD = "*"  # A flag under this name is about all of a document's fields.


class OutputFolder:
    def __init__(
        self,
        outputs: OutputOptions,
        plan: ReadingPlan,
        asker: Asker,
        schema: Schema | None,
        files: Sequence[Path],
    ) -> None:
        """Opens the folder for a run over `files`. The caller holds its lock."""
        root = outputs.folder
        try:
            migration.upgrade_folder(root)
            self._keys = reading_keys(root, plan, asker, migration.former_identities(root, asker))
        except OSError as error:
            raise FastDeployVLError(f"cannot write to {root}: {explain(error)}") from None

        self._outputs = outputs
        self._plan = plan
        self._schema = schema
        self._family = asker.recipe.name
        self._older_pages = migration.OlderPages(plan, asker, self._keys)
        self._cache = PageCache(self._keys)
        self._rows = Rows(root)
        self._catalog = Catalog(root, files, self._rows)
        self._cleanup = Cleanup(root, self._catalog, self._rows)

    def open_document(self, file: Path, page_count: int) -> StoredDocument:
        """Gives a file its name, and all that earlier runs made of it."""
        source = SourceFile(file, digest_of(file), page_count)
        claim = self._catalog.claim(file, source.sha256, self._outputs.folder_for(file))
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
        self._cleanup.finish()

    def ensure_fields(
        self, document: StoredDocument, failures: Mapping[int, str], extract: Callable[[], Record]
    ) -> None:
        """Gives the document its row. It calls `extract` unless the same model did so for the same text."""
        assert self._schema
        source = document.source
        text = _digest_of_text(document.pages(failures))
        causes = {
            "file": source.sha256,
            "schema": key_of(self._schema.root),
            "request": key_of(self._keys.current, text),
        }
        reusable = [causes | {"request": key_of(key, text)} for key in self._keys.accepted]

        row = self._rows.get(source.path)
        if row and row.causes in reusable:
            record = row.record
        else:
            has_values = row is not None and row.has_values and row.content == source.sha256
            record = _extract_with_caveat(document, failures, extract, must_be_whole=has_values)
        self._rows.put(source.path, self._schema.columns, causes, record)

    def fields_of(self, document: StoredDocument) -> Record | None:
        """Gives the fields of this content. Those of an earlier run stay unless another schema is given."""
        row = self._rows.get(document.source.path)
        if not (row and row.has_values and row.content == document.source.sha256):
            return None
        if self._schema and row.causes["schema"] != key_of(self._schema.root):
            return None
        return row.record

    def note_failure(self, file: Path, reason: str) -> None:
        """Puts a file's failure into fields.csv, if this run writes that. A folder is no document."""
        if not self._schema or os.path.isdir(file):
            return
        sha256 = None
        with contextlib.suppress(OSError):  # The document has its error already.
            if file.is_file():
                sha256 = digest_of(file)
                self._rows.put_failure(file, self._schema.columns, sha256, reason)
        if not sha256:
            self._rows.note_unreadable(file, self._schema.columns, reason)

    def write_fields_csv(self) -> Path | None:
        """Writes fields.csv, even without a schema if a file with a row has moved or changed."""
        if self._schema or self._rows.is_csv_stale:
            path = self._rows.write_csv()
            if self._cleanup.has_changed_files:
                for edited in self._rows.edited_csvs:
                    logger.warning("%r was edited, so it is kept, and may hold earlier values", str(edited))
            return path
        return None

    def _header(self, source: SourceFile, record: Record | None) -> dict[str, Any]:
        header = {
            "source": str(source.path),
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
        return header


def _digest_of_text(pages: Iterable[PageResult]) -> str:
    digest = hashlib.sha256()
    for page in pages:
        texts = [element.text for element in page.elements]
        digest.update(json.dumps([texts, page.number]).encode())
    return digest.hexdigest()


def _extract_with_caveat(
    document: StoredDocument,
    failures: Mapping[int, str],
    extract: Callable[[], Record],
    *,
    must_be_whole: bool,
) -> Record:
    """Flags a record that comes from only some pages. It must not replace one that came from more."""
    read_count = 0
    unread = []
    for page in document.pages(failures):
        if page.failed:
            unread.append(str(page.number))
        else:
            read_count += 1

    unread_message = f"page {', '.join(unread)} could not be read"
    if unread and (must_be_whole or not read_count):
        raise FastDeployVLError(unread_message)

    record = extract()
    page_count = document.source.page_count
    if unread:
        record.flags[_WHOLE_RECORD] = unread_message
    elif read_count < page_count:
        record.flags[_WHOLE_RECORD] = f"only {read_count} of {page_count} pages were read"
    return record
