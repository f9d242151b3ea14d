"""`parse`: from files to an output folder."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastdeploy_vl.core.validation import boolean, user_path
from fastdeploy_vl.documents.fields.schema import read_schema
from fastdeploy_vl.documents.options import Location, ReadingOptions, ReadingPlan
from fastdeploy_vl.documents.run import Batch
from fastdeploy_vl.documents.sources.opening import find_files
from fastdeploy_vl.documents.store.publishing import Outputs, ParsedDocument
from fastdeploy_vl.documents.store.slots import is_our_output, locked

if TYPE_CHECKING:
    from fastdeploy_vl.predictor import Predictor


class ParsedDocuments(list[ParsedDocument]):
    skipped: list[Path]  # in the folders, and no documents
    fields_csv: Path | None


def parse(
    model: "Location | Predictor",
    files: Location | Iterable[Location],
    output: Location,
    *,
    schema: Location | Mapping[str, Any] | None = None,
    chunks: bool = False,
    tables: bool = False,
    page_markers: bool = False,
    keep_folders: bool = False,
    draw: bool = False,
    **reading: Any,
) -> ParsedDocuments:
    """Turns PDFs, images and folders into Markdown and JSON in `output`; docs/documents.md has the options.

    A file or a page that fails is reported in the result's `errors`, and raises nothing.
    """
    listed = [files] if isinstance(files, str | os.PathLike) or not isinstance(files, Iterable) else files
    folder, paths = user_path("output", output), [user_path("each file", file) for file in listed]
    outputs = Outputs(
        folder,
        _common_folder(paths) if boolean("keep_folders", keep_folders) and paths else None,
        None if schema is None else read_schema(schema),
        boolean("chunks", chunks),
        boolean("tables", tables),
        boolean("page_markers", page_markers),
        draw,
    )
    plan = ReadingPlan(model, ReadingOptions(**reading))
    with locked(folder), plan.opened() as reader:
        described = {"model": plan.name, "family": reader.asker.recipe.name, "dpi": reader.dpi}
        batch = Batch(reader, outputs, described | ({"lora": plan.adapter} if plan.adapter else {}))
        found = find_files(paths, is_our_output)
        try:
            results = ParsedDocuments(batch.run(found.files))
        finally:  # an interrupted run has its rows too
            fields_csv = batch.write_fields()
        results.skipped, results.fields_csv = found.skipped, fields_csv
        return results


def _common_folder(paths: Iterable[Path]) -> Path:
    return Path(
        os.path.commonpath([os.path.abspath(path if os.path.isdir(path) else path.parent) for path in paths])
    )
