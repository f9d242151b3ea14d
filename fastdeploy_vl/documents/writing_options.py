"""The options of `parse` that say what is written besides Markdown and JSON."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastdeploy_vl.core.validation import boolean
from fastdeploy_vl.documents.fields.schema import Schema, read_schema
from fastdeploy_vl.documents.fields_model import FieldsModelChoice
from fastdeploy_vl.documents.options import Location
from fastdeploy_vl.documents.store.layout import Extra


@dataclass(frozen=True, kw_only=True)
class WritingOptions:
    """The keywords as the user gave them. docs/documents.md describes each."""

    schema: Location | Mapping[str, Any] | None = None
    fields_model: Location | None = None
    fields_server: str | None = None
    fields_api_key: str | None = field(default=None, repr=False)
    chunks: bool = False
    tables: bool = False
    page_markers: bool = False
    draw: bool = False


@dataclass(frozen=True)
class WritingPlan:
    """The options once they are checked."""

    schema: Schema | None
    fields_model: FieldsModelChoice
    extras: frozenset[Extra]
    page_markers: bool


def plan_writing(options: WritingOptions) -> WritingPlan:
    is_wanted = {
        Extra.CHUNKS: boolean("chunks", options.chunks),
        Extra.TABLES: boolean("tables", options.tables),
        Extra.DRAWINGS: options.draw,
    }
    extras = frozenset(extra for extra in Extra if is_wanted[extra])
    page_markers = boolean("page_markers", options.page_markers)
    schema = None if options.schema is None else read_schema(options.schema)

    name = options.fields_model
    if isinstance(name, os.PathLike):
        name = os.fspath(name)
    fields_model = FieldsModelChoice(name, options.fields_server, options.fields_api_key)
    fields_model.check(has_schema=schema is not None)
    return WritingPlan(schema, fields_model, extras, page_markers)
