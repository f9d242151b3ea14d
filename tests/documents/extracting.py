"""Runs `parse --schema` on documents that are written as text, with a server that plays a careless model."""

import contextlib
import json
import re
import textwrap
from decimal import Decimal

import pypdfium2 as pdfium

from fastdeploy_vl import parse
from tests.documents import printing
from tests.documents.replaying import shaded

MAYBE_TEXT = {"type": ["string", "null"]}
MAYBE_NUMBER = {"type": ["number", "null"]}
DATE = {"type": "string", "format": "date"}

_SIZE = 8
_COLUMN_WIDTH = 4.8  # A character of the text takes this many points, which is more than most glyphs do.
_LINE_PITCH = 11
_FIRST_STAND_IN = 0xC0  # The glyphs from here on stand in for the characters beyond ASCII.
_FIRST_SCAN_WIDTH = 100  # The server tells a scan's pages apart by their widths.


def schema_of(**kinds):
    properties = {name: kind if isinstance(kind, dict) else {"type": kind} for name, kind in kinds.items()}
    return {"type": "object", "properties": properties, "required": list(kinds)}


def list_of(**kinds):
    return {"type": "array", "items": schema_of(**kinds)}


def write_document(path, pages):
    """Writes a PDF whose pages look like these texts. Words after two or more spaces keep their column."""
    with contextlib.closing(pdfium.PdfDocument.new()) as document:
        for page in pages:
            with contextlib.closing(pdfium.PdfDocument(_one_page(page))) as single:
                document.import_pages(single)
        document.save(path)
    return path


def _one_page(page):
    others = sorted({character for character in page if not character.isascii()})
    codes = {character: chr(_FIRST_STAND_IN + index) for index, character in enumerate(others)}
    content = ""
    for row, line in enumerate(textwrap.dedent(page).strip("\n").splitlines()):
        for phrase in re.finditer(r"\S+(?: \S+)*", line):
            string = re.sub(r"[()\\]", r"\\\g<0>", phrase[0]).translate(str.maketrans(codes))
            left = 10 + _COLUMN_WIDTH * phrase.start()
            content += printing.text(string, left, 470 - _LINE_PITCH * row, _SIZE, "H")
    font = printing.font("Helvetica", "/Encoding/WinAnsiEncoding/ToUnicode 5 0 R")
    meanings = {code: character for character, code in codes.items()}
    return printing.pdf(content, fonts={"H": font}, meanings=meanings)


class Extractor:
    """The model fills in the JSON with `filled`, and answers a question about a field from `said`."""

    def __init__(self, server, folder):
        self.server = server
        self.folder = folder
        self.output = folder / "out"

    def from_pdf(self, texts, schema, filled=None, said=None, name="a", **options):
        pages = [texts] if isinstance(texts, str) else texts
        source = write_document(self.folder / f"{name}.pdf", pages)
        return self.run(source, schema, filled, said, **options)

    def from_scan(self, texts, schema, filled=None, said=None, name="a", **options):
        """The model's transcripts of the scan are the `texts`."""
        pages = [texts] if isinstance(texts, str) else texts
        sizes = [(_FIRST_SCAN_WIDTH + index, 50 + ord(name[0])) for index in range(len(pages))]
        first, *rest = map(shaded, sizes)
        source = self.folder / f"{name}.tiff"
        first.save(source, save_all=True, append_images=rest)
        return self.run(source, schema, filled, said, transcripts=pages, check=False, **options)

    def run(self, source, schema, filled=None, said=None, transcripts=(), **options):
        """Gives the document's JSON, with its errors."""

        def answer(request):
            if "response_format" in request.body:
                return json.dumps(filled(request.prompt) if callable(filled) else filled or {})
            if question := re.match(r"What is the ([^?(]+)", request.prompt):
                return (said or {}).get(question[1].strip().replace(" ", "_"), "None.")
            return transcripts[request.image.width - _FIRST_SCAN_WIDTH] if transcripts else ""

        self.server.answer = answer
        [self.document] = parse("it", source, self.output, server=self.server.url, schema=schema, **options)
        found = json.loads(self.document.json.read_text(encoding="utf-8"), parse_float=_exact)
        return found | {"errors": self.document.errors}


def _exact(digits):
    return float(digits) if Decimal(repr(float(digits))) == Decimal(digits) else Decimal(digits)


def values_and_flags(found):
    assert not found["errors"]
    return found["fields"], list(found["field_flags"])
