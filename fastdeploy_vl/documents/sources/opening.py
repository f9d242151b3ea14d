"""Files as pages that are rendered only when asked for."""

import contextlib
import io
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, whole_number
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.sources.pdf import Pdf
from fastdeploy_vl.inputs.images import MAX_IMAGE_PIXELS, ImageFile, ImageSource, open_header

logger = logging.getLogger(__name__)

_SUFFIX = re.compile(r"\.(pdf|jpe?g|jfif|png|webp|tiff?|gif|bmp|avif|hei[cf]|jp2|j2k|p[pgb]m)", re.IGNORECASE)
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE_TYPE, _THUMBNAIL = 254, 1


@dataclass(frozen=True)
class Pages:
    count: int
    render: Callable[[int], Page]  # pages count from 1

    def chosen(self, ranges: Sequence[tuple[int, float]]) -> list[int]:
        numbers = sorted(
            set().union(*(range(first, int(min(last, self.count)) + 1) for first, last in ranges))
        )
        if not numbers:
            raise InputError(f"it ends at page {self.count}, before those that were asked for")
        return numbers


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


class Found(NamedTuple):
    files: list[Path]  # each once, in order. A folder with no document is among them, to fail under its name.
    skipped: list[Path]


def find_files(paths: Sequence[Path], is_output: Callable[[Path], bool]) -> Found:
    found, skipped = dict[str, Path](), list[Path]()

    def walk(folder: Path) -> Iterator[Path]:
        try:
            children = sorted(folder.iterdir(), key=_natural_order)
        except OSError:
            yield folder
            return
        for child in children:
            if child.name.startswith(".") or child.name.lower() in _CLUTTER or is_output(child):
                continue
            if (is_folder := os.path.isdir(child)) and not child.is_symlink():
                yield from walk(child)
            elif not is_folder and (_SUFFIX.fullmatch(child.suffix) or _is_document(child)):
                yield child
            else:
                skipped.append(child)
                reason = "a link to a folder" if is_folder else "neither a PDF nor an image"
                logger.warning("skipped %r: it is %s", str(child), reason)

    for path in paths:
        for file in (list(walk(path)) if os.path.isdir(path) else None) or [path]:
            found.setdefault(os.path.realpath(file), file)
    return Found(list(found.values()), skipped)


def _natural_order(path: Path) -> tuple[str, str]:
    """`scan9` comes before `scan10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.casefold()), path.name


def _is_document(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(5) == b"%PDF-" or _is_image(file)
    return False


def _is_image(file: BinaryIO) -> bool:
    try:
        file.seek(0)
        return bool(open_header(file))
    except Exception:  # decoders raise almost anything on damaged files
        return False


@contextlib.contextmanager
def open_pages(source: Path | bytes, dpi: int, password: str | None = None) -> Iterator[Pages]:
    """The content decides the format, not the suffix."""
    if isinstance(source, Path):
        if source.is_dir():
            os.listdir(source)  # raises if it is unreadable
            raise InputError("the folder has no PDF or image")
        if source.exists() and not source.is_file():
            raise InputError("not a regular file")
        source = source.absolute()
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        start = file.read(1024)  # within which a PDF's header may stand
        maybe_pdf = b"%PDF-" in start or (isinstance(source, Path) and source.suffix.lower() == ".pdf")
        if start.startswith(_TIFF_STARTS):
            yield _tiff(file)
        elif start.startswith(b"%PDF-") or (maybe_pdf and not _is_image(file)):
            pdf = Pdf(source, file, dpi, password)
            yield Pages(pdf.count, pdf.page)
        else:
            if not _is_image(file):
                _page_of(source)  # says what is wrong
            yield Pages(1, lambda _number: _page_of(source))


def _tiff(file: BinaryIO) -> Pages:
    try:
        image, frames = Image.open(file, formats=["TIFF"]), []
        for frame in range(getattr(image, "n_frames", 1)):
            image.seek(frame)
            if not image.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL:
                frames.append(frame)
    except Exception as error:
        raise InputError(f"the TIFF is truncated, damaged or too large ({error})") from error
    frames = frames or [0]

    def render(number: int) -> Page:
        image.seek(frames[number - 1])
        return _page_of(image)

    return Pages(len(frames), render)


def _page_of(source: ImageSource) -> Page:
    """Pixels that are not square, as a fax's, are made so."""
    file = ImageFile(source, "the image")
    image, (across, down) = file.decode(_backdrop), map(float, file.density or (1, 1))
    if min(across, down) >= 70 and 1.02 < (finer := max(across, down)) / min(across, down) < 2.2:
        size = round(image.width * finer / across), round(image.height * finer / down)
        image = image.resize(size, Image.Resampling.BICUBIC) if math.prod(size) <= MAX_IMAGE_PIXELS else image
    return Page(image)


def _backdrop(image: Image.Image) -> str:
    """One against which what borders on the transparent parts shows."""
    size = min(image.width, 2000), min(image.height, 2000)
    small = image.resize(size, Image.Resampling.NEAREST)
    grey, alpha = np.asarray(
        small.convert("LA") if small.mode == "La" else small.convert("RGBA").convert("LA")
    ).transpose(2, 0, 1)
    opaque = alpha > alpha.max() // 2
    shades = np.concatenate(
        [grey[:, 1:][opaque[:, 1:] & ~opaque[:, :-1]], grey[1:][opaque[1:] & ~opaque[:-1]]]
    )
    if (shades > 200).sum() <= 0.1 * len(shades):
        return "white"
    return "black" if (shades < 90).mean() < 0.1 else "grey"
