"""Writes the PDFs' own text as if it were `parse`'s output, to show what a model adds."""

from collections.abc import Iterator
from pathlib import Path

from tools.accuracy import poppler


def write_text_layers(pages: Path, output: Path) -> Iterator[Path]:
    """Writes NAME.md for each NAME.pdf into a new folder, and yields its path."""
    output.mkdir(parents=True)
    for pdf in sorted(pages.glob("*.pdf")):
        path = output / f"{pdf.stem}.md"
        path.write_text(poppler.plain_text(pdf), encoding="utf-8")
        yield path
