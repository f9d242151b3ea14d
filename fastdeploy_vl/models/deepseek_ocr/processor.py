"""DeepSeek-OCR's prompt format, and the order in which an image's features enter a prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from einops import rearrange
from PIL import Image

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.inputs.messages import ImagePlace, Turn, refuse_late_system
from fastdeploy_vl.inputs.pixels import scaling, tiles_of
from fastdeploy_vl.inputs.processor import ImagePlan, Processor, stored_options
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.models.deepseek_ocr.config import PIXELS_PER_TOKEN
from fastdeploy_vl.models.deepseek_ocr.views import QueryViewOptions, ViewOptions, global_view, tile_grid
from fastdeploy_vl.models.deepseek_vl2.processor import BOS, EOS, GROUNDING_TOKENS, PAD

# These are special tokens, but a table means nothing without them.
_TABLE_TOKENS = ("<td>", "</td>", "<tr>", "</tr>")

# The encoder's table of rows has these two, then the global view's features, and then the tiles'.
_NEWLINE_ROW = 0
_SEPARATOR_ROW = 1
_FIRST_FEATURE_ROW = 2


class DeepseekOcrProcessor(Processor[ViewOptions]):
    """An image's tokens are its tiles, its global view and a separator, whatever `global_view_pos` says."""

    placeholder = marker = "<image>"
    options_type: ClassVar[type[ViewOptions]] = ViewOptions

    def __init__(self, checkpoint: Checkpoint) -> None:
        kept = (*GROUNDING_TOKENS, *_TABLE_TOKENS)
        tokenizer = Tokenizer(checkpoint, [PAD, self.placeholder, *kept])
        super().__init__(
            checkpoint,
            tokenizer,
            stored_options(checkpoint, self.options_type),
            stop_tokens=[tokenizer.roles.get("eos_token", EOS)],
            bos_token=tokenizer.roles.get("bos_token", BOS),
            markers_kept=kept,
        )

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        """The model knows no roles, so the messages are stripped and joined, as in the authors' code."""
        refuse_late_system(turns)
        texts = [_with_images_first(turn).text(self.marker, after_attached="\n") for turn in turns]
        return ["".join(text.strip() for text in texts)]

    def plan(self, size: tuple[int, int], options: ViewOptions, image_count: int) -> ImagePlan:
        grid = tile_grid(size, options)
        columns, rows = grid or (0, 0)
        canvas = columns * options.image_size, rows * options.image_size
        order = self._row_order(grid, options)
        factors = scaling(options.image_mean, options.image_std) if options.normalize else scaling(0, 1)

        def inputs(image: Image.Image) -> dict[str, Array]:
            pixels = np.asarray(global_view(image, options))[None]
            arrays = {"pixels": pixels, "scaling": factors, "order": order}
            if grid:
                stretched = image.resize(canvas, Image.Resampling.BICUBIC)
                arrays["tiles"] = tiles_of(stretched, options.image_size)
            return arrays

        pixels = max(canvas[0] * canvas[1], options.view_size**2)
        return ImagePlan(self.expansion((len(order), 1)), inputs, pixels)

    def graph_inputs(self, image: Image.Image, options: ViewOptions) -> dict[str, Array]:
        """A graph has the checkpoint's sizes, and with `crop_mode` it takes at least one tile."""
        own = self.options
        inputs = super().graph_inputs(image, options)
        has_other_tiles = "tiles" in inputs and not (own.crop_mode and options.image_size == own.image_size)
        if options.view_size != own.view_size or has_other_tiles:
            raise InputError(
                f"an exported encoder has the checkpoint's base_size ({own.base_size}), image_size "
                f"({own.image_size}) and crop_mode ({own.crop_mode}): for others, set them in the "
                "checkpoint's processor_config.json, and export it again"
            )
        if own.crop_mode and "tiles" not in inputs:
            # `order` names none of this tile's rows.
            inputs["tiles"] = np.zeros((1, own.image_size, own.image_size, 3), np.uint8)
        return inputs

    def _row_order(self, grid: tuple[int, int] | None, options: ViewOptions) -> Array:
        """Returns, for each of the image's tokens, its row in the encoder's table."""
        view_side = options.view_size // PIXELS_PER_TOKEN
        view = _FIRST_FEATURE_ROW + np.arange(view_side**2).reshape(1, 1, view_side, view_side)
        parts = [self._lay_out(view), np.array([_SEPARATOR_ROW])]
        if grid:
            columns, rows = grid
            tile_side = options.image_size // PIXELS_PER_TOKEN
            tiles = view.max() + 1 + np.arange(rows * columns * tile_side**2)
            parts.insert(0, self._lay_out(tiles.reshape(rows, columns, tile_side, tile_side)))
        return np.concatenate(parts).astype(np.int32)

    def _lay_out(self, tiles: Array) -> Array:
        """Stitches [rows, columns, side, side] to one map, and ends each of its lines with a newline."""
        stitched = rearrange(tiles, "rows columns h w -> (rows h) (columns w)")
        return np.pad(stitched, ((0, 0), (0, 1)), constant_values=_NEWLINE_ROW).ravel()


class DeepseekOcr2Processor(DeepseekOcrProcessor):
    options_type = QueryViewOptions

    def _lay_out(self, tiles: Array) -> Array:
        """Queries have no places in a map, so the tiles follow one another whole, without newlines."""
        return tiles.ravel()


def _with_images_first(turn: Turn) -> Turn:
    """The model was trained with the image before the question, and vLLM puts it there too."""
    attached = [part for part in turn.parts if part is ImagePlace.ATTACHED]
    others = [part for part in turn.parts if part is not ImagePlace.ATTACHED]
    return replace(turn, parts=(*attached, *others))
