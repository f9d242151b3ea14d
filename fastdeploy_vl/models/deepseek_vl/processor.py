"""Writes DeepSeek-VL's chat format, and pads images to squares, as the authors do or as transformers does."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.validation import parse
from fastdeploy_vl.inputs.messages import Turn, refuse_late_system
from fastdeploy_vl.inputs.pixels import CLIP_MEAN, CLIP_STD, Deviations, Means, ScalingOptions
from fastdeploy_vl.inputs.processor import ImagePlan, Processor, stored_options
from fastdeploy_vl.inputs.template import ChatTemplate, as_template_message
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.models.deepseek_vl.config import Settings, TowerSettings
from fastdeploy_vl.models.deepseek_vl.towers import Towers

SYSTEM_PROMPT = (
    "You are a helpful language and vision assistant. You are able to understand the visual content "
    "that the user provides, and assist the user with a variety of tasks using natural language."
)
_BOS = "<｜begin▁of▁sentence｜>"
_EOS = "<｜end▁of▁sentence｜>"


class SquareOptions(ScalingOptions):
    image_mean: Means = CLIP_MEAN  # This is also the colour of the padding.
    image_std: Deviations = CLIP_STD
    min_size: int = Field(default=14, gt=0, le=4096)  # A thinner image is stretched to this many pixels.


class HighResOptions(SquareOptions):
    """Holds transformers' options for two towers. Those without `high_res` are for SigLIP's copy."""

    high_res_resample: Image.Resampling = Image.Resampling.BICUBIC
    high_res_image_mean: Means = CLIP_MEAN
    high_res_image_std: Deviations = CLIP_STD

    def high_res(self) -> SquareOptions:
        """Returns the options for SAM's square."""
        for_sam = {
            "resample": self.high_res_resample,
            "image_mean": self.high_res_image_mean,
            "image_std": self.high_res_image_std,
        }
        return self.model_copy(update=for_sam)


class _PromptSettings(BaseModel):
    """Lists the only values in processor_config.json that are supported."""

    image_tag: Literal["<image_placeholder>"] = "<image_placeholder>"
    sft_format: Literal["deepseek"] = "deepseek"
    add_special_token: Literal[False] = False


class _SquareProcessor(Processor[SquareOptions]):
    """Every image becomes one square, and takes the same number of tokens."""

    placeholder = marker = "<image_placeholder>"

    def __init__(self, checkpoint: Checkpoint, schema: type[SquareOptions], grid: int) -> None:
        tokenizer = Tokenizer(checkpoint, [self.placeholder])
        # The config implies Llama's end token, which is an ordinary one in this vocabulary.
        self.eos = tokenizer.roles.get("eos_token", _EOS)
        bos = tokenizer.roles.get("bos_token", _BOS)
        options = stored_options(checkpoint, schema)
        super().__init__(checkpoint, tokenizer, options, stop_tokens=[self.eos], bos_token=bos)
        self.tokens_per_image = grid * grid


