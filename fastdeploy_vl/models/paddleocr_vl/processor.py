"""Makes PaddleOCR-VL's prompts, and plans each image's size and positions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.inputs.embedding import Expansion
from fastdeploy_vl.inputs.messages import Turn
from fastdeploy_vl.inputs.patches import AreaOptions
from fastdeploy_vl.inputs.processor import ImagePlan, Processor, rectangles, stored_options
from fastdeploy_vl.inputs.template import ChatTemplate, as_template_message
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.models.paddleocr_vl.config import VisionSettings


class PaddleOcrVlProcessor(Processor[AreaOptions]):
    placeholder = "<|IMAGE_PLACEHOLDER|>"
    marker = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>"

    def __init__(self, checkpoint: Checkpoint, vision: VisionSettings) -> None:
        tokenizer = Tokenizer(checkpoint)
        options = stored_options(checkpoint, AreaOptions, min_pixels=147384, max_pixels=2822400)
        super().__init__(
            checkpoint,
            tokenizer,
            options,
            stop_tokens=[tokenizer.roles.get("eos_token", "</s>")],
            grid_unit=vision.spatial_merge_size,
        )
        self._patching = vision.patching()
        self._table_side = vision.image_size // vision.patch_size
        self._template = ChatTemplate(checkpoint, tokenizer.roles)

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        """Renders every turn as a list of parts, since the template renders a plain string as nothing."""
        return [self._template.render([as_template_message(turn) for turn in turns], open_reply)]

    def plan(self, size: tuple[int, int], options: AreaOptions, image_count: int) -> ImagePlan:
        patching = self._patching
        grid = patching.token_grid(size, options)

        def inputs(image: Image.Image) -> dict[str, Array]:
            corners, weights = _bilinear(patching.places(grid), self._table_side)
            return patching.inputs(image, grid, options) | {"corners": corners, "corner_weights": weights}

        return ImagePlan(self.expansion(grid), inputs, patching.pixels(grid))

    def grids(self, rows: int) -> list[tuple[int, int]]:
        return rectangles(rows)

    def expansion(self, grid: tuple[int, int]) -> Expansion:
        columns, rows = grid
        positions = np.indices((1, rows, columns)).reshape(3, -1)  # Each token has a time, row and column.
        return replace(super().expansion(grid), positions=positions)


def _bilinear(places: Array, side: int) -> tuple[Array, Array]:
    """Stretches a side x side table of position embeddings over a grid, by bilinear interpolation.

    Returns, for each place of the grid, four rows of the table and their weights.
    """
    scale = (side / (places.max(axis=0) + 1)).astype(FLOAT32)
    source = np.maximum(scale * (places.astype(FLOAT32) + 0.5) - 0.5, 0)
    below = np.floor(source)
    above = np.minimum(below + 1, side - 1)
    indices = np.stack([below, above], axis=-1).astype(np.int32)  # [places, axis, 2]
    fraction = source - below
    weights = np.stack([1 - fraction, fraction], axis=-1)
    corners = indices[:, 0, :, None] * side + indices[:, 1, None, :]
    corner_weights = weights[:, 0, :, None] * weights[:, 1, None, :]
    return corners.reshape(-1, 4), corner_weights.reshape(-1, 4)
