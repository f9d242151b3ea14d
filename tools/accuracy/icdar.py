"""Makes a folder of pages from the files of the ICDAR 2013 table competition.

Its organisers, Göbel, Hassan, Oro and Orsi, labelled the cells of each NAME.pdf in NAME-str.xml.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import pypdfium2 as pdfium  # type: ignore[import-untyped]

from tools.accuracy import tables
from tools.accuracy.tables import LabelledCell

_LABELS_SUFFIX = "-str.xml"


def write_pages(competition: Path, pages: Path) -> Iterator[Path]:
    """Writes each document's first page with a table, and the cells on it. Yields the PDFs' paths."""
    if pages.resolve() == competition.resolve():
        raise ValueError("the pages need a folder of their own, or they would replace the competition's PDFs")
    sources = [pdf for pdf in sorted(competition.glob("*.pdf")) if _labels_of(pdf).exists()]
    if not sources:
        raise ValueError(f"{competition} has no NAME.pdf with a NAME{_LABELS_SUFFIX}")

    pages.mkdir(parents=True, exist_ok=True)
    for source in sources:
        labels = ElementTree.parse(_labels_of(source))
        number = min(int(region.attrib["page"]) for region in labels.iter("region"))
        cells_by_table = [list(_cells_on_page(table, number)) for table in labels.iter("table")]
        on_page = [cells for cells in cells_by_table if cells]
        (pages / f"{source.stem}{tables.SUFFIX}").write_text(json.dumps(on_page))
        _copy_page(source, number, pages / source.name)
        yield pages / source.name


def _labels_of(pdf: Path) -> Path:
    return pdf.with_name(pdf.stem + _LABELS_SUFFIX)


def _cells_on_page(table: ElementTree.Element, number: int) -> Iterator[LabelledCell]:
    for region in table.iter("region"):
        if int(region.attrib["page"]) != number:
            continue
        for cell in region.iter("cell"):
            top, bottom = _extent(cell, region, "row")
            left, right = _extent(cell, region, "col")
            yield top, left, bottom, right, cell.findtext("content", "")


def _extent(cell: ElementTree.Element, region: ElementTree.Element, axis: str) -> tuple[int, int]:
    """Gives a cell's first and last row or column in its table. The labels count within a region."""
    offset = int(region.get(f"{axis}-increment", 0))
    first = int(cell.attrib[f"start-{axis}"])
    last = int(cell.get(f"end-{axis}", first))
    return first + offset, last + offset


def _copy_page(source: Path, number: int, target: Path) -> None:
    with (
        contextlib.closing(pdfium.PdfDocument(source)) as document,
        contextlib.closing(pdfium.PdfDocument.new()) as excerpt,
    ):
        excerpt.import_pages(document, [number - 1])
        excerpt.save(target)
