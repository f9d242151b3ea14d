"""Defines the decision about one value, and its form in the JSON."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from fastdeploy_vl.documents.exact_json import plain_number
from fastdeploy_vl.documents.fields.candidate import Candidate
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.record import Record
from fastdeploy_vl.documents.fields.schema import Field
from fastdeploy_vl.documents.fields.text import Source

NOT_IN_TEXT = "it is not in the document's text"


@dataclass(frozen=True)
class Verdict:
    """A field's value, where it was found, and why it may be wrong."""

    value: Any
    candidate: Candidate | None = None
    flag: str = ""


def value_for(field: Field, mention: Mention) -> Any:
    """Gives a mention in the type of a field, or None if it has no such form."""
    if field.type == "string" and not isinstance(mention.value, str) and field.format != "date":
        return mention.span.text
    return json_value(field, mention.value)


def json_value(field: Field, value: object) -> Any:
    if isinstance(value, date):
        return value.isoformat()
    if not isinstance(value, Decimal):
        return value
    if field.type == "integer":
        return int(value) if value == value.to_integral_value() else None
    return str(value) if field.type == "string" else plain_number(value)


def note_in(record: Record, path: str, verdict: Verdict) -> None:
    """Puts a value's flag and evidence into the record."""
    if verdict.flag:
        record.flags[path] = verdict.flag
    if verdict.candidate:
        record.evidence[path] = _evidence_json(verdict.candidate)


def _evidence_json(candidate: Candidate) -> dict[str, Any]:
    """Says where a value stands, and what confirms it. Only a PDF tells the box of the words themselves."""
    span = candidate.mention.span
    phrase = span.phrase
    box = span.box if phrase.source is Source.PRINT else phrase.element_box
    found: dict[str, Any] = {
        "page": phrase.page,
        "box": list(box) if box else None,
        "evidence": [each.value for each in candidate.evidence],
    }
    if candidate.label:
        found["label"] = candidate.label
    return found
