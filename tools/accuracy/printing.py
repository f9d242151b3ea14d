"""Prints lines of text on an A4 page, as a PDF and as a scan of it."""

import contextlib
import ctypes
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pypdfium2 as pdfium  # type: ignore[import-untyped]
from PIL import Image, ImageFilter

_A4_WIDTH = 595  # Lengths are in points.
_A4_HEIGHT = 842
_POINTS_PER_INCH = 72

_SCAN_DPI = 200
_MAX_SKEW_DEGREES = 1.5
_BLUR_PIXELS = 0.6
_NOISE_LEVELS = 8  # This is the noise's standard deviation, in grey levels out of 255.
_JPEG_QUALITY = 70


class Line(NamedTuple):
    """A line in Helvetica, whose baseline begins at `x` and `y` points from the top left of the page."""

    x: float
    y: float
    text: str
    size: float = 11
    bold: bool = False


def write_pdf(lines: Iterable[Line], path: Path) -> None:
    with contextlib.closing(pdfium.PdfDocument.new()) as document:
        page = document.new_page(_A4_WIDTH, _A4_HEIGHT)
        for line in lines:
            font = b"Helvetica-Bold" if line.bold else b"Helvetica"
            text_object = pdfium.raw.FPDFPageObj_NewTextObj(document, font, line.size)
            text = ctypes.create_string_buffer(f"{line.text}\0".encode("utf-16-le"))
            pdfium.raw.FPDFText_SetText(text_object, ctypes.cast(text, pdfium.raw.FPDF_WIDESTRING))
            pdfium.raw.FPDFPageObj_Transform(text_object, 1, 0, 0, 1, line.x, _A4_HEIGHT - line.y)
            pdfium.raw.FPDFPage_InsertObject(page, text_object)
        page.gen_content()
        document.save(path)


def write_scan(pdf: Path, path: Path, seed: int) -> None:
    """Writes a PDF's first page as a skewed, blurred and noisy JPEG. The seed decides the flaws."""
    with contextlib.closing(pdfium.PdfDocument(pdf)) as document:
        image = document[0].render(scale=_SCAN_DPI / _POINTS_PER_INCH).to_pil().convert("L")

    random = np.random.default_rng(seed)
    skew = random.uniform(-_MAX_SKEW_DEGREES, _MAX_SKEW_DEGREES)
    image = image.rotate(skew, Image.Resampling.BICUBIC, fillcolor="white")
    image = image.filter(ImageFilter.GaussianBlur(_BLUR_PIXELS))
    noise = random.normal(0, _NOISE_LEVELS, (image.height, image.width))
    pixels = np.clip(np.asarray(image) + noise, 0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(path, "JPEG", quality=_JPEG_QUALITY, dpi=(_SCAN_DPI, _SCAN_DPI))
