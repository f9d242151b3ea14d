"""Defines the result of extracting a document's fields."""

from dataclasses import dataclass, field
from typing import Any

WHOLE_RECORD = "*"  # A flag under this path is about all of a document's fields.


@dataclass
class Record:
    """The schema's object. The two others go by a value's path, such as `total` or `items.0.amount`."""

    fields: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)  # These say why a value may be wrong.
    evidence: dict[str, Any] = field(default_factory=dict)  # This says where it stands, and what confirms it.

    def flag_if_partial(self, read_count: int, page_count: int) -> None:
        """Flags the whole record if it comes from only some of the document's pages."""
        if read_count < page_count:
            self.flags[WHOLE_RECORD] = f"only {read_count} of {page_count} pages were read"
