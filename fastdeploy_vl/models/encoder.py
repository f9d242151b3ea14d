"""Image encoders: from a processor's inputs to the rows that replace an image's placeholders."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence

import paddle
from paddle import Tensor, nn

from fastdeploy_vl.core.arrays import to_array
from fastdeploy_vl.core.dtypes import FLOAT32
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.ops import native

TILES_PER_PASS = 16  # on a GPU; one tile keeps a CPU busy, and in its cache

Inputs = Mapping[str, Tensor]
# Given how many tiles or images there are and a function that encodes some, gives all their features.
WorkSplit = Callable[[int, Callable[[Sequence[int]], list[Tensor]]], list[Tensor]]


def unsplit(count: int, encode: Callable[[Sequence[int]], list[Tensor]]) -> list[Tensor]:
    return encode(range(count))


class ImageEncoder(nn.Layer):
    """`forward` takes one image's inputs by name, and returns [rows, hidden]."""

    working_bytes = 256 << 20  # roughly what encoding an ordinary image needs besides the weights
    fixed_inputs: tuple[str, ...] = ("scaling",)  # the first axis of the others varies with the image

    def gpu_working_bytes(self, options: Options, context: int) -> int:
        """Returns what the fullest pass needs on a GPU, given the image options and the context."""
        return self.working_bytes

    def run_tower(self, inputs: Inputs) -> Tensor:
        """The first half of `forward`: [patches, width]. It uses every sublayer but `projector`."""
        raise NotImplementedError

    def run_projector(self, features: Tensor, inputs: Inputs) -> Tensor:
        """The second half."""
        return self.projector(features)

    def encode(self, images: Sequence[Inputs], split: WorkSplit = unsplit) -> list[Tensor]:
        """`forward` for each image, divided as suits speed and memory. They share a `scaling`."""
        return split(len(images), lambda indices: self._encode_whole([images[index] for index in indices]))

    def _encode_whole(self, images: Sequence[Inputs]) -> list[Tensor]:
        return [self(**inputs) for inputs in images]

    def images_per_pass(self, inputs: Inputs) -> int:
        """How many images like this one fill a pass on a GPU."""
        return 1

    def fingerprint_v1(self) -> bytes:
        """A hash of the biases and norms alone. Embeddings and saved pages of version 1 carry it."""
        vectors = (to_array(p).astype(FLOAT32) for p in self.parameters() if p.ndim == 1)
        return hashlib.sha256(b"".join(vector.tobytes() for vector in vectors)).digest()


class TiledEncoder(ImageEncoder):
    """For square tiles that are encoded apart: `pixels` is uint8 [tiles, size, size, 3]."""

    def gpu_working_bytes(self, options: Options, context: int) -> int:
        return max(self.working_bytes, TILES_PER_PASS * int(self.tower.gpu_bytes_per_tile))

    def embed_tiles(self, pixels: Tensor) -> Tensor:
        """Scaled pixels -> [tiles * rows per tile, hidden]."""
        return self.project(self.tower(pixels))

    def project(self, features: Tensor) -> Tensor:
        return self.projector(features)

    def run_tower(self, inputs: Inputs) -> Tensor:
        return self.tower(scale_pixels(inputs["pixels"], inputs["scaling"]))

    def run_projector(self, features: Tensor, inputs: Inputs) -> Tensor:
        return self.arrange(self.project(features), **inputs)

    def arrange(self, features: Tensor, **others: Tensor) -> Tensor:
        """Takes any inputs that it needs besides `pixels` and `scaling`."""
        return features

    def forward(self, pixels: Tensor, scaling: Tensor, **others: Tensor) -> Tensor:
        return self.arrange(self.embed_tiles(scale_pixels(pixels, scaling)), **others)

    def encode(self, images: Sequence[Inputs], split: WorkSplit = unsplit) -> list[Tensor]:
        """Equal tiles, as of margins, are encoded once."""
        groups = [[inputs["pixels"]] for inputs in images]
        features = encode_distinct(groups, lambda tiles: self._embed(tiles, images[0]["scaling"]), split)
        return [self.arrange(own, **inputs) for own, inputs in zip(features, images, strict=True)]

    def images_per_pass(self, inputs: Inputs) -> int:
        return math.ceil(TILES_PER_PASS / len(inputs["pixels"]))

    def _embed(self, tiles: list[Tensor], scaling: Tensor) -> list[Tensor]:
        together = TILES_PER_PASS if native.gpu_of(scaling) else 1
        features: list[Tensor] = []
        for start in range(0, len(tiles), together):
            pixels = paddle.stack(tiles[start : start + together])
            features += self.embed_tiles(scale_pixels(pixels, scaling)).chunk(pixels.shape[0])
        return features


def encode_distinct(
    images: Sequence[Sequence[Tensor]], encode: Callable[[list[Tensor]], list[Tensor]], split: WorkSplit
) -> list[Tensor]:
    """Encodes each distinct tile once, and returns each image's features, tile after tile.

    An image is given as stacks of square tiles, each uint8 [tiles, size, size, 3].
    """
    tiles_by_key: dict[bytes, Tensor] = {}
    keys_of_images = []
    for stacks in images:
        keys = []
        for stack in stacks:
            for tile, pixels in zip(stack.unbind(), to_array(stack), strict=True):
                key = hashlib.sha256(pixels).digest()
                tiles_by_key.setdefault(key, tile)
                keys.append(key)
        keys_of_images.append(keys)

    tiles = list(tiles_by_key.values())
    encoded = split(len(tiles), lambda numbers: encode([tiles[number] for number in numbers]))
    features_by_key = dict(zip(tiles_by_key, encoded, strict=True))
    return [paddle.concat([features_by_key[key] for key in keys]) for keys in keys_of_images]


def scale_pixels(pixels: Tensor, scaling: Tensor) -> Tensor:
    """uint8 [..., width, 3] -> float32, with `inputs.pixels.scaling`'s factors."""
    factor, offset = scaling.tile([1, pixels.shape[-2]]).unbind()  # Paddle broadcasts long rows faster
    return (pixels.flatten(-2).astype("float32") * factor + offset).reshape(pixels.shape)
