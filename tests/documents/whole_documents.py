"""The documents in whole/, each with the real granite-docling's recorded replies to its pages."""

import contextlib
import json
import math
from pathlib import Path

import numpy as np
import pypdfium2 as pdfium
from PIL import Image

from tests.documents.replaying import ending

MODEL = "ibm-granite/granite-docling-258M"
NAMES = ("paper", "report", "manual", "notice")
FOLDER = Path(__file__).parent / "whole"

# PDFium's releases draw a page slightly differently, so it is known by its shape and a coarse thumbnail.
_THUMBNAIL_SIZE = (24, 24)
_MAX_MEAN_DIFFERENCE = 1.5  # This is in grey levels out of 255. The two most alike pages differ by 3.
_ASPECT_TOLERANCE = 0.01


class WholeDocument:
    """A PDF of our own, with its recorded replies and its right Markdown."""

    def __init__(self, name):
        self.pdf = FOLDER / f"{name}.pdf"
        self.markdown = (FOLDER / f"{name}.md").read_text(encoding="utf-8")
        # Each page's reply is a dict with `text` and `finish_reason`.
        self.replies = json.loads((FOLDER / f"{name}.replies.json").read_bytes())["pages"]
        # The pages are drawn now, since PDFium must not run in the server's threads.
        with contextlib.closing(pdfium.PdfDocument(self.pdf)) as document:
            self.page_images = [page.render(scale=2).to_pil().convert("L") for page in document]

    def page_index(self, image):
        """Tells which page an image shows, counting from 0. A crop or a turned page gives None."""
        for index, page in enumerate(self.page_images):
            if _look_alike(page, image):
                return index
        return None

    def answer(self, request):
        """Answers for `replaying`: a whole page gets its recorded reply, and anything else an empty one."""
        index = self.page_index(request.image)
        if index is None:
            return ""
        reply = self.replies[index]
        return [reply["text"], ending(reply["finish_reason"])]


def _look_alike(page, image):
    if not math.isclose(page.width / page.height, image.width / image.height, rel_tol=_ASPECT_TOLERANCE):
        return False
    return np.abs(_thumbnail(page) - _thumbnail(image)).mean() <= _MAX_MEAN_DIFFERENCE


def _thumbnail(image):
    return np.asarray(image.convert("L").resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR), dtype=float)
