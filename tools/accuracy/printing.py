"""Prints HTML as a PDF with Chromium, and makes a scan of a PDF."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pypdfium2 as pdfium  # type: ignore[import-untyped]
from PIL import Image, ImageFilter

_CHROMIUM_FLAGS = (
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--no-first-run",
    "--no-pdf-header-footer",
)
_PRINT_TIMEOUT_SECONDS = 120

_POINTS_PER_INCH = 72
_SCAN_DPI = 200
_MAX_SKEW_DEGREES = 1.5
_BLUR_PIXELS = 0.6
_NOISE_LEVELS = 8  # This is the noise's standard deviation, in grey levels out of 255.
_JPEG_QUALITY = 70


def require_chromium() -> None:
    if not shutil.which("chromium"):
        raise FileNotFoundError("chromium is not on PATH; install chromium, which prints the invoices")


def require_cjk_fonts(families: Iterable[str]) -> None:
    """Fails if a font is missing, since Chromium would print empty boxes without a word."""
    for family in families:
        if not _has_font(family):
            raise FileNotFoundError(f"fc-list does not find the font {family}; install fonts-noto-cjk")


def _has_font(family: str) -> bool:
    if not shutil.which("fc-list"):
        return False
    listing = subprocess.run(["fc-list", "--quiet", family], check=False)
    return listing.returncode == 0


def write_pdf(html: str, path: Path) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source = Path(folder, "page.html")
        printed = Path(folder, "page.pdf")
        profile = Path(folder, "profile")
        source.write_text(html, encoding="utf-8")

        command = ["chromium", *_CHROMIUM_FLAGS, f"--user-data-dir={profile}", f"--print-to-pdf={printed}"]
        # Chromium refuses to start its sandbox as root.
        if os.geteuid() == 0:
            command.append("--no-sandbox")
        command.append(source.as_uri())
        try:
            result = subprocess.run(command, capture_output=True, timeout=_PRINT_TIMEOUT_SECONDS, check=False)
        except subprocess.TimeoutExpired as error:
            raise TimeoutError(f"chromium did not print {path} in {error.timeout:.0f} seconds") from error
        if result.returncode or not printed.exists():
            raise OSError(f"chromium did not print {path}: {result.stderr.decode(errors='replace').strip()}")
        shutil.copyfile(printed, path)


def count_pages(pdf: Path) -> int:
    with contextlib.closing(pdfium.PdfDocument(pdf)) as document:
        return len(document)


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
