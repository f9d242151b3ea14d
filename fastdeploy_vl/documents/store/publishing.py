"""Writes a document's files from its saved pages. All are whole before any replaces an earlier one."""

import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.files import write_atomically
from fastdeploy_vl.documents import exact_json
from fastdeploy_vl.documents.export.block import Block
from fastdeploy_vl.documents.export.blocks import blocks_of, markdown_of
from fastdeploy_vl.documents.export.chunks import chunks_of
from fastdeploy_vl.documents.export.page_json import page_json
from fastdeploy_vl.documents.export.spreadsheets import as_csv, grid_of
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.store.document import StoredDocument
from fastdeploy_vl.documents.store.layout import Extra
from fastdeploy_vl.documents.structure.document import Survey

FORMAT_VERSION = 1


@dataclass
class Published:
    """The paths of a document's files."""

    markdown: Path
    json: Path
    chunks: Path | None = None
    tables: list[Path] = field(default_factory=list)
    # These were made from the file before it changed, and stay because the user edited them.
    outdated: list[Path] = field(default_factory=list)


class Publication:
    """One writing of a document's files."""

    def __init__(self, document: StoredDocument, failures: Mapping[int, str], *, margins: bool) -> None:
        self._document = document
        self._slot = document.slot
        self._failures = failures
        self._margins = margins
        self._survey = Survey(document.pages(failures))
        self._files = document.slot.files()
        self._pictures = document.pictures.plan(document.pages(failures), self._files)
        self._drafts = dict(self._pictures.drafts)  # This says where each new file waits, by its name.

    def write(self, header: Mapping[str, Any], *, page_markers: bool) -> tuple[Published, list[Path]]:
        """Gives the new paths, and the edited files that are no longer in use.

        `header` has what the JSON says besides its pages.
        """
        slot = self._slot
        published = Published(slot.markdown, slot.json)
        slot.staging.mkdir(parents=True, exist_ok=True)
        if Extra.CHUNKS in slot.extras:
            published.chunks = self._draft_chunks()
        if Extra.TABLES in slot.extras:
            published.tables = self._draft_tables()
        self._draft_text(slot.json.name, self._json(header))
        self._draft_text(slot.markdown.name, markdown_of(self._blocks(markers=page_markers)))

        if slot.is_edited():
            raise InputError(f"{slot.markdown} or its JSON was changed during the run, and is kept")
        self._document.pictures.record(self._pictures.by_stamp)
        edited = self._files.replace(self._drafts, kept=self._pictures.by_stamp.values())
        shutil.rmtree(slot.staging)
        slot.remove_empty_pictures_folder()
        return published, edited

    def _pages(self) -> Iterator[PageResult]:
        return self._survey.structured(self._document.pages(self._failures))

    def _blocks(self, *, markers: bool = False) -> Iterator[Block]:
        return blocks_of(
            self._pages(),
            margins=self._margins,
            markers=markers,
            pictures=self._pictures.crops,
            spelling=self._survey.spelling,
        )

    def _json(self, header: Mapping[str, Any]) -> Iterator[str]:
        """Yields the JSON with a line for each page, so that no more than one is in memory."""
        without_pages = exact_json.dumps({"version": FORMAT_VERSION, **header}, ensure_ascii=False)
        opening = without_pages.removesuffix("}")
        yield f'{opening}, "pages": ['
        separator = "\n"
        for page in self._pages():
            fields = page_json(page, self._pictures.crops, self._pictures.drawings.get(page.number))
            if self._document.is_kept(page.number):
                fields["kept"] = True
            yield separator + json.dumps(fields, ensure_ascii=False)
            separator = ",\n"
        yield "\n]}\n"

    def _draft_chunks(self) -> Path:
        name = self._files.free_name(f"{self._slot.name}.chunks.jsonl")
        chunks = chunks_of(self._blocks(), self._document.source.shown_as)
        self._draft_text(name, (json.dumps(chunk, ensure_ascii=False) + "\n" for chunk in chunks))
        return self._slot.folder / name

    def _draft_tables(self) -> list[Path]:
        paths = []
        tables = itertools.chain.from_iterable(block.tables() for block in self._blocks())
        for number, rows in enumerate(tables, 1):
            name = self._files.free_name(f"{self._slot.pictures.name}/table-{number}.csv")
            write_atomically(self._new_draft(name), as_csv(grid_of(rows)))
            paths.append(self._slot.folder / name)
        return paths

    def _draft_text(self, name: str, pieces: Iterable[str]) -> None:
        draft = self._new_draft(name)
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(pieces)

    def _new_draft(self, name: str) -> Path:
        self._drafts[name] = self._slot.staging / f"draft-{len(self._drafts)}"
        return self._drafts[name]
