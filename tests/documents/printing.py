"""Writes one-page PDFs with any fonts and annotations, and reads what they print."""

from itertools import groupby

from fastdeploy_vl.documents.sources.opening import open_pages

DPI = 144  # A point is two pixels.
WIDTH, HEIGHT = 420, 500


def font(name, more=""):
    return f"<</Type/Font/Subtype/Type1/BaseFont/{name}{more}>>"


def stream(content, more=""):
    return f"<</Length {len(content)}{more}>>\nstream\n{content}\nendstream"


def character_map(meanings):
    """Gives a ToUnicode map. With it, Latin glyphs stand in for any script, so no font need be installed."""
    entries = " ".join(
        f"<{ord(code):02x}> <{text.encode('utf-16-be').hex()}>" for code, text in meanings.items()
    )
    codes = "1 begincodespacerange <00> <ff> endcodespacerange"
    return stream(f"begincmap {codes} {len(meanings)} beginbfchar {entries} endbfchar endcmap")


def text(string, x=40, y=400, size=10, font="F"):
    """Draws a string. One that begins with [ is an array for the operator TJ."""
    shown = f"{string} TJ" if string.startswith("[") else f"({string}) Tj"
    return f"BT /{font} {size} Tf {x} {y} Td {shown} ET\n"


def pdf(content, *, fonts=None, meanings=None, page="", resources="", catalog="", objects=()):
    """Gives a PDF with Helvetica as /F, Courier as /C, and Courier with `meanings` as /M.

    More objects count from 6.
    """
    fonts = {"F": font("Helvetica"), "C": font("Courier"), "M": font("Courier", "/ToUnicode 5 0 R")} | (
        fonts or {}
    )
    font_entries = "".join(f"/{name} {entry}" for name, entry in fonts.items())
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {WIDTH} {HEIGHT}]/Contents 4 0 R{page}"
        f"/Resources<</Font<<{font_entries}>>/ExtGState<</Faint<</ca 0.2>>>>{resources}>>>>",
        stream(content),
        character_map(meanings or {}),
        *objects,
    ]
    data = "%PDF-1.7\n"
    offsets = ""
    for number, body in enumerate(bodies, 1):
        offsets += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n{body}\nendobj\n"
    count = len(bodies) + 1
    trailer = f"trailer<</Size {count}/Root 1 0 R>>\nstartxref\n{len(data)}\n%%EOF\n"
    return f"{data}xref\n0 {count}\n0000000000 65535 f \n{offsets}{trailer}".encode("latin-1")


def page_of(content, **options):
    with open_pages(pdf(content, **options), DPI) as pages:
        return pages.render(1)


def printed(content, **options):
    return page_of(content, **options).printed


def lines_of(words):
    return [
        "".join(word.text if word.attached else f" {word.text}" for word in line).strip()
        for _, line in groupby(words, key=lambda word: word.line)
    ]


def lines(content, **options):
    return lines_of(printed(content, **options).words)


def in_points(box):
    """Gives a box as the PDF's left, bottom, right and top."""
    left, top, right, bottom = (side * 72 / DPI for side in box)
    return left, HEIGHT - bottom, right, HEIGHT - top
