"""Finds the documents in folders."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fastdeploy_vl.documents.sources.images import is_image
from fastdeploy_vl.documents.sources.pdf import PDF_SIGNATURE

logger = logging.getLogger(__name__)

# A file with such a suffix is tried whatever it holds, so that a damaged one gets its error.
_DOCUMENT_SUFFIX = re.compile(
    r"\.(pdf|jpe?g|jfif|png|webp|tiff?|gif|bmp|avif|hei[cf]|jp2|j2k|p[pgb]m)", re.IGNORECASE
)
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")  # Operating systems leave these in folders.
_NUMBER_WIDTH = 20  # Numbers in names are padded to this many digits, so that they sort by value.


class Found(NamedTuple):
    """The result of a search. A folder without a document is among the files, to fail under its name."""

    files: list[Path]
    skipped: list[Path]


def find_files(paths: Sequence[Path], is_output: Callable[[Path], bool]) -> Found:
    """Lists each file once, in order. Within folders it passes over what `is_output` says that we wrote."""
    files: dict[str, Path] = {}
    skipped: list[Path] = []
    for path in paths:
        within = list(_walk(path, is_output, skipped)) if os.path.isdir(path) else []
        for file in within or [path]:
            files.setdefault(os.path.realpath(file), file)
    return Found(list(files.values()), skipped)


def _walk(folder: Path, is_output: Callable[[Path], bool], skipped: list[Path]) -> Iterator[Path]:
    """Yields the documents below a folder, and adds the other files to `skipped`."""
    try:
        children = sorted(folder.iterdir(), key=lambda child: natural_order(child.name))
    except OSError:
        yield folder  # Opening it will say what is wrong.
        return

    for child in children:
        if is_clutter(child.name) or is_output(child):
            continue
        is_folder = os.path.isdir(child)
        if is_folder and not child.is_symlink():
            yield from _walk(child, is_output, skipped)
        elif not is_folder and _is_document(child):
            yield child
        else:
            skipped.append(child)
            reason = "a link to a folder" if is_folder else "neither a PDF nor an image"
            logger.warning("skipped %r: it is %s", str(child), reason)


def is_clutter(name: str) -> bool:
    """Tells whether a file or folder of this name is passed over without a word."""
    return name.startswith(".") or name.lower() in _CLUTTER


def natural_order(name: str) -> tuple[str, str]:
    """Gives a key by which `scan9` comes before `scan10`."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(_NUMBER_WIDTH), name.casefold())
    return padded, name


def has_document_suffix(name: str) -> bool:
    return bool(_DOCUMENT_SUFFIX.fullmatch(os.path.splitext(name)[1]))


def has_document_content(file: BinaryIO) -> bool:
    return file.read(len(PDF_SIGNATURE)) == PDF_SIGNATURE or is_image(file)


def _is_document(path: Path) -> bool:
    if has_document_suffix(path.name):
        return True
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return has_document_content(file)
    except OSError:
        return False
