"""Pairs the files in a folder of pages with those that `parse` wrote for them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def truths(pages: Path, suffix: str) -> Iterator[tuple[str, Any]]:
    """Yields the name and the content of each JSON file that is called NAME + `suffix`."""
    for path in sorted(pages.glob(f"*{suffix}")):
        yield path.name.removesuffix(suffix), json.loads(path.read_bytes())


def parsed_markdown(output: Path, name: str) -> str | None:
    """Returns a document's Markdown, or None if it was not parsed."""
    path = output / f"{name}.md"
    return path.read_text(encoding="utf-8") if path.exists() else None


def parsed_json(output: Path, name: str) -> dict[str, Any]:
    """Returns a document's JSON, which is empty if it was not parsed."""
    path = output / f"{name}.json"
    return json.loads(path.read_bytes()) if path.exists() else {}
