"""Asks granite-docling for a whole page in DocTags, and SmolVLM for a transcription.

The processor stretches an image to whole square tiles. The sizes here are chosen with that in mind.
"""

import math
from dataclasses import dataclass, replace

from PIL import Image

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.elements import TABLE, Box, Element, Size, size_of
from fastdeploy_vl.models.recipe import (
    Answer,
    Choices,
    Crop,
    PageView,
    Question,
    Recipe,
    Region,
    paper_colour,
    scaled,
    within_limit,
)
from fastdeploy_vl.models.smolvlm.doctags import locations, read_doctags

_PAGE_PROMPT = "Convert this page to docling."
_TABLE_PROMPT = "Convert this table to OTSL."
_PLACE_PROMPT = "OCR the text in a specific location: "

_TILE = 512  # This is a tile's side in pixels.
_MAX_TILES_PER_SIDE = 4
# A PDF page with fewer pixels along its long side is rendered at the size the processor would stretch it to.
_SMALL_PAGE = 1200
_MAX_SQUEEZE = 0.08  # A scan's short side may lose this share of its length.
_CROP_MARGIN = 24  # A crop has at least this many pixels of paper on each side.
_ROUNDING_SLACK = 1e-6  # A length that exceeds whole tiles by only this share of one gets no further tile.

# These are heights of a line, in the pixels that the model sees.
_MIN_LINE = 21  # A crop gets enough tiles for this.
_BEST_LINE = 24  # granite-docling reads best at the scale of a whole page.
_LETTERING_LINE = 32  # This is for a few words on a picture.
_MIN_SMALL_PRINT = 19  # A page with smaller lines is never squeezed to save tiles.
_TRANSCRIBED_LINE = 40  # This is for SmolVLM.


@dataclass(frozen=True)
class DoclingRecipe(Recipe):
    """Reads pages and crops with granite-docling, which replies in DocTags."""

    name = "granite-docling"
    served_as = "docling"
    dpi = 144

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        if checkpoint.config["model_type"] != "idefics3":
            return False
        return '"<doctag>"' in read_text(checkpoint.folder / "tokenizer.json")

    @classmethod
    def from_choices(cls, choices: Choices) -> Recipe:
        return cls(choices.prompt or _PAGE_PROMPT, choices.options)

    @property
    def has_layout(self) -> bool:
        return True

    def questions(self, page: PageView, box: Box, small_print: float = 0) -> list[Question]:
        size = size_of(box)
        # At this scale the long side fills all its tiles.
        full_scale = _MAX_TILES_PER_SIDE * _TILE / max(size)
        if _can_drop_a_tile(size, small_print * full_scale) and not self.options:
            width, height = scaled(size, full_scale)
            size = width - width % _TILE, height - height % _TILE
        elif max(size) < _SMALL_PAGE:
            size = scaled(size, full_scale)
        else:
            size = within_limit(size)
        image = page.cut(box, size)
        return [Question(Region(box, size), image, self.prompt, self.options, special_tokens=True)]

    def crop_question(self, page: PageView, crop: Crop) -> Question:
        """Asks about a crop, in the middle of a canvas of whole tiles. Unpadded, it would be stretched."""
        width, height = _canvas_size(crop)
        scale = _scale_on_canvas(crop, (width, height))
        part = page.cut(crop.box, scaled(size_of(crop.box), scale))
        left = (width - part.width) // 2
        top = (height - part.height) // 2
        canvas = Image.new("RGB", (width, height), paper_colour(part))
        canvas.paste(part, (left, top))

        # The frame is the whole canvas, in the page's pixels.
        x = crop.box[0] - left / scale
        y = crop.box[1] - top / scale
        frame = round(x), round(y), round(x + width / scale), round(y + height / scale)

        if crop.lettering:
            # Asked for a layout, the model would say once more that this is a picture.
            place = left, top, left + part.width, top + part.height
            prompt = _PLACE_PROMPT + locations(place, canvas.size)
        elif crop.category == TABLE:
            prompt = _TABLE_PROMPT
        else:
            prompt = self.prompt
        options = {**self.options, "size": {"longest_edge": max(width, height)}, "do_image_splitting": True}
        region = Region(frame, canvas.size, crop.category)
        return Question(region, canvas, prompt, options, special_tokens=True, max_tokens=crop.max_tokens)

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        return read_doctags(answer, region.frame)


@dataclass(frozen=True)
class SmolVlmRecipe(Recipe):
    """Asks SmolVLM for a plain transcription."""

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.config["model_type"] == "idefics3")

    def crop_question(self, page: PageView, crop: Crop) -> Question:
        """Asks about a crop on only as many tiles as its lines need.

        Stretched to a page's tiles, a crop would take three times as long, and get more invented words.
        """
        question = super().crop_question(page, crop)
        if not crop.line_height:  # This is the page's first reading, for which no lines were measured.
            return question
        long_side = max(size_of(crop.box)) * _TRANSCRIBED_LINE / crop.line_height
        tiles = math.ceil(long_side / _TILE)
        defaults = {"size": {"longest_edge": tiles * _TILE}} if tiles < _MAX_TILES_PER_SIDE else {}
        return replace(question, options={**defaults, **self.options})


def _canvas_size(crop: Crop) -> Size:
    """Returns the size of the fewest tiles that hold a crop and its margins, and keep its lines legible."""
    size = size_of(crop.box)
    legible_scale = _MIN_LINE / crop.line_height
    max_scale = (_MAX_TILES_PER_SIDE * _TILE - 2 * _CROP_MARGIN) / max(size)
    scale = min(legible_scale, max_scale)

    def tiles_along(side: int) -> int:
        pixels = side * scale + 2 * _CROP_MARGIN
        return math.ceil(pixels / _TILE - _ROUNDING_SLACK)

    # The model takes a lone tile for a thumbnail, and invents most of its text.
    min_columns = 2
    min_rows = 2 if crop.last else 1
    width, height = size
    return _TILE * max(tiles_along(width), min_columns), _TILE * max(tiles_along(height), min_rows)


def _scale_on_canvas(crop: Crop, canvas_size: Size) -> float:
    """Returns the scale that gives a crop's lines their best height, or the largest at which it fits."""
    width, height = size_of(crop.box)
    canvas_width, canvas_height = canvas_size
    best_line = _LETTERING_LINE if crop.lettering else _BEST_LINE
    return min(
        best_line / crop.line_height,
        (canvas_width - 2 * _CROP_MARGIN) / width,
        (canvas_height - 2 * _CROP_MARGIN) / height,
    )


def _can_drop_a_tile(size: Size, small_print: float) -> bool:
    """Tells whether a scan may be squeezed a little, so that its short side needs a tile fewer.

    The processor rounds that side up, which stretches a Letter page from 3.09 tiles to 4. The long side
    must keep all its tiles however large the print is: with fewer, the model drops whole paragraphs.
    `small_print` is the height of the page's small lines, in the pixels that the model sees.
    """
    tiles = _MAX_TILES_PER_SIDE * min(size) / max(size)
    squeeze = 1 - math.floor(tiles) / tiles
    return 0 < squeeze <= _MAX_SQUEEZE and small_print >= _MIN_SMALL_PRINT
