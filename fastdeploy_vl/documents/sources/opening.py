"""Opens a file of any format that we read."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from PIL import UnidentifiedImageError

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.sources.images import TIFF_SIGNATURES, image_pages, is_image, tiff_pages
from fastdeploy_vl.documents.sources.page import Origin, Page, Pages
from fastdeploy_vl.documents.sources.pdf import PDF_SIGNATURE, Pdf
from fastdeploy_vl.documents.sources.unreadable import unreadable
from fastdeploy_vl.inputs.images import open_header

_HEADER_BYTES = 1024  # A PDF's signature may stand anywhere within this many bytes.


@contextlib.contextmanager
def open_pages(source: Path | bytes, dpi: int, password: str | None = None) -> Iterator[Pages]:
    """Opens a file, or a file's bytes. The content decides the format, and not the suffix."""
    if isinstance(source, bytes):
        origin = Origin(source, dpi, password)
    else:
        _check_is_file(source)
        origin = Origin(source.absolute(), dpi, password, _version_of(source))
    with _opened(origin) as pages:
        yield replace(pages, origin=origin)


class LastFile:
    """Renders pages of files that were opened before. The last one stays open for its next page."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._origin: Origin | None = None
        self._pages: Pages | None = None

    def render(self, origin: Origin, number: int) -> Page:
        if self._pages is None or origin != self._origin:
            self.close()
            self._pages = self._stack.enter_context(_opened(origin))
            self._origin = origin
        return self._pages.render(number)

    def close(self) -> None:
        self._pages = None
        self._stack.close()


@contextlib.contextmanager
def _opened(origin: Origin) -> Iterator[Pages]:
    source = origin.source
    if isinstance(source, bytes):
        with _by_format(source, io.BytesIO(source), origin.dpi, origin.password) as pages:
            yield pages
        return

    _check_unchanged(source, origin.version)
    with source.open("rb") as file, _by_format(source, file, origin.dpi, origin.password) as pages:
        yield _guarded(pages, source, origin.version)


def _check_is_file(path: Path) -> None:
    if path.is_dir():
        os.listdir(path)  # This raises if the folder cannot be read.
        raise InputError("the folder has no PDF or image")
    if path.exists() and not path.is_file():
        raise InputError("not a regular file")


@contextlib.contextmanager
def _by_format(source: Path | bytes, file: BinaryIO, dpi: int, password: str | None) -> Iterator[Pages]:
    header = file.read(_HEADER_BYTES)
    if not header:
        raise unreadable(header)
    if header.startswith(TIFF_SIGNATURES):
        yield tiff_pages(file)
    elif _is_pdf(source, file, header):
        with contextlib.closing(Pdf(source, file, dpi, password)) as pdf:
            yield Pages(pdf.count, pdf.page, is_pdf=True)
    elif _is_unknown(file):
        raise unreadable(header)
    else:
        yield image_pages(source, file)


def _is_unknown(file: BinaryIO) -> bool:
    """Tells whether no decoder knows the file. One that knows it and fails has a better error."""
    file.seek(0)
    try:
        open_header(file)
    except Exception as error:  # Decoders raise almost anything on damaged files.
        return isinstance(error, UnidentifiedImageError)
    return False


def _is_pdf(source: Path | bytes, file: BinaryIO, header: bytes) -> bool:
    if header.startswith(PDF_SIGNATURE):
        return True
    named_pdf = isinstance(source, Path) and source.suffix.lower() == ".pdf"
    return (named_pdf or PDF_SIGNATURE in header) and not is_image(file)


def _guarded(pages: Pages, path: Path, version: object) -> Pages:
    """Refuses pages once the file has changed, so that one document never mixes two versions."""

    def render(number: int) -> Page:
        page = pages.render(number)
        _check_unchanged(path, version)
        return page

    return replace(pages, render=render)


def _check_unchanged(path: Path, version: object) -> None:
    if _version_of(path) != version:
        raise InputError("the file changed while it was being read")


def _version_of(path: Path) -> object:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
