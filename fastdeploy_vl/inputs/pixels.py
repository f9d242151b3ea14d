"""Holds the image processing that several families share. Pixels stay 8-bit until the encoder scales them."""

from typing import Annotated, Any, TypeAlias

import numpy as np
from einops import rearrange
from PIL import Image
from pydantic import BeforeValidator, Field

from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.inputs.processor import Options

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def _per_channel(value: Any) -> Any:
    """Repeats a single number for red, green and blue."""
    return (value,) * 3 if isinstance(value, int | float) else value


_Mean: TypeAlias = Annotated[float, Field(ge=0, le=255)]
_Deviation: TypeAlias = Annotated[float, Field(ge=1e-3, le=255)]
Means: TypeAlias = Annotated[tuple[_Mean, _Mean, _Mean], BeforeValidator(_per_channel)]
Deviations: TypeAlias = Annotated[tuple[_Deviation, _Deviation, _Deviation], BeforeValidator(_per_channel)]


def scaling(mean: Means | float, deviation: Deviations | float, factor: float = 1 / 255) -> Array:
    """Returns what each channel is multiplied by and what is then added, as [2, 3]."""
    means = np.broadcast_to(mean, 3)
    deviations = np.broadcast_to(deviation, 3)
    return np.stack([factor / deviations, -means / deviations]).astype(FLOAT32)


class ScalingOptions(Options):
    """The options that transformers' image processors have in common."""

    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: float = Field(default=1 / 255, gt=0, le=1)
    do_normalize: bool = True
    image_mean: Means = (0.5, 0.5, 0.5)
    image_std: Deviations = (0.5, 0.5, 0.5)

    def scaling(self) -> Array:
        factor = self.rescale_factor if self.do_rescale else 1
        if self.do_normalize:
            return scaling(self.image_mean, self.image_std, factor)
        return scaling(0, 1, factor)


def tiles_of(image: Image.Image, size: int) -> Array:
    """Cuts the image into square tiles, row by row, as uint8 [tiles, size, size, 3]."""
    return rearrange(np.asarray(image), "(rows h) (columns w) c -> (rows columns) h w c", h=size, w=size)


def letterbox(image: Image.Image, size: tuple[int, int], mean: Means) -> Image.Image:
    """Fits the image into the middle of a canvas in the mean's colour.

    This is `ImageOps.pad`, which DeepSeek uses, except that a sliver keeps one pixel instead of failing.
    """
    width, height = size
    if image.width / image.height > width / height:
        height = max(round(image.height / image.width * width), 1)
    else:
        width = max(round(image.width / image.height * height), 1)
    red, green, blue = (int(255 * channel) for channel in mean)
    canvas = Image.new("RGB", size, (red, green, blue))
    corner = round((size[0] - width) / 2), round((size[1] - height) / 2)
    canvas.paste(image.resize((width, height), Image.Resampling.BICUBIC), corner)
    return canvas
