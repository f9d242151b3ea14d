"""The prompt of Idefics3 (SmolVLM, granite-docling) and its splitting of images into tiles."""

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
from fastdeploy_vl.inputs.template import ChatTemplate, with_parts
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.models.smolvlm.config import Settings

_FENCE = "<fake_token_around_image>"
_TURN_END = "<end_of_utterance>"  # of SmolVLM and Idefics3, not all of which call it their eos_token
_DOCTAG = re.compile(r"<(?!image|fake_token|row_|end_of)/?[a-z_0-9]+>?")  # they are part of an answer
_MAX_EDGE = 4096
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
        self._tile, self._tokens_per_tile = settings.vision_config.image_size, settings.tokens_per_tile
        options = stored_options(checkpoint, SplittingOptions, max_image_size={"longest_edge": self._tile})
        vocabulary = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
        stops = vocabulary & {_TURN_END, tokenizer.roles.get("eos_token")}
        tags = filter(_DOCTAG.fullmatch, vocabulary) if "<doctag>" in vocabulary else ()
        super().__init__(
            checkpoint, tokenizer, options, stop_tokens=list(stops), markers_kept=list(tags), grid_unit=1
        )
        self._template = ChatTemplate(checkpoint, tokenizer.roles)

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        return [self._template.render([with_parts(turn) for turn in turns], open_reply)]

    def plan(self, size: tuple[int, int], options: SplittingOptions, image_count: int) -> ImagePlan:
        tile = self._tile
        if options.max_image_size.longest_edge != tile:
            raise InputError(
                f"max_image_size must be the tower's tile, {{'longest_edge': {tile}}}; change `size` instead"
            )
        resized = _fit_longest_edge(size, options.size.longest_edge) if options.do_resize else size
        columns, rows = _tile_grid(resized, tile) if options.do_image_splitting else (1, 1)
        if columns * rows > _MAX_TILES:
            raise InputError(
                f"the image is too large: it makes {columns * rows} tiles, and the limit is {_MAX_TILES}"
            )
        split = columns * rows > 1

        def inputs(image: Image.Image) -> dict[str, Array]:
            image = image.resize(resized, options.resample)
            image = image.resize((columns * tile, rows * tile), options.resample)
            # The tiles are copied one by one, since a page's arrays would take several times its memory.
            pixels = np.empty((columns * rows + split, tile, tile, 3), np.uint8)
            for index, (row, column) in enumerate(np.ndindex(rows, columns)):
                box = column * tile, row * tile, (column + 1) * tile, (row + 1) * tile
                pixels[index] = np.asarray(image.crop(box))
            if split:
                pixels[-1] = np.asarray(image.resize((tile, tile), options.resample))
            return {"pixels": pixels, "scaling": options.scaling()}

        return ImagePlan(self.expansion((columns, rows)), inputs, columns * rows * tile**2)

    def grids(self, rows: int) -> list[tuple[int, int]]:
        """Of tiles. A global view follows them, unless there is only one."""
        tiles, rest = divmod(rows, self._tokens_per_tile)
        return [] if rest or tiles == 2 or tiles > _MAX_TILES + 1 else rectangles(max(tiles - 1, 1))

    def expansion(self, grid: tuple[int, int]) -> Expansion:
        (columns, rows), split = grid, grid != (1, 1)
        features = self.placeholder * self._tokens_per_tile
        lines = [
            "".join(f"{_FENCE}<row_{r + 1}_col_{c + 1}>{features}" for c in range(columns))
            for r in range(rows)
        ]
        text = ("\n".join(lines) + "\n\n" if split else "") + f"{_FENCE}<global-img>{features}{_FENCE}"
        ids = self.tokenizer.encode(text)
        return Expansion(ids, np.flatnonzero(np.equal(ids, self.placeholder_id)), None)


def _other_side(size: tuple[int, int], longest: int) -> int:
    """The short side for a new longest one. The operations are in transformers' order, for its rounding."""
    ratio = size[0] / size[1]
    return int(longest / ratio if ratio >= 1 else longest * ratio)


def _oriented(like: tuple[int, int], longest: int, other: int) -> tuple[int, int]:
    return (longest, max(other, 1)) if like[0] >= like[1] else (max(other, 1), longest)


def _fit_longest_edge(size: tuple[int, int], longest: int) -> tuple[int, int]:
    other = _other_side(size, longest)
    size = _oriented(size, longest, other + other % 2)
    return _oriented(size, _MAX_EDGE, _other_side(size, _MAX_EDGE)) if max(size) > _MAX_EDGE else size


def _tile_grid(size: tuple[int, int], tile: int) -> tuple[int, int]:
    tiles = math.ceil(max(size) / tile)
    return _oriented(size, tiles, math.ceil(_other_side(size, tiles * tile) / tile))
