"""Image encoders: from a processor's inputs to the rows that replace an image's placeholders."""

from collections.abc import Callable, Mapping

import paddle
from paddle import Tensor, nn


class ImageEncoder(nn.Layer):
    """`forward` takes one image's inputs by name, and returns [rows, hidden]."""

    def encode(self, inputs: Mapping[str, Tensor], proceed: Callable[[], None]) -> Tensor:
        """`forward` in bounded memory. `proceed` is called between pieces of work, and may raise."""
        return self(**inputs)


class TiledEncoder(ImageEncoder):
    """For square tiles that are encoded apart: `pixels` is uint8 [tiles, size, size, 3]."""

    def embed_tiles(self, pixels: Tensor) -> Tensor:
        """Scaled pixels -> [tiles * rows per tile, hidden]."""
        raise NotImplementedError

    def arrange(self, features: Tensor, **others: Tensor) -> Tensor:
        """Takes any inputs besides `pixels` and `scaling`."""
        return features

    def forward(self, pixels: Tensor, scaling: Tensor, **others: Tensor) -> Tensor:
        return self.arrange(self.embed_tiles(scale_pixels(pixels, scaling)), **others)

    def encode(self, inputs: Mapping[str, Tensor], proceed: Callable[[], None]) -> Tensor:
        others = dict(inputs)
        pixels, scaling = others.pop("pixels"), others.pop("scaling")
        together = 1 if pixels.place.is_cpu_place() else 16  # one tile keeps a CPU busy, and in its cache
        features = []
        for start in range(0, pixels.shape[0], together):
            proceed()
            features.append(self.embed_tiles(scale_pixels(pixels[start : start + together], scaling)))
        return self.arrange(paddle.concat(features), **others)


def scale_pixels(pixels: Tensor, scaling: Tensor) -> Tensor:
    """uint8 [..., width, 3] -> float32, with `inputs.pixels.scaling`'s factors."""
    factor, offset = scaling.tile([1, pixels.shape[-2]]).unbind()  # Paddle broadcasts long rows faster
    return (pixels.flatten(-2).astype("float32") * factor + offset).reshape(pixels.shape)
