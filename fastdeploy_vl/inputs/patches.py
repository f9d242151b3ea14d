"""Cuts images into patches at their own resolution, resized to whole patches within a range of areas."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from einops import rearrange
from PIL import Image
from pydantic import Field, model_validator

from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.inputs import positions
from fastdeploy_vl.inputs.images import MAX_IMAGE_PIXELS, Size
from fastdeploy_vl.inputs.pixels import ScalingOptions

MAX_RATIO = 200  # The authors refuse a higher aspect ratio. Here such an image is padded.
_NAMES_WITHIN_SIZE = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


class AreaOptions(ScalingOptions):
    """Bounds the area to which an image is resized."""

    min_pixels: int = Field(gt=0, le=MAX_IMAGE_PIXELS)
    max_pixels: int = Field(gt=0, le=MAX_IMAGE_PIXELS)

    @classmethod
    def from_aliases(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """This also reads the two areas from `size`, where transformers keeps them and calls them edges."""
        values = {name: value for name, value in given.items() if value is not None}
        if not isinstance(values.get("size"), Mapping):
            return values
        areas = {}
        for key, area in values.pop("size").items():
            if area is not None:
                name = _NAMES_WITHIN_SIZE.get(key, str(key))
                areas[name] = area
        return areas | values

    def merged_with(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Applies the overrides. A maximum below the default minimum takes the minimum down with it."""
        max_pixels = overrides.get("max_pixels")
        if isinstance(max_pixels, int) and max_pixels < self.min_pixels:
            overrides = {"min_pixels": max(max_pixels // 2, 1), **overrides}
        return super().merged_with(overrides)

    def for_largest_image(self, pixels: int) -> "AreaOptions":
        return self.model_copy(update={"min_pixels": 1, "max_pixels": pixels})

    @model_validator(mode="after")
    def _ordered(self) -> "AreaOptions":
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


@dataclass(frozen=True)
class Patching:
    """A tower's geometry. Patches are ordered so that those that merge into one token are adjacent."""

    patch: int  # A patch has this many pixels a side.
    merge: int  # A token has this many patches a side.
    head_dim: int
    rope_base: float = 10000.0
    enlarge_short_side: bool = False  # This first enlarges an image whose short side is less than a token's.

    def token_grid(self, size: Size, options: AreaOptions) -> Size:
        """Returns the columns and rows of tokens that the authors' "smart resize" gives."""
        unit = self.patch * self.merge
        size = _padded(size)
        short_side = min(size)
        if self.enlarge_short_side and short_side < unit:
            size = round(size[0] * unit / short_side), round(size[1] * unit / short_side)
        grid = [round(side / unit) for side in size]
        area = math.prod(grid) * unit * unit
        if area > options.max_pixels:
            shrink = math.sqrt(math.prod(size) / options.max_pixels)
            grid = [max(math.floor(side / shrink / unit), 1) for side in size]
        elif area < options.min_pixels:
            grow = math.sqrt(options.min_pixels / math.prod(size))
            grid = [math.ceil(side * grow / unit) for side in size]
        return grid[0], grid[1]

    def pixels(self, grid: Size) -> int:
        """Returns the area of an image that has been resized to this grid of tokens."""
        return math.prod(grid) * (self.patch * self.merge) ** 2

    def places(self, grid: Size) -> Array:
        """Returns each patch's row and column, as [patches, 2]."""
        columns, rows = grid
        raster = np.indices((rows * self.merge, columns * self.merge))
        return rearrange(raster, "yx (h dy) (w dx) -> (h w dy dx) yx", dy=self.merge, dx=self.merge)

    def inputs(self, image: Image.Image, grid: Size, options: AreaOptions) -> dict[str, Array]:
        """Returns the encoder's inputs, in which `patches` is uint8 [patches, pixels, 3]."""
        unit = self.patch * self.merge
        columns, rows = grid
        pixels = np.asarray(_resized(image, (columns * unit, rows * unit), options.resample))
        sizes = {"dy": self.merge, "dx": self.merge, "py": self.patch, "px": self.patch}
        patches = rearrange(pixels, "(h dy py) (w dx px) c -> (h w dy dx) (py px) c", **sizes)
        # Half of each head rotates by row, and half by column.
        frequencies = positions.frequencies(self.head_dim // 2, self.rope_base)
        angles = self.places(grid).astype(FLOAT32)[..., None] * frequencies
        return {
            "patches": patches,
            "scaling": options.scaling(),
            "cos_sin": positions.cos_sin(angles.reshape(len(patches), -1)),
            "cu_seqlens": np.array([0, len(patches)], np.int32),
        }


def _padded(size: Size) -> Size:
    """Returns the size with its short side lengthened until the aspect ratio is within `MAX_RATIO`."""
    width, height = size
    min_side = math.ceil(max(size) / MAX_RATIO)
    return max(width, min_side), max(height, min_side)


def _resized(image: Image.Image, target: Size, resample: Image.Resampling) -> Image.Image:
    """Resizes the image. A sliver is centred on white, and is resized first since padded it could be huge."""
    padded_width, padded_height = _padded(image.size)
    if (padded_width, padded_height) == image.size:
        return image.resize(target, resample)
    target_width, target_height = target
    width = max(round(image.width * target_width / padded_width), 1)
    height = max(round(image.height * target_height / padded_height), 1)
    corner = ((target_width - width) // 2, (target_height - height) // 2)
    canvas = Image.new("RGB", target, "white")
    canvas.paste(image.resize((width, height), resample), corner)
    return canvas
