"""Images at their own resolution: resized to whole patches, within a range of areas."""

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

MAX_RATIO = 200  # the authors refuse anything narrower


class AreaOptions(ScalingOptions):
    min_pixels: int = Field(gt=0, le=MAX_IMAGE_PIXELS)
    max_pixels: int = Field(gt=0, le=MAX_IMAGE_PIXELS)

    @classmethod
    def from_aliases(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """transformers also keeps the two areas under `size`, where it calls them edges."""
        values = {name: value for name, value in given.items() if value is not None}
        if isinstance(size := values.get("size"), Mapping):
            names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
            del values["size"]
            return {names.get(key, str(key)): area for key, area in size.items() if area is not None} | values
        return values

    def merged_with(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """A maximum below the default minimum takes the minimum down with it."""
        most = overrides.get("max_pixels")
        lowered = (
            {"min_pixels": max(most // 2, 1)} if isinstance(most, int) and most < self.min_pixels else {}
        )
        return super().merged_with({**lowered, **overrides})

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

    patch: int
    merge: int
    head_dim: int
    rope_base: float = 10000.0
    enlarge_short_side: bool = False  # to one token's size, before all else

    def token_grid(self, size: Size, options: AreaOptions) -> Size:
        """The authors' "smart resize", in tokens."""
        unit, size = self.patch * self.merge, _padded(size)
        if self.enlarge_short_side and (short := min(size)) < unit:
            size = round(size[0] * unit / short), round(size[1] * unit / short)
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
        return math.prod(grid) * (self.patch * self.merge) ** 2

    def places(self, grid: Size) -> Array:
        """[patches, 2]: each patch's row and column."""
        raster = np.indices((grid[1] * self.merge, grid[0] * self.merge))
        return rearrange(raster, "yx (h dy) (w dx) -> (h w dy dx) yx", dy=self.merge, dx=self.merge)

    def inputs(self, image: Image.Image, grid: Size, options: AreaOptions) -> dict[str, Array]:
        """`patches` is uint8 [patches, pixels, 3]. Half of each head rotates by row, and half by column."""
        unit = self.patch * self.merge
        pixels = np.asarray(_resized(image, (grid[0] * unit, grid[1] * unit), options.resample))
        sizes = {"dy": self.merge, "dx": self.merge, "py": self.patch, "px": self.patch}
        patches = rearrange(pixels, "(h dy py) (w dx px) c -> (h w dy dx) (py px) c", **sizes)
        angles = self.places(grid).astype(FLOAT32)[..., None] * positions.frequencies(
            self.head_dim // 2, self.rope_base
        )
        return {
            "patches": patches,
            "scaling": options.scaling(),
            "cos_sin": positions.cos_sin(angles.reshape(len(patches), -1)),
            "cu_seqlens": np.array([0, len(patches)], np.int32),
        }


def _padded(size: Size) -> Size:
    least = math.ceil(max(size) / MAX_RATIO)
    return max(size[0], least), max(size[1], least)


def _resized(image: Image.Image, target: Size, resample: Image.Resampling) -> Image.Image:
    """A sliver is centred on white. It is resized first, since padded it could be huge."""
    padded = _padded(image.size)
    if padded == image.size:
        return image.resize(target, resample)
    width, height = (max(round(image.size[i] * target[i] / padded[i]), 1) for i in range(2))
    canvas = Image.new("RGB", target, "white")
    canvas.paste(
        image.resize((width, height), resample), ((target[0] - width) // 2, (target[1] - height) // 2)
    )
    return canvas
