"""Offers the interface of the DeepSeek-VL2 authors' `DeepseekVLV2Processor`, on Paddle tensors.

The public names and arguments are the authors', so that code written for their processor carries over.
They use `sft_format`, after supervised fine-tuning, both for a chat format's name and for a text in it.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor
from PIL import Image

from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, listed
from fastdeploy_vl.inputs.builder import Overrides, PromptBuilder
from fastdeploy_vl.inputs.images import ImageSource
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.inputs.public_tokenizer import PublicTokenizer
from fastdeploy_vl.models.chat_processors import (
    Conversation,
    Output,
    check_batch,
    check_conversation,
    load_numbered_images,
    named_images,
    pad_and_stack,
)
from fastdeploy_vl.models.deepseek_vl2.config import Settings
from fastdeploy_vl.models.deepseek_vl2.processor import DeepseekVl2Processor

_USER = "<|User|>"
_ASSISTANT = "<|Assistant|>"
_SYSTEM = ""  # A system message has no tag.
_ROLE_TAGS = {_USER: _USER, _ASSISTANT: _ASSISTANT, "user": _USER, "assistant": _ASSISTANT, "system": _SYSTEM}


class _Piece(NamedTuple):
    """A part of the prompt that is tokenized on its own."""

    text: str
    is_target: bool  # Training computes a loss on its tokens.


@dataclass(eq=False)
class ProcessorOutput(Output):
    """Holds the tensors of one prompt.

    `images` has each image's global view and then its tiles. A prompt without images gets one tile of
    zeros there, and one row of zeros in `images_spatial_crop`.
    """

    sft_format: str  # This is the prompt's text.
    input_ids: Tensor  # int64 [tokens]
    target_ids: Tensor  # int64 [tokens], with `ignore_id` for questions and images
    images: Tensor  # float32 [tiles, 3, size, size]
    images_seq_mask: Tensor  # bool [tokens]
    images_spatial_crop: Tensor  # int64 [images, 2]: the columns and rows of tiles
    num_image_tokens: list[int]

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(eq=False)
class BatchedProcessorOutput(Output):
    """Holds several `ProcessorOutput`s along a leading axis. Tiles and crops are padded with zeros."""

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
    ignore_id = -100  # Training computes no loss where the target has this id.

    def __init__(self, processor: DeepseekVl2Processor, context: int, overrides: Overrides = None) -> None:
        self._processor = processor
        self._builder = PromptBuilder(processor, processor.options.overridden(overrides), context)
        self.tokenizer = PublicTokenizer(processor)
        self.image_token_id = processor.placeholder_id
        self.image_size = processor.tile
        self.bos_id = processor.bos_ids[0]
        self.eos_id = processor.tokenizer.id_of(processor.eos)
        self.pad_id = self.tokenizer.pad_token_id

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        mm_processor_kwargs: Overrides = None,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> "DeepseekVLV2Processor":
        """Opens a folder or a hub id. No weights are read or downloaded, and none of its code runs."""
        checkpoint = open_checkpoint(model, ["deepseek_vl_v2"], weights=False, revision=revision)
        settings = checkpoint.settings(Settings)
        context = settings.language_config.max_position_embeddings
        return cls(DeepseekVl2Processor(checkpoint, settings), context, mm_processor_kwargs)

    def encode(self, text: str, bos: bool = True, eos: bool = False) -> list[int]:
        token_ids = self.tokenizer.encode(text, bos)
        return [*token_ids, self.eos_id] if eos else token_ids

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens)

    def format_messages(
        self, conversations: Conversation, sft_format: str = "deepseek", system_prompt: str = ""
    ) -> str:
        """Returns the conversation as one text.

        As in the authors' code, `process_one` does not tokenize this text, but each message by itself.
        """
        if sft_format != "deepseek":
            raise InputError(f"sft_format must be deepseek, not {brief(sft_format)}")
        check_conversation(conversations, _ROLE_TAGS)
        text = f"{system_prompt}\n\n" if system_prompt else ""
        for index, message in enumerate(conversations):
            text += f"{message['role']}:"
            content = message["content"].strip()
            if content:
                # The message's position decides how it ends, whatever its role.
                ending = self._processor.eos if index % 2 else "\n\n"
                text += f" {content}{ending}"
        return text.strip()

    def format_prompts(self, prompts: str, sft_format: str = "deepseek", system_prompt: str = "") -> str:
        """Returns the text of a conversation that has this one question, and an open reply."""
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
        """Processes a prompt or a conversation. `images` defaults to those that the conversation names.

        `apply_sft_format` wraps a prompt in the chat format. `inference_mode` drops a final end token, so
        that the model goes on. With a conversation, `system_prompt` changes only the output's `sft_format`.
        """
        if conversations is not None and prompt is None:
            text = self.format_messages(conversations, self.sft_format, system_prompt)
            pieces = self._split_conversation(conversations)
            if images is None:
                images = named_images(conversations)
        elif conversations is None and isinstance(prompt, str):
            text = self.format_prompts(prompt, self.sft_format, system_prompt) if apply_sft_format else prompt
            pieces = [_Piece(text + self._processor.eos, is_target=True)]
        else:
            raise InputError("give either prompt, as a string, or conversations")
        loaded = [] if images is None else load_numbered_images(listed("images", images))
        builder = self._builder.overridden(mm_processor_kwargs)

        token_ids, is_target = self._tokenize(pieces, builder)
        if inference_mode and token_ids[-1] == self.eos_id:
            token_ids.pop()
            is_target.pop()
        placeholders = token_ids.count(self.image_token_id)
        if placeholders != len(loaded):
            raise InputError(
                f"the prompt has {placeholders} {self.image_token} placeholder(s) but {len(loaded)} image(s)"
            )

        built = builder.from_ids(token_ids, loaded)
        expanded_ids = np.array(built.token_ids, np.int64)
        in_image = expanded_ids == self.image_token_id
        target_ids = np.full_like(expanded_ids, self.ignore_id)
        target_ids[~in_image] = self._text_targets(token_ids, is_target)
        return ProcessorOutput(
            sft_format=text,
            input_ids=to_tensor(expanded_ids),
            target_ids=to_tensor(target_ids),
            images=to_tensor(self._scaled_tiles(built)),
            images_seq_mask=to_tensor(in_image),
            images_spatial_crop=to_tensor(self._tile_counts(loaded, builder.options)),
            num_image_tokens=[len(image.rows) for image in built.images],
        )

    def __call__(
        self, *, force_batchify: bool = True, **arguments: Any
    ) -> ProcessorOutput | BatchedProcessorOutput:
        """Runs `process_one`, and by default returns its output as a batch of one."""
        output = self.process_one(**arguments)
        return self.batchify([output]) if force_batchify else output

    def batchify(
        self, sample_list: Sequence[ProcessorOutput], padding: str = "left"
    ) -> BatchedProcessorOutput:
        """Joins outputs into a batch. `padding` is the side on which shorter prompts are padded."""
        check_batch(sample_list, ProcessorOutput)
        if padding not in ("left", "right"):
            raise InputError(f"padding must be left or right, not {brief(padding)}")
        pad_left = padding == "left"

        def stack(name: str, pad_value: int = 0, *, left: bool) -> Tensor:
            tensors = [sample[name] for sample in sample_list]
            return to_tensor(pad_and_stack(tensors, pad_value, left=left))

        lengths = [len(sample) for sample in sample_list]
        positions = np.arange(max(lengths))
        if pad_left:
            positions = positions[::-1]
        attention_mask = positions < np.array(lengths)[:, None]
        return BatchedProcessorOutput(
            sft_format=[sample.sft_format for sample in sample_list],
            input_ids=stack("input_ids", self.pad_id, left=pad_left),
            labels=stack("target_ids", self.ignore_id, left=pad_left),
            images=stack("images", left=False),
            attention_mask=to_tensor(attention_mask),
            images_seq_mask=stack("images_seq_mask", left=pad_left),
            images_spatial_crop=stack("images_spatial_crop", left=False),
            seq_lens=lengths,
        )

    def _split_conversation(self, conversations: Conversation) -> list[_Piece]:
        """Returns a piece for each message. Only the assistant's are targets."""
        pieces = []
        for index, message in enumerate(conversations):
            role = _ROLE_TAGS[message["role"]]
            content = message["content"].strip()
            if role == _USER:
                pieces.append(_Piece(self.format_prompts(content), is_target=False))
            elif role == _ASSISTANT:
                pieces.append(_Piece(content + self._processor.eos, is_target=True))
            elif index == 0:
                pieces.append(_Piece(content, is_target=False))
            else:
                raise InputError(f"conversations[{index}]: a system message must come first")
        return pieces

    def _tokenize(self, pieces: Sequence[_Piece], builder: PromptBuilder) -> tuple[list[int], list[bool]]:
        """Returns the token ids, with one placeholder for each image, and whether each is a target."""
        token_ids = [self.bos_id]
        is_target = [True]
        for piece in pieces:
            piece_ids = builder.text_ids([piece.text], add_bos=False)
            token_ids += piece_ids
            is_target += [piece.is_target] * len(piece_ids)
        return token_ids, is_target

    def _text_targets(self, token_ids: list[int], is_target: list[bool]) -> Array:
        """Returns the target id of each token that is not an image's placeholder."""
        targets: Array = np.where(is_target, token_ids, self.ignore_id)
        is_text = np.not_equal(token_ids, self.image_token_id)
        return targets[is_text]

    def _scaled_tiles(self, prompt: Prompt) -> Array:
        """Returns the tiles of all images, normalized, as float32 [tiles, 3, size, size]."""
        tiles = []
        for image in prompt.images:
            pixels = image.inputs["pixels"]
            if len(pixels) == 1:
                # A single tile is the global view again. We hold it once, and the authors twice.
                pixels = pixels.repeat(2, axis=0)
            factor, offset = image.inputs["scaling"]
            tiles.append(pixels * factor + offset)
        if not tiles:
            tiles.append(np.zeros((1, self.image_size, self.image_size, 3)))
        channels_first = np.concatenate(tiles).transpose(0, 3, 1, 2)
        return np.ascontiguousarray(channels_first, FLOAT32)

    def _tile_counts(self, images: Sequence[Image.Image], options: Any) -> Array:
        """Returns the columns and rows of each image's tiles, or one row of zeros if there is no image."""
        counts = [self._processor.tile_counts(image.size, options, len(images)) for image in images]
        return np.array(counts or [(0, 0)], np.int64)
