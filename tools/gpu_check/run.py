"""Defines what a run is told, and what its cases give back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Run:
    """The settings that every case of a run gets."""

    library: Path
    scratch: Path
    emulated: bool
    seed: int

    @property
    def device(self) -> str:
        return "cpu" if self.emulated else "cuda"


@dataclass(frozen=True)
class Outcome:
    """The result of one case."""

    fault: str = ""  # This says why the case failed. It is empty if the case passed.
    figures: dict[str, Any] = field(default_factory=dict)


# A part's `checks(run)` lists these by name. Listing them touches no device.
Checks: TypeAlias = dict[str, Callable[[], Outcome]]
