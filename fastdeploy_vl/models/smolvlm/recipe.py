"""granite-docling reads a whole page into DocTags, and SmolVLM transcribes it."""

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

_PAGE_PROMPT, _TABLE_PROMPT = "Convert this page to docling.", "Convert this table to OTSL."
_PLACE_PROMPT = "OCR the text in a specific location: "
_TILE, _MAX_TILES = 512, 4  # along a side
_SMALL_PAGE = 1200  # below this side a PDF is rendered at the size that the processor would stretch it to
# Heights of a line, in the pixels that the model sees. It reads best at the scale of a whole page.
_MIN_LINE, _BEST_LINE, _LETTERING_LINE = 21, 24, 32
_MIN_SMALL_PRINT = 19  # A page with lower lines needs all the width that it can get.
_MAX_SQUEEZE = 0.08  # A scan's short side may lose this share of its length.
_TRANSCRIBED_LINE = 40  # SmolVLM's
_CROP_MARGIN = 24


@dataclass(frozen=True)
class DoclingRecipe(Recipe):
    name = "granite-docling"
    served_as = "docling"
    dpi = 144

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.config["model_type"] == "idefics3" and '"<doctag>"' in read_text(
            checkpoint.folder / "tokenizer.json"
        )

    @classmethod
    def chosen(cls, choices: Choices) -> Recipe:
        return cls(choices.prompt or _PAGE_PROMPT, choices.options)

    @property
    def has_layout(self) -> bool:
        return True

    def questions(self, page: PageView, box: Box, small_print: float = 0) -> list[Question]:
        size = size_of(box)
        to_tiles = _MAX_TILES * _TILE / max(size)
        if _spares_a_strip(size, small_print * to_tiles) and not self.options:
            width, height = scaled(size, to_tiles)
            size = width - width % _TILE, height - height % _TILE
        elif max(size) < _SMALL_PAGE:
            size = scaled(size, to_tiles)
        else:
            size = within_limit(size)
        image = page.cut(box, size)
        return [Question(Region(box, size), image, self.prompt, self.options, special_tokens=True)]

    def second_question(self, page: PageView, crop: Crop) -> Question:
        """On the fewest tiles that keep its lines legible. Padded, or the processor would stretch it."""
        box, size = crop.box, size_of(crop.box)
        least = min(_MIN_LINE / crop.line_height, (_MAX_TILES * _TILE - 2 * _CROP_MARGIN) / max(size))
        across, down = (math.ceil((side * least + 2 * _CROP_MARGIN) / _TILE - 1e-6) for side in size)
        # The model takes a lone tile for a thumbnail, and invents most of its text.
        width, height = _TILE * max(across, 2), _TILE * max(down, 1 + crop.last)
        room = (width - 2 * _CROP_MARGIN) / size[0], (height - 2 * _CROP_MARGIN) / size[1]
        scale = min((_LETTERING_LINE if crop.lettering else _BEST_LINE) / crop.line_height, *room)
        part = page.cut(box, scaled(size, scale))
        left, top = (width - part.width) // 2, (height - part.height) // 2
        canvas = Image.new("RGB", (width, height), paper_colour(part))
        canvas.paste(part, (left, top))
        x, y = box[0] - left / scale, box[1] - top / scale
        frame = round(x), round(y), round(x + width / scale), round(y + height / scale)
        prompt = _TABLE_PROMPT if crop.category == TABLE else self.prompt
        if crop.lettering:  # asked for a layout, it would say once more that this is a picture
            prompt = _PLACE_PROMPT + locations((left, top, left + part.width, top + part.height), canvas.size)
        options = {**self.options, "size": {"longest_edge": max(width, height)}, "do_image_splitting": True}
        region = Region(frame, canvas.size, crop.category)
        return Question(region, canvas, prompt, options, special_tokens=True, max_tokens=crop.max_tokens)

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        return read_doctags(answer, region.frame)


@dataclass(frozen=True)
class SmolVlmRecipe(Recipe):
    """A plain transcription."""

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.config["model_type"] == "idefics3")

    def second_question(self, page: PageView, crop: Crop) -> Question:
        """Stretched to a page's tiles, a crop would take three times as long, and get more invented words."""
        question = super().second_question(page, crop)
        if not crop.line_height:  # a first reading
            return question
        tiles = math.ceil(max(size_of(crop.box)) * _TRANSCRIBED_LINE / crop.line_height / _TILE)
        size = {"size": {"longest_edge": tiles * _TILE}} if tiles < _MAX_TILES else {}
        return replace(question, options={**size, **self.options})


def _spares_a_strip(size: Size, small_print: float) -> bool:
    """Tells whether a scan may be squeezed a little, so that its short side needs a tile fewer.

    The processor rounds that side up, which stretches a Letter page from 3.09 tiles to 4. The long side
    must keep all its tiles however large the print is: with fewer, the model drops whole paragraphs.
    """
    tiles = _MAX_TILES * min(size) / max(size)
    squeeze = 1 - math.floor(tiles) / tiles
    return 0 < squeeze <= _MAX_SQUEEZE and small_print >= _MIN_SMALL_PRINT
