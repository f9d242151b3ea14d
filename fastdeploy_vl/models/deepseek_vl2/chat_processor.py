"""The DeepSeek-VL2 authors' `DeepseekVLV2Processor` workflow, on Paddle tensors."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor
from PIL import Image

from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, listed
from fastdeploy_vl.inputs.builder import Overrides, PromptBuilder
from fastdeploy_vl.inputs.images import ImageSource, load_image
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.inputs.public_tokenizer import PublicTokenizer
from fastdeploy_vl.models.authors import (
    Conversation,
    Output,
    check_batch,
    check_conversation,
    named_images,
    padded,
)
from fastdeploy_vl.models.deepseek_vl2.config import Settings
from fastdeploy_vl.models.deepseek_vl2.processor import DeepseekVl2Processor

_USER, _ASSISTANT = "<|User|>", "<|Assistant|>"
_ROLES = {_USER: _USER, _ASSISTANT: _ASSISTANT, "user": _USER, "assistant": _ASSISTANT, "system": ""}


@dataclass(eq=False)
class ProcessorOutput(Output):
    sft_format: str
    input_ids: Tensor  # int64 [tokens]
    target_ids: Tensor  # like them, with `ignore_id` for questions and images
    images: Tensor  # float32 [tiles, 3, size, size]: each image's global view and tiles, or one of zeros
    images_seq_mask: Tensor  # bool [tokens]
    images_spatial_crop: Tensor  # int64 [images, 2]: tiles across and down, or one row of zeros
    num_image_tokens: list[int]

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(eq=False)
class BatchedProcessorOutput(Output):
    """The same with a leading axis. Tiles and crops are padded with zeros."""

    sft_format: list[str]
    input_ids: Tensor
    labels: Tensor
    images: Tensor
    attention_mask: Tensor  # bool
    images_seq_mask: Tensor
    images_spatial_crop: Tensor
    seq_lens: list[int]


class DeepseekVLV2Processor:
    """Turns conversations of `<|User|>` and `<|Assistant|>` messages into token ids, tiles and masks."""

    sft_format = "deepseek"
    image_token = DeepseekVl2Processor.placeholder
    ignore_id = -100

    def __init__(self, processor: DeepseekVl2Processor, context: int, overrides: Overrides = None) -> None:
        self._processor = processor
        self._builder = PromptBuilder(processor, processor.options.overridden(overrides), context)
        self.tokenizer = tokenizer = PublicTokenizer(processor)
        self.image_token_id, self.image_size = processor.placeholder_id, processor.tile
        self.bos_id, self.eos_id, self.pad_id = (
            processor.bos_ids[0],
            processor.tokenizer.id_of(processor.eos),
            tokenizer.pad_token_id,
        )

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        mm_processor_kwargs: Overrides = None,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> "DeepseekVLV2Processor":
        """From a folder or a hub id. No weights are read or downloaded, and none of its code runs."""
        checkpoint = open_checkpoint(model, ["deepseek_vl_v2"], weights=False, revision=revision)
        settings = checkpoint.settings(Settings)
        context = settings.language_config.max_position_embeddings
        return cls(DeepseekVl2Processor(checkpoint, settings), context, mm_processor_kwargs)

    def encode(self, text: str, bos: bool = True, eos: bool = False) -> list[int]:
        return self.tokenizer.encode(text, bos) + [self.eos_id] * eos

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens)

    def format_messages(
        self, conversations: Conversation, sft_format: str = "deepseek", system_prompt: str = ""
    ) -> str:
        """The conversation as a text. As with the authors, its tokens differ from those of `process_one`."""
        if sft_format != "deepseek":
            raise InputError(f"sft_format must be deepseek, not {brief(sft_format)}")
        check_conversation(conversations, _ROLES)
        text = f"{system_prompt}\n\n" if system_prompt else ""
        for index, message in enumerate(conversations):
            content, end = message["content"].strip(), self._processor.eos if index % 2 else "\n\n"
            text += f"{message['role']}:" + (f" {content}{end}" if content else "")
        return text.strip()

    def format_prompts(self, prompts: str, sft_format: str = "deepseek", system_prompt: str = "") -> str:
        turns = [{"role": _USER, "content": prompts}, {"role": _ASSISTANT, "content": ""}]
        return self.format_messages(turns, sft_format, system_prompt)

    def process_one(
        self,
        prompt: str | None = None,
        conversations: Conversation | None = None,
        images: Sequence[ImageSource] | None = None,
        apply_sft_format: bool = False,
        inference_mode: bool = True,
        system_prompt: str = "",
        mm_processor_kwargs: Overrides = None,
    ) -> ProcessorOutput:
        """Takes a prompt or a conversation. Without `images`, loads those that the latter names."""
        if conversations is not None and prompt is None:
            text = self.format_messages(conversations, self.sft_format, system_prompt)
            pieces = self._pieces(conversations)
            images = named_images(conversations) if images is None else images
        elif conversations is None and isinstance(prompt, str):
            text = self.format_prompts(prompt, self.sft_format, system_prompt) if apply_sft_format else prompt
            pieces = [(text + self._processor.eos, True)]
        else:
            raise InputError("give either prompt, as a string, or conversations")
        sources = enumerate(() if images is None else listed("images", images), 1)
        loaded = [load_image(source, f"image {number}") for number, source in sources]
        builder = self._builder.overridden(mm_processor_kwargs)

        ids, targeted = [self.bos_id], [True]
        for piece, is_target in pieces:
            ids += (own := builder.text_ids([piece], add_bos=False))
            targeted += [is_target] * len(own)
        if inference_mode and ids[-1] == self.eos_id:
            del ids[-1], targeted[-1]
        if (count := ids.count(self.image_token_id)) != len(loaded):
            raise InputError(
                f"the prompt has {count} {self.image_token} placeholder(s) but {len(loaded)} image(s)"
            )
        built = builder.from_ids(ids, loaded)
        expanded = np.array(built.token_ids, np.int64)
        in_image, targets = expanded == self.image_token_id, np.full_like(expanded, self.ignore_id)
        targets[~in_image] = np.where(targeted, ids, self.ignore_id)[np.not_equal(ids, self.image_token_id)]
        return ProcessorOutput(
            sft_format=text,
            input_ids=to_tensor(expanded),
            target_ids=to_tensor(targets),
            images=to_tensor(self._tiles(built)),
            images_seq_mask=to_tensor(in_image),
            images_spatial_crop=to_tensor(self._crops(loaded, builder.options)),
            num_image_tokens=[len(image.rows) for image in built.images],
        )

    def __call__(
        self, *, force_batchify: bool = True, **arguments: Any
    ) -> ProcessorOutput | BatchedProcessorOutput:
        output = self.process_one(**arguments)
        return self.batchify([output]) if force_batchify else output

    def batchify(
        self, sample_list: Sequence[ProcessorOutput], padding: str = "left"
    ) -> BatchedProcessorOutput:
        check_batch(sample_list, ProcessorOutput)
        if padding not in ("left", "right"):
            raise InputError(f"padding must be left or right, not {brief(padding)}")

        def stacked(name: str, value: int = 0, *, left: bool = padding == "left") -> Tensor:
            return to_tensor(padded([sample[name] for sample in sample_list], value, left=left))

        lengths = list(map(len, sample_list))
        places = np.arange(max(lengths))[:: -1 if padding == "left" else 1]
        return BatchedProcessorOutput(
            sft_format=[sample.sft_format for sample in sample_list],
            input_ids=stacked("input_ids", self.pad_id),
            labels=stacked("target_ids", self.ignore_id),
            images=stacked("images", left=False),
            attention_mask=to_tensor(places < np.array(lengths)[:, None]),
            images_seq_mask=stacked("images_seq_mask"),
            images_spatial_crop=stacked("images_spatial_crop", left=False),
            seq_lens=lengths,
        )

    def _pieces(self, conversations: Conversation) -> list[tuple[str, bool]]:
        """The texts that are tokenized apart, and whether each is a target."""
        pieces = []
        for index, message in enumerate(conversations):
            role, content = _ROLES[message["role"]], message["content"].strip()
            if index and not role:
                raise InputError(f"conversations[{index}]: a system message must come first")
            if role == _USER:
                content = self.format_prompts(content)
            pieces.append((content + self._processor.eos * (role == _ASSISTANT), role == _ASSISTANT))
        return pieces

    def _tiles(self, prompt: Prompt) -> Array:
        tiles = []
        for image in prompt.images:
            pixels, (factor, offset) = image.inputs["pixels"], image.inputs["scaling"]
            # A single tile is the global view again, which we hold once.
            tiles.append((pixels if len(pixels) > 1 else pixels.repeat(2, axis=0)) * factor + offset)
        stacked = np.concatenate(tiles or [np.zeros((1, self.image_size, self.image_size, 3))])
        return np.ascontiguousarray(stacked.transpose(0, 3, 1, 2), FLOAT32)

    def _crops(self, images: Sequence[Image.Image], options: Any) -> Array:
        counts = [self._processor.tile_counts(image.size, options, len(images)) for image in images]
        return np.array(counts or [(0, 0)], np.int64)
