"""Files as pages that are rendered only when asked for."""

import contextlib
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from PIL import Image

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, whole_number
from fastdeploy_vl.inputs.images import load_image

MAX_PAGE_PIXELS = 16_000_000  # a larger PDF page gets fewer dpi
_MAX_PAGE_SIDE = 30_000
_SUFFIX = re.compile(r"\.(pdf|jpe?g|png|webp|tiff?|gif|bmp|avif|jp2|j2k|p[pgb]m)", re.IGNORECASE)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE_TYPE, _THUMBNAIL = 254, 1
_POINTS_PER_INCH = 72
_PDFIUM = threading.RLock()  # it is not thread-safe, even across documents


@dataclass(frozen=True)
class Pages:
    count: int
    render: Callable[[int], Image.Image]  # RGB; pages count from 1


def page_ranges(pages: str | Iterable[int] | None) -> list[tuple[int, float]]:
    """Each range's first and last page, from text such as `1-3,7,9-` or from numbers."""
    if pages is None:
        return [(1, math.inf)]
    if not isinstance(pages, str):
        if not isinstance(pages, Iterable) or not (numbers := [whole_number("a page", n, 1) for n in pages]):
            raise InputError(f"pages must be text such as '1-3,7', or page numbers, not {brief(pages)}")
        return [(number, number) for number in numbers]
    ranges = []
    for part in pages.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:(-)\s*(\d{1,9})?\s*)?", part)
        first = int(match[1]) if match else 0
        last = float(match[3] or math.inf) if match and match[2] else first
        if not 1 <= first <= last:
            raise InputError(f"pages must look like 1-3,7,9- and count from 1, not {brief(pages)}")
        ranges.append((first, last))
    return ranges


def find_files(paths: Sequence[Path], skip: Callable[[Path], bool]) -> list[Path]:
    """Each file once, in order. A folder with no document stays in the list, to fail under its name."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in (list(_walk(path, skip)) if os.path.isdir(path) else None) or [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _walk(folder: Path, skip: Callable[[Path], bool]) -> Iterator[Path]:
    try:
        children = sorted(folder.iterdir(), key=_natural_order)
    except OSError:
        yield folder
        return
    for child in children:
        if child.name.startswith("."):
            continue
        if not os.path.isdir(child):
            if _SUFFIX.fullmatch(child.suffix):
                yield child
        elif not child.is_symlink() and not skip(child):
            yield from _walk(child, skip)


def _natural_order(path: Path) -> tuple[str, str]:
    """`scan9` comes before `scan10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.casefold()), path.name


@contextlib.contextmanager
def open_pages(path: Path, dpi: int) -> Iterator[Pages]:
    """The content decides the format, not the suffix."""
    if path.is_dir():
        os.listdir(path)  # raises if it is unreadable
        raise InputError("the folder has no PDF or image")
    if path.exists() and not path.is_file():
        raise InputError("not a regular file")
    with path.open("rb") as file:
        start = file.read(1024)
    if start.startswith(_TIFF_STARTS):
        with _tiff(path) as pages:
            yield pages
    elif start.startswith(b"%PDF-") or (path.suffix.lower() == ".pdf" and not _is_image(path)):
        with _PDFIUM, contextlib.closing(_open_pdf(path)) as document:
            count = len(document)
        yield Pages(count, lambda number: _render(path, number, dpi))
    else:
        if not _is_image(path):
            load_image(path.absolute())  # says what is wrong
        yield Pages(1, lambda _number: load_image(path.absolute()))


def _is_image(path: Path) -> bool:
    try:
        with Image.open(path, formats=("JPEG", "PNG", "WEBP", "GIF", "BMP")):
            return True
    except Exception:
        return False


@contextlib.contextmanager
def _tiff(path: Path) -> Iterator[Pages]:
    with contextlib.ExitStack() as stack:
        try:
            image = Image.open(stack.enter_context(path.open("rb")), formats=["TIFF"])
            frames = []
            for frame in range(getattr(image, "n_frames", 1)):
                image.seek(frame)
                if not image.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL:
                    frames.append(frame)
        except Exception as error:  # decoders raise almost anything on damaged files
            raise InputError(f"the TIFF is truncated, damaged or too large ({error})") from error
        frames = frames or [0]

        def render(number: int) -> Image.Image:
            image.seek(frames[number - 1])
            return load_image(image)

        yield Pages(len(frames), render)


def _open_pdf(path: Path) -> pdfium.PdfDocument:
    try:
        document = pdfium.PdfDocument(path)
    except pdfium.PdfiumError as error:
        if re.search("password|security", str(error), re.IGNORECASE):
            raise InputError("the PDF is encrypted: remove its password first") from None
        raise InputError("the PDF is damaged or has no pages") from None
    return document


def _render(path: Path, number: int, dpi: int) -> Image.Image:
    """The file is opened for each page, since PDFium keeps every stream it has read until it closes."""
    with _PDFIUM, contextlib.closing(_open_pdf(path)) as document:
        try:
            document.init_forms()  # or filled-in fields stay blank
            page = document[number - 1]
            width, height = page.get_size()
            scale = min(
                dpi / _POINTS_PER_INCH,
                math.sqrt(MAX_PAGE_PIXELS / (width * height)),
                _MAX_PAGE_SIDE / max(width, height),
            )
            # Sides are rounded up, and 792 * (200 / 72) must not become 2201.
            with contextlib.closing(page.render(scale * (1 - 1e-9))) as bitmap:
                image: Image.Image = bitmap.to_pil().convert("RGB")
        except (pdfium.PdfiumError, ValueError, ZeroDivisionError) as error:
            raise InputError(f"the page is damaged ({error})") from None
    return image
