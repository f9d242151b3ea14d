"""Writes the prompt of Idefics3 (SmolVLM, granite-docling), and splits its images into tiles."""

import math
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image
from pydantic import Field

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.inputs.embedding import Expansion
from fastdeploy_vl.inputs.messages import Turn
from fastdeploy_vl.inputs.pixels import ScalingOptions
from fastdeploy_vl.inputs.processor import ImagePlan, Options, Processor, rectangles, stored_options
from fastdeploy_vl.inputs.template import ChatTemplate, as_template_message
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.models.smolvlm.config import Settings

_FENCE = "<fake_token_around_image>"
_TURN_END = "<end_of_utterance>"  # Not all checkpoints of SmolVLM and Idefics3 call it their eos_token.
# These special tokens are part of an answer.
_DOCTAG = re.compile(r"<(?!image|fake_token|row_|end_of)/?[a-z_0-9]+>?")
_MAX_EDGE = 4096  # A resized image's longest side has at most this many pixels.
_MAX_TILES = 1024


class Edge(Options):
    longest_edge: int = Field(gt=0, le=1 << 20)


class SplittingOptions(ScalingOptions):
    resample: Image.Resampling = Image.Resampling.LANCZOS
    do_resize: bool = True
    size: Edge = Edge(longest_edge=4 * 364)
    do_image_splitting: bool = True
    max_image_size: Edge


class SmolVlmProcessor(Processor[SplittingOptions]):
    placeholder = marker = "<image>"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        tokenizer = Tokenizer(checkpoint)
        self._tile = settings.vision_config.image_size
        self._tokens_per_tile = settings.tokens_per_tile
        options = stored_options(checkpoint, SplittingOptions, max_image_size={"longest_edge": self._tile})
        added_tokens = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
        stop_tokens = list(added_tokens & {_TURN_END, tokenizer.roles.get("eos_token")})
        doctags = []
        if "<doctag>" in added_tokens:
            doctags = [token for token in added_tokens if _DOCTAG.fullmatch(token)]
        super().__init__(
            checkpoint, tokenizer, options, stop_tokens=stop_tokens, markers_kept=doctags, grid_unit=1
        )
        self._template = ChatTemplate(checkpoint, tokenizer.roles)

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        return [self._template.render([as_template_message(turn) for turn in turns], open_reply)]

    def plan(self, size: tuple[int, int], options: SplittingOptions, image_count: int) -> ImagePlan:
        tile = self._tile
        if options.max_image_size.longest_edge != tile:
            raise InputError(
                f"max_image_size must be the tower's tile, {{'longest_edge': {tile}}}; change `size` instead"
            )
        resized = _fit_longest_edge(size, options.size.longest_edge) if options.do_resize else size
        columns, rows = _tile_grid(resized, tile) if options.do_image_splitting else (1, 1)
        tile_count = columns * rows
        if tile_count > _MAX_TILES:
            raise InputError(
                f"the image is too large: it makes {tile_count} tiles, and the limit is {_MAX_TILES}"
            )
        adds_global_view = tile_count > 1
        view_count = tile_count + 1 if adds_global_view else tile_count

        def inputs(image: Image.Image) -> dict[str, Array]:
            image = image.resize(resized, options.resample)
            image = image.resize((columns * tile, rows * tile), options.resample)
            # The tiles are copied one by one, since a page's arrays would take several times its memory.
            pixels = np.empty((view_count, tile, tile, 3), np.uint8)
            for index, (row, column) in enumerate(np.ndindex(rows, columns)):
                box = column * tile, row * tile, (column + 1) * tile, (row + 1) * tile
                pixels[index] = np.asarray(image.crop(box))
            if adds_global_view:
                pixels[-1] = np.asarray(image.resize((tile, tile), options.resample))
            return {"pixels": pixels, "scaling": options.scaling()}

        return ImagePlan(self.expansion((columns, rows)), inputs, pixels=tile_count * tile**2)

    def grids(self, rows: int) -> list[tuple[int, int]]:
        """Returns the grids of tiles that give this many rows of features."""
        views, remainder = divmod(rows, self._tokens_per_tile)
        # A global view follows the tiles, unless there is only one. So no image has two views.
        if remainder or views == 2 or views > _MAX_TILES + 1:
            return []
        return rectangles(max(views - 1, 1))

    def expansion(self, grid: tuple[int, int]) -> Expansion:
        """Returns an image's tokens: a line for each row of tiles, and then the global view."""
        columns, rows = grid
        features = self.placeholder * self._tokens_per_tile
        text = ""
        if grid != (1, 1):
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    text += f"{_FENCE}<row_{row}_col_{column}>{features}"
                text += "\n"
            text += "\n"
        text += f"{_FENCE}<global-img>{features}{_FENCE}"
        ids = self.tokenizer.encode(text)
        feature_rows = np.flatnonzero(np.equal(ids, self.placeholder_id))
        return Expansion(ids, feature_rows, None)


def _short_side(size: tuple[int, int], long_side: int) -> int:
    """Returns the short side that keeps the aspect ratio with a new long side."""
    # The operations are in transformers' order, so that they round alike.
    width, height = size
    ratio = width / height
    return int(long_side / ratio if ratio >= 1 else long_side * ratio)


def _oriented_like(size: tuple[int, int], long_side: int, short_side: int) -> tuple[int, int]:
    """Returns two sides as (width, height), in the orientation of `size`. The short one is at least 1."""
    width, height = size
    short_side = max(short_side, 1)
    return (long_side, short_side) if width >= height else (short_side, long_side)


def _fit_longest_edge(size: tuple[int, int], longest_edge: int) -> tuple[int, int]:
    """Scales a size to this longest edge and an even short side, and then down to `_MAX_EDGE` if need be."""
    short_side = _short_side(size, longest_edge)
    short_side += short_side % 2
    size = _oriented_like(size, longest_edge, short_side)
    if max(size) <= _MAX_EDGE:
        return size
    return _oriented_like(size, _MAX_EDGE, _short_side(size, _MAX_EDGE))


def _tile_grid(size: tuple[int, int], tile: int) -> tuple[int, int]:
    """Returns the columns and rows of tiles. The long side is rounded up first, and the short one follows."""
    long_tiles = math.ceil(max(size) / tile)
    short_tiles = math.ceil(_short_side(size, long_tiles * tile) / tile)
    return _oriented_like(size, long_tiles, short_tiles)
