"""PDFs from raw content streams, and a stand-in model that reads only what its image shows."""

import json
import random
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from fastdeploy_vl import parse
from tests.documents.replaying import ending, pages_of, replaying

COLOURS = [colour for colour in product((0, 70, 140), repeat=3) if len(set(colour)) > 1]
NAMES = {"granite-docling": {}, "dots.ocr": {"prompt": "Lay it out."}, "PaddleOCR-VL": {"task": "text"}}


def raw_pdf(path, content, page="", font="", catalog="", more_objects=(), size=(420, 500), fonts=""):
    """One page with the font /F. The strings go into those dictionaries. More objects count from 6."""
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {size[0]} {size[1]}]/Contents 4 0 R{page}"
        f"/Resources<</Font<</F 5 0 R{fonts}>>/ExtGState<</Clear<</ca 0>>>>>>>>",
        stream(content),
        font if font.startswith("<<") else f"<</Type/Font/Subtype/Type1/BaseFont/Helvetica-Bold{font}>>",
        *more_objects,
    ]
    data, offsets = "%PDF-1.7\n", ""
    for number, body in enumerate(objects, 1):
        offsets += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n{body}\nendobj\n"
    count = len(objects) + 1
    ending = f"trailer<</Size {count}/Root 1 0 R>>\nstartxref\n{len(data)}\n%%EOF\n"
    path.write_bytes(f"{data}xref\n0 {count}\n0000000000 65535 f \n{offsets}{ending}".encode("latin-1"))
    return path


def stream(content):
    return f"<</Length {len(content)}>>\nstream\n{content}\nendstream"


def drawn(text, x, y, size=11):
    lines = " T* ".join(f"({line}) Tj" for line in text.splitlines())
    return f"BT /F {size} Tf {1.4 * size} TL {x} {y} Td {lines} ET\n"


def prose(seed, lines=3, width=28):
    chance = random.Random(seed)

    def line():
        text = ""
        while len(text) < width - 6:
            text += (
                "".join(
                    chance.choice("bdhklmnprstt") + chance.choice("aeiou")
                    for _ in range(chance.randint(2, 3))
                )
                + " "
            )
        return text.strip()

    return "\n".join(line() for _ in range(lines))


@dataclass
class Sheet:
    """Each paragraph has a colour of its own, by which the model knows it. `says` may differ from the PDF."""

    paragraphs: list  # (text, x, y) in points, in reading order
    missed: set = field(default_factory=set)  # in the first reading
    says: dict = field(default_factory=dict)
    runs_away_in: int | None = None  # in the first reading
    invents: str = ""  # at the bottom, on bare paper
    seen_scale: float = 1  # by which the server resizes a page
    images: list = field(default_factory=list)

    @classmethod
    def in_columns(cls, **options):
        return cls([(prose(n), 30 + 200 * (n // 4), 430 - 70 * (n % 4)) for n in range(8)], **options)

    @property
    def texts(self):
        return [" ".join(text.split()) for text, *_ in self.paragraphs]

    def write(self, path, more="", **options):
        inks = (" ".join(f"{value / 255:.4f}" for value in colour) for colour in COLOURS)
        content = "".join(
            f"{ink} rg {drawn(*each)}" for ink, each in zip(inks, self.paragraphs, strict=False)
        )
        return raw_pdf(path, f"{content}0 g {more}", **options)

    def read(self, source, model="granite-docling", **options):
        """The page's JSON, with its Markdown's paragraphs."""
        with replaying(self.answer) as server:
            server.listing = {"identity": "ours"}
            [document] = parse(
                model, source, source.parent / "out", server=server.url, **NAMES[model] | options
            )
        assert not document.errors
        self.requests = server.requests
        return pages_of(document)[0] | {"paragraphs": document.markdown.read_text().strip().split("\n\n")}

    def answer(self, request):
        first, pixels, found = not self.images, np.asarray(request.image.convert("RGB")).astype(np.int16), []
        self.images.append(request.image)
        inked = np.nonzero(pixels.max(2) < 160)
        for index, (text, colour) in enumerate(zip(self.texts, COLOURS, strict=False)):
            rows, columns = (axis[np.abs(pixels[inked] - colour).max(1) < 8] for axis in inked)
            if len(rows) > 5 * len(text) and not (first and index in self.missed):
                box = [
                    int(edge)
                    for edge in (columns.min() - 2, rows.min() - 2, columns.max() + 3, rows.max() + 3)
                ]
                found.append((self.says.get(index, text), box))
                if first and index == self.runs_away_in:
                    found[-1] = f"{text[:12]} {'and so on ' * 300}", box
                    return [self._reply(request, found).rpartition("and so on")[0], ending("length")]
        width, height = request.image.size
        found += [(self.invents, [width // 4, height * 3 // 4, width // 2, height * 4 // 5])] * bool(
            self.invents
        )
        return self._reply(request, found)

    def _reply(self, request, found):
        if "docling" in request.prompt:
            sides = request.image.size * 2
            places = (
                "".join(f"<loc_{round(500 * e / s)}>" for e, s in zip(box, sides, strict=True))
                for _, box in found
            )
            texts = (f"<text>{place}{text}</text>" for place, (text, _) in zip(places, found, strict=True))
            return f"<doctag>{''.join(texts)}</doctag>"
        if "Lay it out" in request.prompt:
            scale = self.seen_scale if len(self.images) == 1 else 1
            return json.dumps(
                [{"bbox": [e * scale for e in box], "category": "Text", "text": text} for text, box in found]
            )
        return "\n\n".join(text for text, _ in found)
