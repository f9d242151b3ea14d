"""Copies the corpus's invoices without their attachments, and writes their true fields."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pypdfium2 as pdfium  # type: ignore[import-untyped]

from tools.accuracy import fields, poppler
from tools.accuracy.invoices import SCHEMA
from tools.accuracy.zugferd.embedded import read_invoice
from tools.accuracy.zugferd.printed import PrintedText
from tools.accuracy.zugferd.truth import true_fields

# The corpus's paths tell which software or organisation produced an invoice.
# The first of these patterns that is found in a file's path gives the prefix of its new name.
_PRODUCERS = {
    "symtrax/": "symtrax",
    "FNFE": "fnfe",
    "ZUGFeRDv1/.*Intarsys/": "intarsys1",
    "intarsys/": "intarsys2",
    "Mustang": "mustang",
    "XML-Rechnung/": "xrechnung",
    "Konik/": "konik",
    "4s4u/": "4s4u",
}
_OTHER_PRODUCER = "other"


class _Sample(NamedTuple):
    """A PDF of the corpus, with its true fields."""

    source: Path
    truth: dict[str, object]


def write_pages(corpus: Path, pages: Path) -> Iterator[Path]:
    """Writes each distinct invoice that has usable XML, and a schema.json. Yields the PDFs' paths."""
    if pages.resolve().is_relative_to(corpus.resolve()):
        raise ValueError("the pages need a folder outside the corpus")
    samples = _distinct_samples(corpus)
    if not samples:
        raise ValueError(f"{corpus} has no PDF with an invoice's XML attached")

    pages.mkdir(parents=True, exist_ok=True)
    fields.write_json(SCHEMA, pages / "schema.json")
    names: set[str] = set()
    for source, truth in samples:
        name = _unused_name(source.relative_to(corpus), names)
        names.add(name)
        target = pages / f"{name}.pdf"
        _copy_pages(source, target)
        fields.write_json(truth, target.with_suffix(fields.SUFFIX))
        yield target


def _distinct_samples(corpus: Path) -> list[_Sample]:
    """Returns one sample for each printed text.

    Of several PDFs that print the same, it keeps the first with the most true fields. A PDF without any
    true field is left out.
    """
    by_text: dict[str, _Sample] = {}
    for source in sorted(corpus.rglob("*.[pP][dD][fF]")):
        invoice = read_invoice(source)
        if invoice is None:
            continue
        text = _printed_text(source)
        truth = true_fields(invoice, PrintedText(text))
        fields_to_beat = len(by_text[text].truth) if text in by_text else 0
        if len(truth) > fields_to_beat:
            by_text[text] = _Sample(source, truth)
    return list(by_text.values())


def _printed_text(pdf: Path) -> str:
    """Gives the text in reading order, and again in drawing order, which keeps a wrapped cell together."""
    return poppler.plain_text(pdf) + poppler._pdftotext(pdf, "-raw")


def _unused_name(source: Path, taken: set[str]) -> str:
    prefixes = (prefix for pattern, prefix in _PRODUCERS.items() if re.search(pattern, source.as_posix()))
    producer = next(prefixes, _OTHER_PRODUCER)
    stem = re.sub(r"[^\w-]+", "_", source.stem)
    name = f"{producer}-{stem}"
    copies = 1
    while name in taken:
        copies += 1
        name = f"{producer}-{stem}-{copies}"
    return name


def _copy_pages(source: Path, target: Path) -> None:
    """Copies the pages into a new document, which leaves the attachments behind."""
    with (
        contextlib.closing(pdfium.PdfDocument(source)) as document,
        contextlib.closing(pdfium.PdfDocument.new()) as copy,
    ):
        copy.import_pages(document)
        copy.save(target)
