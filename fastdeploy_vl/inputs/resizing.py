"""Pillow's resizing on several cores, with the same pixels.

Pillow resizes the rows, rounds to 8 bits, and then resizes the columns. Within a pass no line depends on
another, so each pass can be cut into strips.
"""

import functools
import itertools
import math

from PIL import Image

from fastdeploy_vl.core import host
from fastdeploy_vl.inputs.workers import share_out

Size = tuple[int, int]  # width, height

_LEAST_STRIP_PIXELS = 1 << 17  # smaller ones do not pay for waking a thread
_MOST_STRIP_PIXELS = 1 << 20  # each thread holds a copy of its strip


def resize(image: Image.Image, size: Size, resample: Image.Resampling) -> Image.Image:
    """Equals `image.resize(size, resample)`, but may return `image` itself. For RGB images."""
    cores = host.usable_cores()
    if cores == 1 or not _rows_go_first(image.size, size):
        return image.resize(size, resample)
    for axis, length in enumerate(size):
        image = _resize_along(image, axis, length, resample, cores)
    return image


def _rows_go_first(old: Size, new: Size) -> bool:
    """In every Pillow. Newer ones begin with the columns of an image that is very tall or mainly shortens."""
    lost_width, lost_height = old[0] - new[0], old[1] - new[1]
    return lost_height <= 0 or (lost_height <= 2 * lost_width and old[1] <= 100 * old[0])


def _resize_along(
    image: Image.Image, axis: int, length: int, resample: Image.Resampling, cores: int
) -> Image.Image:
    """Axis 0 is the width."""

    def oriented(along: int, across: int) -> Size:
        return (across, along) if axis else (along, across)

    old_length, lines = oriented(*image.size)
    if length == old_length:
        return image
    pixels = max(length, old_length) * lines
    strips = max(min(cores, pixels // _LEAST_STRIP_PIXELS), math.ceil(pixels / _MOST_STRIP_PIXELS))
    if (strips := min(strips, lines)) == 1:
        return image.resize(oriented(length, lines), resample)
    image.load()  # not on several threads at once
    resized = Image.new(image.mode, oriented(length, lines), None)

    def fill(start: int, end: int) -> None:
        strip = image.crop((*oriented(0, start), *oriented(old_length, end)))
        resized.paste(strip.resize(oriented(length, end - start), resample), oriented(0, start))

    edges = [lines * index // strips for index in range(strips + 1)]
    share_out(functools.partial(fill, *bounds) for bounds in itertools.pairwise(edges))
    return resized
