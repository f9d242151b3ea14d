"""DeepSeek-VL2's chat format and dynamic tiling."""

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
_MAX_TILED_IMAGES = 2
_MAX_TILES = 1024

# The encoder's table of rows starts with these two; the tiles' features follow.
NEWLINE_ROW, SEPARATOR_ROW, FIRST_FEATURE_ROW = 0, 1, 2


class TilingOptions(Options):
    candidate_resolutions: list[tuple[PositiveInt, PositiveInt]] = Field(min_length=1, max_length=1024)
    image_mean: Means = (0.5, 0.5, 0.5)
    image_std: Deviations = (0.5, 0.5, 0.5)
    normalize: bool = True


class DeepseekVl2Processor(Processor[TilingOptions]):
    placeholder = marker = "<image>"
    many_images = _MAX_TILED_IMAGES + 1

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        # The authors' processor appends whichever of these a tokenizer lacks, in this order.
        tokenizer = Tokenizer(
            checkpoint, [PAD, self.placeholder, *GROUNDING_TOKENS, "<|User|>", "<|Assistant|>"]
        )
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
        self.tile, self._grid = tower.image_size, settings.projector_config.output_grid(tower.grid)
        self._global_first = settings.global_view_pos == "head"

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        """A last turn of the assistant's is continued, as in the authors' code."""
        refuse_late_system(turns)
        pieces = []
        for index, turn in enumerate(turns):
            text = turn.text(self.marker, after_attached="\n").strip()
            is_last = index == len(turns) - 1
            if turn.role == "user":
                text = f"<|User|>: {text}\n\n" + "<|Assistant|>:" * (open_reply or not is_last)
            elif turn.role == "assistant" and not (is_last and open_reply):
                text += self.eos
            pieces.append(text)
        return pieces

    def tile_counts(self, size: tuple[int, int], options: TilingOptions, image_count: int) -> tuple[int, int]:
        """Across and down, besides the global view."""
        tile = self.tile
        for width, height in options.candidate_resolutions:
            if width % tile or height % tile or width * height > _MAX_TILES * tile * tile:
                raise InputError(
                    f"candidate_resolutions: {brief((width, height))} must be "
                    f"at most {_MAX_TILES} whole tiles of {tile} pixels"
                )
        tiled = image_count <= _MAX_TILED_IMAGES
        width, height = _best_canvas(size, options.candidate_resolutions) if tiled else (tile, tile)
        return width // tile, height // tile

    def plan(self, size: tuple[int, int], options: TilingOptions, image_count: int) -> ImagePlan:
        tile, (columns, rows) = self.tile, self.tile_counts(size, options, image_count)
        canvas, order = (columns * tile, rows * tile), self._row_order(columns, rows)

        def inputs(image: Image.Image) -> dict[str, Array]:
            canvases = dict.fromkeys([(tile, tile), canvas])  # a single tile is the global view again
            views = [tiles_of(letterbox(image, view, options.image_mean), tile) for view in canvases]
            factors = scaling(options.image_mean, options.image_std) if options.normalize else scaling(0, 1)
            return {"pixels": np.concatenate(views), "scaling": factors, "order": order}

        return ImagePlan(self.expansion((len(order), 1)), inputs, pixels=canvas[0] * canvas[1])

    def _row_order(self, columns: int, rows: int) -> Array:
        """For each of the image's tokens, its row in the encoder's table."""
        grid = self._grid
        overview = FIRST_FEATURE_ROW + np.arange(grid * grid).reshape(grid, grid)
        stitched = overview
        if columns * rows > 1:
            features = overview.max() + 1 + np.arange(rows * columns * grid * grid)
            stitched = rearrange(
                features, "(rows columns h w) -> (rows h) (columns w)", rows=rows, h=grid, w=grid
            )
        views = [
            np.pad(view, ((0, 0), (0, 1)), constant_values=NEWLINE_ROW).ravel()
            for view in (overview, stitched)
        ]
        first, second = views if self._global_first else reversed(views)
        return np.concatenate([first, [SEPARATOR_ROW], second]).astype(np.int32)


def _best_canvas(size: tuple[int, int], candidates: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The first candidate that keeps the most of the image's pixels and, among those, is smallest."""
    width, height = size

    def merit(canvas: tuple[int, int]) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        return min(int(width * scale) * int(height * scale), width * height), -canvas[0] * canvas[1]

    return max(candidates, key=merit)
