"""Writes dots.ocr's chat format, and chooses the size at which it sees an image."""

from collections.abc import Sequence

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.inputs.messages import Turn
from fastdeploy_vl.inputs.patches import AreaOptions, Patching
from fastdeploy_vl.inputs.pixels import CLIP_MEAN, CLIP_STD
from fastdeploy_vl.inputs.processor import ImagePlan, Processor, stored_options
from fastdeploy_vl.inputs.template import ChatTemplate
from fastdeploy_vl.inputs.tokenizer import Tokenizer

_DEFAULTS = {
    "min_pixels": 3136,
    "max_pixels": 11289600,
    "image_mean": CLIP_MEAN,
    "image_std": CLIP_STD,
}


class DotsOcrProcessor(Processor[AreaOptions]):
    placeholder = "<|imgpad|>"
    marker = "<|img|><|imgpad|><|endofimg|>"

    def __init__(self, checkpoint: Checkpoint, patching: Patching) -> None:
        tokenizer = Tokenizer(checkpoint)
        options = stored_options(checkpoint, AreaOptions, **_DEFAULTS)
        super().__init__(checkpoint, tokenizer, options, stop_tokens=["<|endoftext|>", "<|endofassistant|>"])
        self._patching = patching
        self._template = ChatTemplate(checkpoint, tokenizer.roles)

    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        # Each content is a string, as when the authors serve it. Given parts, the template omits `<|user|>`.
        messages = [{"role": turn.role, "content": turn.text(self.marker)} for turn in turns]
        return [self._template.render(messages, open_reply)]

    def plan(self, size: tuple[int, int], options: AreaOptions, image_count: int) -> ImagePlan:
        grid = self._patching.token_grid(size, options)
        return ImagePlan(
            self.expansion(grid),
            lambda image: self._patching.inputs(image, grid, options),
            pixels=self._patching.pixels(grid),
        )
