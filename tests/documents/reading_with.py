"""Small PDFs in several fonts, read with a reply that the test gives."""

import json

from fastdeploy_vl import read_pages
from tests.documents.replaying import replaying
from tests.documents.sighted import NAMES, raw_pdf

WIDTH, HEIGHT = 420, 500
FONTS = {
    "R": "Helvetica",
    "B": "Helvetica-Bold",
    "I": "Helvetica-Oblique",
    "C": "Courier",
}


def text(words, x, y, font="R", size=10):
    """Draws lines of text from the top left of the page downwards, in points."""
    escaped = words.replace("\\", "\\\\").replace("(", "\\(").replace(")", "\\)")
    lines = " T* ".join(f"({line}) Tj" for line in escaped.splitlines())
    return f"BT /{font} {size} Tf {1.3 * size} TL {x} {HEIGHT - y} Td {lines} ET\n"


def runs(x, y, *pieces):
    """Draws one line from pieces such as ("B", "bold "). The font `^` is a raised mark."""
    shown = []
    for font, words in pieces:
        style = "/R 6 Tf 4 Ts" if font == "^" else f"/{font} 10 Tf 0 Ts"
        shown.append(f"{style} ({words}) Tj")
    return f"BT {x} {HEIGHT - y} Td {' '.join(shown)} 0 Ts ET\n"


def rule(left, top, right, bottom):
    return f"0.5 w {left} {HEIGHT - top} m {right} {HEIGHT - bottom} l S\n"


def cells(rows, x=40, y=100, width=80, height=20):
    return "".join(
        text(cell, x + width * column, y + height * row)
        for row, texts in enumerate(rows)
        for column, cell in enumerate(texts)
        if cell
    )


def write(path, content, **options):
    fonts = "".join(
        f"/{key}<</Type/Font/Subtype/Type1/BaseFont/{name}/Encoding/WinAnsiEncoding>>"
        for key, name in FONTS.items()
    )
    fonts += "/Z<</Type/Font/Subtype/Type1/BaseFont/ZapfDingbats>>"
    return raw_pdf(path, content, size=(WIDTH, HEIGHT), fonts=fonts, **options)


def tag(name, content, box=(20, 20, 400, 480)):
    """Writes one element of granite-docling's, with its box in points."""
    edges = (round(500 * edge / side) for edge, side in zip(box, (WIDTH, HEIGHT) * 2, strict=True))
    return f"<{name}>{''.join(f'<loc_{edge}>' for edge in edges)}{content}</{name}>"


def otsl(rows, box=(30, 85, 390, 200)):
    grid = "".join("".join(f"<fcel>{cell}" if cell else "<ecel>" for cell in row) + "<nl>" for row in rows)
    return tag("otsl", grid, box)


def read(tmp_path, content, reply, *, model="granite-docling", crop="", **options):
    """Gives the page, and the number of requests. Any request after the first gets the reply `crop`."""
    source = write(tmp_path / "a.pdf", content, **options)
    replies = [reply]
    with replaying(lambda _: replies.pop() if replies else crop) as server:
        [page] = read_pages(model, source, server=server.url, **NAMES.get(model, {}))
    assert page.error is None
    return page, len(server.requests)


def layout(*texts):
    """Writes a reply of dots.ocr's, whose boxes all lie in a corner."""
    return json.dumps([{"bbox": [5, 5, 60, 20], "category": "Text", "text": each} for each in texts])
