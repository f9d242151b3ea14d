"""The views that DeepSeek-OCR takes of an image: a global one, and tiles if the image is large."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from PIL import Image
from pydantic import Field, model_validator

from fastdeploy_vl.inputs.pixels import Deviations, Means, letterbox
from fastdeploy_vl.inputs.processor import Options, rectangles
from fastdeploy_vl.models.deepseek_ocr.config import PIXELS_PER_TOKEN

MAX_CROPS = 32  # The authors use at most 9.
_MAX_VIEW_SIZE = 1280  # This is the authors' largest mode.

ViewSize: TypeAlias = Annotated[int, Field(gt=0, le=_MAX_VIEW_SIZE, multiple_of=PIXELS_PER_TOKEN)]


class ViewOptions(Options):
    """Version 1's options, under the names of the authors' `infer` and of vLLM."""

    largest_size: ClassVar[int] = _MAX_VIEW_SIZE
    # Without `crop_mode`, the authors stretch an image to a view of up to this size, and pad it to others.
    largest_stretched_size: ClassVar[int] = 640

    base_size: ViewSize = 1024  # This is the global view's side.
    image_size: ViewSize = 640  # This is a tile's side, or without `crop_mode` that of the only view.
    crop_mode: bool = True
    min_crops: int = Field(default=2, ge=1, le=MAX_CROPS)
    max_crops: int = Field(default=6, ge=1, le=MAX_CROPS)
    image_mean: Means = (0.5, 0.5, 0.5)
    image_std: Deviations = (0.5, 0.5, 0.5)
    normalize: bool = True

    @model_validator(mode="after")
    def _crops_are_in_order(self) -> "ViewOptions":
        if self.min_crops > self.max_crops:
            raise ValueError(f"max_crops must be at least min_crops, which is {self.min_crops}")
        return self

    def merged_with(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        merged = super().merged_with(overrides)
        # Someone who asks for a single view and gives only `base_size` means that view's size.
        if not merged["crop_mode"] and "base_size" in overrides and "image_size" not in overrides:
            merged["image_size"] = overrides["base_size"]
        return merged

    def for_largest_image(self, pixels: int) -> "ViewOptions":
        largest = {"crop_mode": False, "base_size": self.largest_size, "image_size": self.largest_size}
        return self.overridden(largest)

    @property
    def view_size(self) -> int:
        """The side of the global view."""
        return self.base_size if self.crop_mode else self.image_size


class QueryViewOptions(ViewOptions):
    """Version 2's options. It has learned queries for two sizes alone."""

    largest_size: ClassVar[int] = 1024
    largest_stretched_size: ClassVar[int] = 768

    base_size: Literal[768, 1024] = 1024
    image_size: Literal[768, 1024] = 768


def global_view(image: Image.Image, options: ViewOptions) -> Image.Image:
    size = options.view_size, options.view_size
    if not options.crop_mode and options.view_size <= options.largest_stretched_size:
        return image.resize(size, Image.Resampling.BICUBIC)
    return letterbox(image, size, options.image_mean)


def tile_grid(size: tuple[int, int], options: ViewOptions) -> tuple[int, int] | None:
    """Returns the (columns, rows) of tiles that an image is stretched to, or None if it gets no tiles."""
    width, height = size
    if not options.crop_mode or max(width, height) <= options.image_size:
        return None

    best_grid = (1, 1)
    best_difference = float("inf")
    for count in range(options.min_crops, options.max_crops + 1):
        for columns, rows in rectangles(count):
            difference = abs(width / height - columns / rows)
            # Of two grids that fit equally well, the finer one wins if the image has half its pixels.
            fills_half = 2 * width * height > count * options.image_size**2
            if difference < best_difference or (difference == best_difference and fills_half):
                best_grid = (columns, rows)
                best_difference = difference
    return None if best_grid == (1, 1) else best_grid
