"""What came of reading a page. It is saved, and the Markdown and JSON follow from it."""

from dataclasses import dataclass, field
from typing import Literal

from fastdeploy_vl.core.elements import Box, Element, Size


@dataclass(frozen=True)
class Check:
    """One thing that checking did."""

    kind: Literal["second reading", "correction", "text layer", "dropped", "boxes scaled"]
    box: Box | None
    before: str  # the text that was replaced or dropped, or why a part was read again
    after: str  # the text that came of it, if any was used


@dataclass(frozen=True)
class Reading:
    size: Size  # of the upright page
    elements: list[Element] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why it may be incomplete or wrong
    checks: list[Check] = field(default_factory=list)
    rotation: int = 0  # the degrees, clockwise, by which the page was turned
    interrupted: bool = False  # a second reading failed, so the next run reads the page again
