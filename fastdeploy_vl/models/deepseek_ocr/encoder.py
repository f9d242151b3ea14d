"""The image encoders of DeepSeek-OCR and DeepSeek-OCR-2: SAM, a second tower, and a linear projector.

A view is a square image: the global view shows the whole image, and each tile shows a part of a large one.
A pass is one run of the towers over a batch of views.
"""

import itertools
import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.layers.dense import Linear
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import table_parameter
from fastdeploy_vl.models.clip import ClipConfig, ClipTower
from fastdeploy_vl.models.deepseek_ocr.config import PATCH_SIZE, PIXELS_PER_TOKEN
from fastdeploy_vl.models.deepseek_ocr.views import QueryViewOptions, ViewOptions
from fastdeploy_vl.models.encoder import (
    ImageEncoder,
    Inputs,
    WorkSplit,
    encode_distinct,
    scale_pixels,
    unsplit,
)
from fastdeploy_vl.models.qwen2_queries import Qwen2QueriesConfig, Qwen2QueriesTower
from fastdeploy_vl.models.sam import SamConfig, SamTower

# On a GPU, a pass holds this many views of the largest size, or as many smaller ones as take that memory.
_LARGEST_VIEWS_PER_PASS = 4
# Memory peaks at this many feature maps in SAM's global attention, whose heads `ops.window_attention` widens.
_PEAK_FEATURE_MAPS = 24


