"""Decides when a document's fields are extracted anew, and when its row still holds."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.documents.fields.record import WHOLE_RECORD, Record
from fastdeploy_vl.documents.fields.schema import Schema
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.store.document import StoredDocument
from fastdeploy_vl.documents.store.keys import ReadingKeys
from fastdeploy_vl.documents.store.layout import key_of
from fastdeploy_vl.documents.store.rows import Rows


class Extractions:
    """The documents' fields during one run, which may have no schema."""

    def __init__(self, rows: Rows, schema: Schema | None, keys: ReadingKeys) -> None:
        self._rows = rows
        self._schema = schema
        self._keys = keys

    def ensure(
        self,
        document: StoredDocument,
        failures: Mapping[int, str],
        extract: Callable[[], Record],
        fields_model: object,
    ) -> None:
        """Gives the document its row. It calls `extract` unless the same model did so for the same text.

        `fields_model` is the identity of the model that fills in the schema, or None if the page model does.
        """
        assert self._schema
        source = document.source
        text = _digest_of_text(document.pages(failures))
        model_keys = self._keys.of_model if fields_model is None else [key_of(fields_model)]
        causes = {
            "file": source.sha256,
            "schema": key_of(self._schema.root),
            "request": key_of(model_keys[0], text),
        }
        reusable = [causes | {"request": key_of(key, text)} for key in model_keys]

        row = self._rows.get(source.path)
        if row and row.causes in reusable:
            record = row.record
        else:
            has_values = row is not None and row.has_values_of(source.sha256)
            record = _extract_with_caveat(document, failures, extract, must_be_whole=has_values)
        self._rows.put(source.path, self._schema.columns, causes, record)

    def record_of(self, document: StoredDocument) -> Record | None:
        """Gives the fields of this content. Those of an earlier run stay unless another schema is given."""
        row = self._rows.get(document.source.path)
        if not (row and row.has_values_of(document.source.sha256)):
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
    if unread:
        record.flags[WHOLE_RECORD] = unread_message
    else:
        record.flag_if_partial(read_count, document.source.page_count)
    return record
