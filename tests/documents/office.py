"""A project of small scans with its output folder, and a server that reads each page by its width."""

import csv
import json
import re
from pathlib import Path

from fastdeploy_vl import parse
from tests.documents.replaying import shaded

SCHEMA = {"type": "object", "properties": {"ticket": {"type": "string"}}}
DOTS = {"family": "dots.ocr", "prompt": "Go.", "check": False}
EVERYTHING = {"schema": SCHEMA, "chunks": True, "tables": True, "draw": True}
_UNIT = 28  # dots.ocr's sizes are multiples of this.


def scan(path, *tickets):
    """Writes a TIFF with a page for each number, from 2 up, which the server reads as `secret(number)`."""
    first, *rest = (shaded((_UNIT * number, 2 * _UNIT)) for number in tickets)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, "TIFF", save_all=True, append_images=rest, compression="tiff_deflate")
    return path


def secret(number):
    return f"TK{number:03}X"


def answer(request):
    if "response_format" in request.body:
        return json.dumps({"ticket": re.search(r"Ticket: (\w+)", request.prompt)[1]})
    number = request.image.width // _UNIT
    table = f"<table><tr><th>Code</th></tr><tr><td>{secret(number)}</td></tr></table>"
    layout = [
        {"bbox": [0, 0, 20, 20], "category": "Picture"},
        {"bbox": [0, 22, 50, 30], "category": "Text", "text": f"Ticket: {secret(number)}"},
        {"bbox": [0, 32, 50, 50], "category": "Table", "text": table},
    ]
    return json.dumps(layout)


def run(server, files="in", output="out", **options):
    """Afterwards `server.requests` has this run's requests."""
    server.requests = []
    return parse("model", files, output, **{"server": server.url, **DOTS, **options})


def visible(output="out"):
    """Lists what a user sees in the output folder."""
    paths = (path.relative_to(output) for path in Path(output).rglob("*") if path.is_file())
    return sorted(str(path) for path in paths if ".fastdeploy-vl" not in path.parts)


def markdown_names(output="out"):
    return [name for name in visible(output) if name.endswith(".md")]


def holders(number, output="out"):
    """Lists every file, hidden or not, that has a page's text."""
    files = (path for path in Path(output).rglob("*") if path.is_file())
    return sorted(str(path) for path in files if secret(number).encode() in path.read_bytes())


def rows(output="out"):
    with Path(output, "fields.csv").open(newline="", encoding="utf-8-sig") as file:
        return [tuple(row) for row in csv.reader(file)][1:]
