"""Writes DeepSeek-VL2's chat format, and cuts images up by its dynamic tiling.

The model sees an image twice. The global view is the whole image on one tile. The local view is the image
on a canvas of several tiles, whose shape is chosen from `candidate_resolutions`. Each row of a view's
features ends with a newline, and a separator stands between the views:

    g g newline                     l l l l newline
    g g newline      separator      l l l l newline
"""

from collections.abc import Sequence

import numpy as np
from einops import rearrange
from PIL import Image
from pydantic import Field, PositiveInt

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.inputs.messages import Turn, refuse_late_system
from fastdeploy_vl.inputs.pixels import Deviations, Means, letterbox, scaling, tiles_of
from fastdeploy_vl.inputs.processor import ImagePlan, Options, Processor, stored_options
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.models.deepseek_vl2.config import Settings

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
PAD = "<｜▁pad▁｜>"
GROUNDING_TOKENS = ("<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|grounding|>")
_MAX_TILED_IMAGES = 2  # In a prompt with more images, each local view is a single tile.
_MAX_TILES = 1024  # A candidate resolution may not have more.

# The encoder gathers an image's tokens from a table, which has these rows.
NEWLINE_ROW = 0
SEPARATOR_ROW = 1
FIRST_FEATURE_ROW = 2  # The features of the global view start here, and those of each tile follow.


class TilingOptions(Options):
    """Holds DeepSeek-VL2's `mm_processor_kwargs`."""

    candidate_resolutions: list[tuple[PositiveInt, PositiveInt]] = Field(min_length=1, max_length=1024)
    image_mean: Means = (0.5, 0.5, 0.5)
    image_std: Deviations = (0.5, 0.5, 0.5)
    normalize: bool = True


class DeepseekVl2Processor(Processor[TilingOptions]):
    """Turns messages into the prompt's text, and an image's size into its tokens and tiles."""

    placeholder = marker = "<image>"
    many_images = _MAX_TILED_IMAGES + 1

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        # The authors' processor appends whichever of these a tokenizer lacks, in this order.
        added_tokens = [PAD, self.placeholder, *GROUNDING_TOKENS, "<|User|>", "<|Assistant|>"]
        tokenizer = Tokenizer(checkpoint, added_tokens)
        options = stored_options(
            checkpoint, TilingOptions, candidate_resolutions=settings.candidate_resolutions
        )
        self.eos = tokenizer.roles.get("eos_token", EOS)
        bos = tokenizer.roles.get("bos_token", BOS)
        super().__init__(
            checkpoint,
            tokenizer,
            options,
            stop_tokens=[self.eos],
            bos_token=bos,
            markers_kept=GROUNDING_TOKENS,
        )
        tower = settings.vision_config.tower()
        self.tile = tower.image_size  # This is a tile's side in pixels.
        self._grid = settings.projector_config.output_grid(tower.grid)  # This is its side in tokens.
        self._global_first = settings.global_view_pos == "head"

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        """Returns a piece for each turn. A last assistant turn is continued, as in the authors' code."""
        refuse_late_system(turns)
        pieces = []
        for index, turn in enumerate(turns):
            text = turn.text(self.marker, after_attached="\n").strip()
            is_last = index == len(turns) - 1
            if turn.role == "user":
                text = f"<|User|>: {text}\n\n"
                if open_reply or not is_last:
                    text += "<|Assistant|>:"
            elif turn.role == "assistant":
                is_continued = is_last and open_reply
                if not is_continued:
                    text += self.eos
            pieces.append(text)
        return pieces

    def tile_counts(self, size: tuple[int, int], options: TilingOptions, image_count: int) -> tuple[int, int]:
        """Returns the columns and rows of tiles in an image's local view.

        `image_count` is the number of images in the whole prompt.
        """
        _check_candidates(options.candidate_resolutions, self.tile)
        if image_count > _MAX_TILED_IMAGES:
            return 1, 1
        width, height = _best_canvas(size, options.candidate_resolutions)
        return width // self.tile, height // self.tile

    def plan(self, size: tuple[int, int], options: TilingOptions, image_count: int) -> ImagePlan:
        tile = self.tile
        columns, rows = self.tile_counts(size, options, image_count)
        width, height = columns * tile, rows * tile
        order = self._row_order(columns, rows)

        # A local view of a single tile is the global view again, so its pixels are held only once.
        canvases = [(tile, tile)]
        if columns * rows > 1:
            canvases.append((width, height))

        def inputs(image: Image.Image) -> dict[str, Array]:
            views = [tiles_of(letterbox(image, canvas, options.image_mean), tile) for canvas in canvases]
            factors = scaling(options.image_mean, options.image_std) if options.normalize else scaling(0, 1)
            return {"pixels": np.concatenate(views), "scaling": factors, "order": order}

        expansion = self.expansion((len(order), 1))
        return ImagePlan(expansion, inputs, pixels=width * height)

    def _row_order(self, columns: int, rows: int) -> Array:
        """Returns the row in the encoder's table for each of the image's tokens."""
        grid = self._grid
        tokens_per_tile = grid * grid
        global_view = FIRST_FEATURE_ROW + np.arange(tokens_per_tile).reshape(grid, grid)
        if columns * rows == 1:
            local_view: Array = global_view
        else:
            # The table holds the features tile after tile, and the model reads them across the whole canvas.
            first_local_row = FIRST_FEATURE_ROW + tokens_per_tile
            by_tile = first_local_row + np.arange(rows * columns * tokens_per_tile)
            local_view = rearrange(
                by_tile, "(rows columns h w) -> (rows h) (columns w)", rows=rows, h=grid, w=grid
            )

        if self._global_first:
            first, second = global_view, local_view
        else:
            first, second = local_view, global_view
        order = np.concatenate([_with_newlines(first), [SEPARATOR_ROW], _with_newlines(second)])
        return order.astype(np.int32)


def _with_newlines(view: Array) -> Array:
    """Ends each row of a view with a newline, and flattens the view."""
    return np.pad(view, ((0, 0), (0, 1)), constant_values=NEWLINE_ROW).ravel()


def _check_candidates(candidates: Sequence[tuple[int, int]], tile: int) -> None:
    """Rejects a candidate resolution that is not made of whole tiles, or has too many."""
    for width, height in candidates:
        if width % tile or height % tile or width * height > _MAX_TILES * tile * tile:
            raise InputError(
                f"candidate_resolutions: {brief((width, height))} must be "
                f"at most {_MAX_TILES} whole tiles of {tile} pixels"
            )


def _best_canvas(size: tuple[int, int], candidates: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Returns the candidate that keeps the most pixels. Ties go to the smallest, and then to the first."""
    width, height = size

    def score(canvas: tuple[int, int]) -> tuple[int, int]:
        canvas_width, canvas_height = canvas
        scale = min(canvas_width / width, canvas_height / height)
        scaled_pixels = int(width * scale) * int(height * scale)
        kept_pixels = min(scaled_pixels, width * height)  # Enlarging an image adds no detail.
        canvas_pixels = canvas_width * canvas_height
        return kept_pixels, -canvas_pixels

    return max(candidates, key=score)