class ViewsEncoder(ImageEncoder):
    """The base of both versions' encoders. Each view of an image is encoded by itself.

    `pixels` is the global view, uint8 [1, size, size, 3], and a large image also has `tiles`. `order` says
    which row each of the image's tokens takes from the table that `arrange` makes.
    """

    fixed_inputs = ("pixels", "scaling")
    projector: Linear

    def __init__(self, placement: Placement, sam: SamConfig, hidden: int, largest_size: int) -> None:
        super().__init__()
        self.sam = SamTower(placement, sam)
        # The checkpoint misspells this name.
        self.separator = table_parameter(placement, "model.view_seperator", [hidden], placement.activations)
        self._on_gpu = placement.on_gpu
        self._largest_size = largest_size
        feature_map_bytes = (largest_size // PATCH_SIZE) ** 2 * sam.width * placement.activations.itemsize
        self._largest_view_bytes = _PEAK_FEATURE_MAPS * feature_map_bytes
        self.working_bytes = max(self.working_bytes, self._largest_view_bytes)

    def run_second_tower(self, features: Tensor, side: int) -> Tensor:
        """Takes SAM's features, [views * side * side, width], to the projector's input."""
        raise NotImplementedError

    def newline_row(self) -> Tensor:
        """Returns the embedding that ends each row of a view's tokens."""
        raise NotImplementedError

    def forward(self, pixels: Tensor, scaling: Tensor, order: Tensor, tiles: Tensor | None = None) -> Tensor:
        inputs = {"pixels": pixels, "scaling": scaling, "order": order}
        if tiles is not None:
            inputs["tiles"] = tiles
        return self.run_projector(self.run_tower(inputs), inputs)

    def run_tower(self, inputs: Inputs) -> Tensor:
        """Returns the global view's features, followed by the tiles'."""
        return paddle.concat([self._run_towers(views, inputs["scaling"]) for views in _views_of(inputs)])

    def run_projector(self, features: Tensor, inputs: Inputs) -> Tensor:
        return self.arrange(self.projector(features), inputs["order"])

    def arrange(self, features: Tensor, order: Tensor) -> Tensor:
        """Gathers the image's rows from a table of the newline, the separator, and then `features`."""
        table = paddle.concat([paddle.stack([self.newline_row(), self.separator]), features])
        return paddle.gather(table, order)

    def encode(self, images: Sequence[Inputs], split: WorkSplit = unsplit) -> list[Tensor]:
        """Returns each image's rows. Equal tiles, as of margins, are encoded once."""
        groups = [_views_of(inputs) for inputs in images]
        features = encode_distinct(groups, lambda views: self._embed(views, images[0]["scaling"]), split)
        return [self.arrange(own, inputs["order"]) for own, inputs in zip(features, images, strict=True)]

    def images_per_pass(self, inputs: Inputs) -> int:
        return self._views_per_gpu_pass(inputs["pixels"].shape[1])

    def gpu_working_bytes(self, options: Options, context: int) -> int:
        return max(self.working_bytes, _LARGEST_VIEWS_PER_PASS * self._largest_view_bytes)

    def _run_towers(self, views: Tensor, scaling: Tensor) -> Tensor:
        features = self.sam(scale_pixels(views, scaling))
        return self.run_second_tower(features, views.shape[1] // PIXELS_PER_TOKEN)

    def _embed(self, views: list[Tensor], scaling: Tensor) -> list[Tensor]:
        """Returns each view's projected features. On a GPU, views of one size share passes."""
        sizes = [view.shape[0] for view in views]
        features: dict[int, Tensor] = {}
        for size in sorted(set(sizes)):
            # One view keeps a CPU busy, and in its cache.
            per_pass = self._views_per_gpu_pass(size) if self._on_gpu else 1
            numbers = (number for number, own_size in enumerate(sizes) if own_size == size)
            while group := list(itertools.islice(numbers, per_pass)):
                stacked = paddle.stack([views[number] for number in group])
                projected = self.projector(self._run_towers(stacked, scaling))
                features.update(zip(group, projected.chunk(len(group)), strict=True))
        return [features[number] for number in range(len(views))]

    def _views_per_gpu_pass(self, size: int) -> int:
        """Returns how many views of this size share a pass.

        Neither their patches nor their padded windows may be more than those of a pass of the largest views.
        """
        window_size = self.sam.config.window * PATCH_SIZE
        by_patches = (self._largest_size / size) ** 2
        by_windows = (math.ceil(self._largest_size / window_size) / math.ceil(size / window_size)) ** 2
        return int(_LARGEST_VIEWS_PER_PASS * min(by_patches, by_windows))


class DeepseekOcrEncoder(ViewsEncoder):
    """Version 1 runs CLIP over SAM's features, and projects both."""

    def __init__(self, placement: Placement, sam: SamConfig, clip: ClipConfig, hidden: int) -> None:
        super().__init__(placement, sam, hidden, ViewOptions.largest_size)
        self.clip = ClipTower(placement, clip)
        self.projector = Linear(placement, 2 * clip.width, {"model.projector.layers": hidden}, bias=True)
        self.newline = table_parameter(placement, "model.image_newline", [hidden], placement.activations)

    def run_second_tower(self, features: Tensor, side: int) -> Tensor:
        return paddle.concat([self.clip(features, side), features], axis=1)

    def newline_row(self) -> Tensor:
        return self.newline


class DeepseekOcr2Encoder(ViewsEncoder):
    """Version 2 runs Qwen2 over SAM's features and learned queries, and projects the queries."""

    def __init__(self, placement: Placement, sam: SamConfig, qwen2: Qwen2QueriesConfig, hidden: int) -> None:
        super().__init__(placement, sam, hidden, QueryViewOptions.largest_size)
        self.qwen2 = Qwen2QueriesTower(placement, qwen2)
        self.projector = Linear(placement, qwen2.width, {"model.projector.layers": hidden}, bias=True)

    def run_second_tower(self, features: Tensor, side: int) -> Tensor:
        return self.qwen2(features, side)

    def newline_row(self) -> Tensor:
        """Returns a row that no token takes, since version 2 has no newlines."""
        return paddle.zeros_like(self.separator)


def _views_of(inputs: Inputs) -> list[Tensor]:
    """Returns the global view and any tiles, each as [views, size, size, 3]."""
    return [inputs[name] for name in ("pixels", "tiles") if name in inputs]
