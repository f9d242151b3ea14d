"""Defines image encoders, which turn a processor's inputs into the rows that replace an image's tokens."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence

import paddle
from paddle import Tensor, nn

from fastdeploy_vl.core.arrays import to_array
from fastdeploy_vl.core.dtypes import FLOAT32
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.ops import native

TILES_PER_PASS = 16  # This is for a GPU. One tile keeps a CPU busy, and stays in its cache.

Inputs = Mapping[str, Tensor]
# A work split takes a count of tiles or images, and a function that encodes those with given indices.
# It returns the features of them all.
WorkSplit = Callable[[int, Callable[[Sequence[int]], list[Tensor]]], list[Tensor]]


def unsplit(count: int, encode: Callable[[Sequence[int]], list[Tensor]]) -> list[Tensor]:
    """Encodes everything in one call. This is the default `WorkSplit`."""
    return encode(range(count))


class ImageEncoder(nn.Layer):
    """The base of all image encoders. `forward` takes an image's inputs by name, and gives [rows, hidden]."""

    working_bytes = 256 << 20  # Encoding an ordinary image needs roughly this much, besides the weights.
    fixed_inputs: tuple[str, ...] = ("scaling",)  # The first axis of the other inputs varies with the image.

    def gpu_working_bytes(self, options: Options, context: int) -> int:
        """Returns what the fullest pass needs on a GPU, given the image options and the context."""
        return self.working_bytes

    def run_tower(self, inputs: Inputs) -> Tensor:
        """Runs the first half of `forward`, with every sublayer but `projector`. Returns [patches, width]."""
        raise NotImplementedError

    def run_projector(self, features: Tensor, inputs: Inputs) -> Tensor:
        """Runs the second half of `forward`, on what `run_tower` returned."""
        return self.projector(features)

    def encode(self, images: Sequence[Inputs], split: WorkSplit = unsplit) -> list[Tensor]:
        """Encodes images that have the same `scaling`, in passes that suit speed and memory."""

        def encode_some(indices: Sequence[int]) -> list[Tensor]:
            return self._encode_whole([images[index] for index in indices])

        return split(len(images), encode_some)

    def _encode_whole(self, images: Sequence[Inputs]) -> list[Tensor]:
        return [self(**inputs) for inputs in images]

    def images_per_pass(self, inputs: Inputs) -> int:
        """Returns how many images like this one fill a pass on a GPU."""
        return 1

    def fingerprint_v1(self) -> bytes:
        """Hashes the biases and norms alone. Embeddings and saved pages of version 1 carry this hash."""
        vectors = (to_array(weight).astype(FLOAT32) for weight in self.parameters() if weight.ndim == 1)
        return hashlib.sha256(b"".join(vector.tobytes() for vector in vectors)).digest()


class TiledEncoder(ImageEncoder):
    """Encodes square tiles independently of each other. `pixels` is uint8 [tiles, size, size, 3]."""

    def gpu_working_bytes(self, options: Options, context: int) -> int:
        return max(self.working_bytes, TILES_PER_PASS * int(self.tower.gpu_bytes_per_tile))

    def embed_tiles(self, pixels: Tensor) -> Tensor:
        """Turns scaled pixels into features [tiles * rows per tile, hidden]."""
        return self.project(self.tower(pixels))

    def project(self, features: Tensor) -> Tensor:
        return self.projector(features)

    def run_tower(self, inputs: Inputs) -> Tensor:
        return self.tower(scale_pixels(inputs["pixels"], inputs["scaling"]))

    def run_projector(self, features: Tensor, inputs: Inputs) -> Tensor:
        return self.arrange(self.project(features), **inputs)

    def arrange(self, features: Tensor, **others: Tensor) -> Tensor:
        """Lays the tiles' features out as the image's rows. `others` has any further inputs that it needs."""
        return features

    def forward(self, pixels: Tensor, scaling: Tensor, **others: Tensor) -> Tensor:
        features = self.embed_tiles(scale_pixels(pixels, scaling))
        return self.arrange(features, **others)

    def encode(self, images: Sequence[Inputs], split: WorkSplit = unsplit) -> list[Tensor]:
        """Encodes images that have the same `scaling`. Equal tiles, such as margins, are encoded once."""
        stacks = [[inputs["pixels"]] for inputs in images]
        encoded = encode_distinct(stacks, lambda tiles: self._embed(tiles, images[0]["scaling"]), split)
        return [self.arrange(features, **inputs) for features, inputs in zip(encoded, images, strict=True)]

    def images_per_pass(self, inputs: Inputs) -> int:
        return math.ceil(TILES_PER_PASS / len(inputs["pixels"]))

    def _embed(self, tiles: list[Tensor], scaling: Tensor) -> list[Tensor]:
        """Returns each tile's features."""
        batch_size = TILES_PER_PASS if native.gpu_of(scaling) else 1
        features: list[Tensor] = []
        for start in range(0, len(tiles), batch_size):
            pixels = paddle.stack(tiles[start : start + batch_size])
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
    """Normalizes uint8 pixels [..., width, 3] to float32, with the factors of `inputs.pixels.scaling`."""
    # The factors are repeated for a whole row of pixels, since Paddle broadcasts long rows faster.
    factor, offset = scaling.tile([1, pixels.shape[-2]]).unbind()
    scaled = pixels.flatten(-2).astype("float32") * factor + offset
    return scaled.reshape(pixels.shape)
