"""The pages of image files."""

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.sources.page import Page, Pages
from fastdeploy_vl.inputs.images import MAX_IMAGE_PIXELS, ImageFile, ImageSource, open_header

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_THUMBNAIL = 1  # This bit of a TIFF frame's subfile type marks a reduced copy.

# A fax's pixels are up to twice as high as they are wide. Densities outside these bounds are faulty metadata.
_MIN_DPI = 70
_MIN_PIXEL_ASPECT = 1.02
_MAX_PIXEL_ASPECT = 2.2

_SAMPLE_SIDE = 2000  # A backdrop is chosen on a copy with at most this many pixels a side.
_LIGHT = 200  # Greys above this, of 255, vanish against white.
_DARK = 90  # Greys below this vanish against black.
_NEGLIGIBLE_SHARE = 0.1  # This share of an outline may vanish against its backdrop.


def is_image(file: BinaryIO) -> bool:
    """Tells whether the file has the header of an image format that we read."""
    try:
        file.seek(0)
        open_header(file)
    except Exception:  # Decoders raise almost anything on damaged files.
        return False
    return True


def image_pages(source: Path | bytes, file: BinaryIO) -> Pages:
    """Opens an image as a document of one page."""
    if not is_image(file):
        _decode(source)  # This raises the error that says what is wrong.
    return Pages(1, lambda number: Page(number, _decode(source)))


def tiff_pages(file: BinaryIO) -> Pages:
    """Opens a TIFF, which has a page for each frame that is no thumbnail."""
    try:
        image = Image.open(file, formats=["TIFF"])
        frames = _full_frames(image) or [0]
    except Image.DecompressionBombError:
        raise InputError(f"the TIFF is too large: the limit is {MAX_IMAGE_PIXELS:,} pixels a page") from None
    except Exception as error:
        raise InputError("the TIFF is truncated or damaged: get a whole copy of the file") from error

    def render(number: int) -> Page:
        image.seek(frames[number - 1])
        return Page(number, _decode(image))

    return Pages(len(frames), render)


def _full_frames(image: Image.Image) -> list[int]:
    frames = []
    for frame in range(getattr(image, "n_frames", 1)):
        image.seek(frame)
        subfile_type = image.getexif().get(ExifTags.Base.NewSubfileType, 0)
        if not subfile_type & _THUMBNAIL:
            frames.append(frame)
    return frames


def _decode(source: ImageSource) -> Image.Image:
    file = ImageFile(source, label=None)
    image = file.decode(_backdrop)
    if not file.density:
        return image
    across, down = file.density
    return _with_square_pixels(image, float(across), float(down))


def _with_square_pixels(image: Image.Image, dpi_across: float, dpi_down: float) -> Image.Image:
    """Stretches a fax along its coarser axis, to its true shape."""
    coarser = min(dpi_across, dpi_down)
    finer = max(dpi_across, dpi_down)
    if not (coarser >= _MIN_DPI and _MIN_PIXEL_ASPECT < finer / coarser < _MAX_PIXEL_ASPECT):
        return image
    size = (round(image.width * finer / dpi_across), round(image.height * finer / dpi_down))
    if math.prod(size) > MAX_IMAGE_PIXELS:
        return image
    return image.resize(size, Image.Resampling.BICUBIC)


def _backdrop(image: Image.Image) -> str:
    """Chooses a colour for the transparent parts, against which the text beside them shows."""
    size = (min(image.width, _SAMPLE_SIDE), min(image.height, _SAMPLE_SIDE))
    sample = image.resize(size, Image.Resampling.NEAREST)
    if sample.mode != "La":  # Pillow converts this mode to nothing but LA.
        sample = sample.convert("RGBA")
    grey, alpha = np.asarray(sample.convert("LA")).transpose(2, 0, 1)

    opaque = alpha > alpha.max() // 2
    left_edges = grey[:, 1:][opaque[:, 1:] & ~opaque[:, :-1]]
    top_edges = grey[1:][opaque[1:] & ~opaque[:-1]]
    outline = np.concatenate([left_edges, top_edges])
    if (outline > _LIGHT).sum() <= _NEGLIGIBLE_SHARE * len(outline):
        return "white"
    if (outline < _DARK).mean() < _NEGLIGIBLE_SHARE:
        return "black"
    return "grey"