class DeepseekVlProcessor(_SquareProcessor):
    """Makes prompts and pixels as the authors' code does."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        name = "processor_config.json"
        parse(_PromptSettings, checkpoint.json(name), str(checkpoint.folder / name), CheckpointError)
        self._siglip = settings.siglip
        self._sam = settings.sam
        self.image_size = (self._sam or self._siglip).image_size
        super().__init__(checkpoint, SquareOptions, self._siglip.grid)

    def transcript(self, system: str, turns: Iterable[tuple[str, str]]) -> str:
        """Writes turns of ("User" or "Assistant", text) in the authors' format.

        A turn without text is only its role and a colon, after which the model writes its reply.
        """
        pieces = [f"{system}\n\n"] if system else []
        for role, text in turns:
            content = text.strip()
            ending = "\n\n" if role == "User" else self.eos
            pieces.append(f"{role}: {content}{ending}" if content else f"{role}:")
        return "".join(pieces).strip()

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        """Writes the prompt. A system message replaces the default. A last assistant turn is continued."""
        refuse_late_system(turns)
        texts = [(turn.role.capitalize(), turn.text(self.marker)) for turn in turns]
        system = SYSTEM_PROMPT
        if turns[0].role == "system":
            _, system_text = texts.pop(0)
            system = system_text.strip()
        if not open_reply:
            return [self.transcript(system, texts)]
        if turns[-1].role != "assistant":
            texts.append(("Assistant", ""))
        return [self.transcript(system, texts).removesuffix(self.eos)]

    def plan(self, size: tuple[int, int], options: SquareOptions, image_count: int) -> ImagePlan:
        side = self.image_size
        width, height = (int(edge / max(size) * side) for edge in size)

        def inputs(image: Image.Image) -> dict[str, Array]:
            square = _pad_to_square(image, (width, height), side, options)
            scaling = _combined_scaling(options, self._siglip)
            if self._sam is None:
                return {"pixels": np.asarray(square)[None], "scaling": scaling}
            return {
                "pixels": _unrounded_copy(square, self._siglip.image_size)[None],
                "scaling": scaling,
                "high_res_pixels": np.asarray(square)[None],
                "high_res_scaling": _combined_scaling(options, self._sam),
            }

        return ImagePlan(self.expansion((self.tokens_per_image, 1)), inputs, pixels=side**2)


class TransformersProcessor(_SquareProcessor):
    """Makes prompts and pixels as transformers does."""

    def __init__(self, checkpoint: Checkpoint, towers: Towers) -> None:
        schema = HighResOptions if towers.sam else SquareOptions
        super().__init__(checkpoint, schema, towers.siglip.grid)
        self._siglip = towers.siglip
        self._sam = towers.sam
        self._template = ChatTemplate(checkpoint, self.tokenizer.roles)

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        return [self._template.render([as_template_message(turn) for turn in turns], open_reply)]

    def plan(self, size: tuple[int, int], options: SquareOptions, image_count: int) -> ImagePlan:
        def inputs(image: Image.Image) -> dict[str, Array]:
            high_res = {}
            if self._sam and isinstance(options, HighResOptions):
                image = _rounded_square(image, self._sam.image_size, options.high_res())
                high_res["high_res_pixels"] = np.asarray(image)[None]
                high_res["high_res_scaling"] = options.high_res().scaling()
            square = _rounded_square(image, self._siglip.image_size, options)
            return {"pixels": np.asarray(square)[None], "scaling": options.scaling(), **high_res}

        side = (self._sam or self._siglip).image_size
        return ImagePlan(self.expansion((self.tokens_per_image, 1)), inputs, pixels=side**2)


def _pad_to_square(
    image: Image.Image, size: tuple[int, int], side: int, options: SquareOptions
) -> Image.Image:
    """Resizes an image to `size`, and puts it in the middle of a square of the mean colour."""
    width, height = (min(max(edge, options.min_size), side) for edge in size)
    red, green, blue = (min(int(255 * mean), 255) for mean in options.image_mean)
    square = Image.new("RGB", (side, side), (red, green, blue))
    corner = (side - width) // 2, (side - height) // 2
    square.paste(image.resize((width, height), options.resample), corner)
    return square


def _rounded_square(image: Image.Image, side: int, options: SquareOptions) -> Image.Image:
    """Makes the square as transformers does. It rounds the image's short side, which the authors floor."""
    scale = side / max(image.size)
    size = round(image.width * scale), round(image.height * scale)
    return _pad_to_square(image, size, side, options)


def _unrounded_copy(square: Image.Image, side: int) -> Array:
    """Resizes to float32 [side, side, 3], with an antialiased bilinear filter and no rounding to 8 bits."""
    bands = [band.convert("F").resize((side, side), Image.Resampling.BILINEAR) for band in square.split()]
    return np.stack([np.asarray(band) for band in bands], axis=-1)


def _combined_scaling(options: SquareOptions, tower: TowerSettings) -> Array:
    """Returns each channel's factor and offset as [2, 3], to normalize as the processor and then the tower.

    Both steps are linear, so one multiplication and one addition do them together.
    """
    if tower.pixel_mean is None or tower.pixel_std is None:
        return options.scaling()
    factor, offset = options.scaling()
    combined: Array = np.stack([factor, offset - tower.pixel_mean]) / tower.pixel_std
    return combined.astype(FLOAT32)
