"""Offers the interface of the DeepSeek-VL authors' `VLChatProcessor`, on Paddle tensors."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from paddle import Tensor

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
    named_images,
    pad_and_stack,
)
from fastdeploy_vl.models.deepseek_vl.config import Settings
from fastdeploy_vl.models.deepseek_vl.processor import SYSTEM_PROMPT, DeepseekVlProcessor, SquareOptions


@dataclass(eq=False)
class VLChatProcessorOutput(Output):
    """Holds the tensors of one prompt."""

    sft_format: str
    input_ids: Tensor  # int64 [tokens]
    pixel_values: Tensor  # float32 [images, 3, size, size]
    num_image_tokens: Tensor  # int32 [images]

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(eq=False)
class BatchedVLChatProcessorOutput(Output):
    """Holds the tensors of several prompts, padded to one size."""

    sft_format: list[str]
    input_ids: Tensor  # int64 [batch, tokens], padded on the left
    pixel_values: Tensor  # float32 [batch, images, 3, size, size], padded with zeros to at least one image
    attention_mask: Tensor  # int64 [batch, tokens]
    images_seq_mask: Tensor  # bool [batch, tokens]: the places that take an image's features
    images_emb_mask: Tensor  # bool [batch, images, tokens per image]: the features that are not padding


class VLChatProcessor:
    """Turns conversations of `User` and `Assistant` messages into token ids, pixels and masks."""

    system_prompt = SYSTEM_PROMPT
    sft_format = "deepseek"
    image_tag = DeepseekVlProcessor.placeholder

    def __init__(self, processor: DeepseekVlProcessor, context: int, overrides: Overrides = None) -> None:
        self._processor = processor
        self._context = context
        self._options = processor.options.overridden(overrides)
        self.tokenizer = PublicTokenizer(processor)
        self.image_id = processor.placeholder_id
        self.pad_id = self.tokenizer.pad_token_id
        self.num_image_tokens = processor.tokens_per_image

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        mm_processor_kwargs: Overrides = None,
        *,
        revision: str | None = None,
    ) -> "VLChatProcessor":
        """Opens a folder or a hub id in the authors' layout. No weights are read or downloaded."""
        checkpoint = open_checkpoint(model, ["multi_modality"], weights=False, revision=revision)
        settings = checkpoint.settings(Settings)
        context = settings.language_config.max_position_embeddings
        return cls(DeepseekVlProcessor(checkpoint, settings), context, mm_processor_kwargs)

    def apply_sft_template_for_multi_turn_prompts(
        self, conversations: Conversation, sft_format: str = "deepseek", system_prompt: str = ""
    ) -> str:
        """Returns the prompt's text. To ask for a reply, end with an empty `Assistant` message."""
        if sft_format != "deepseek":
            raise InputError(f"sft_format must be deepseek, not {brief(sft_format)}")
        check_conversation(conversations, ("User", "Assistant"))
        turns = [(message["role"], message["content"]) for message in conversations]
        return self._processor.transcript(system_prompt, turns)

    def process_one(
        self,
        prompt: str | None = None,
        conversations: Conversation | None = None,
        images: Sequence[ImageSource] | None = None,
        mm_processor_kwargs: Overrides = None,
    ) -> VLChatProcessorOutput:
        """Processes a formatted prompt or a conversation. `images` defaults to the conversation's."""
        if conversations is not None and prompt is None:
            prompt = self.apply_sft_template_for_multi_turn_prompts(
                conversations, self.sft_format, self.system_prompt
            )
            if images is None:
                images = named_images(conversations)
        elif conversations is not None or not isinstance(prompt, str):
            raise InputError("give either prompt, as a string, or conversations")
        images = [] if images is None else listed("images", images)
        options = self._options.overridden(mm_processor_kwargs)
        built = PromptBuilder(self._processor, options, self._context).from_text([prompt], images)
        pixels = self._pixel_values(built, options)
        return VLChatProcessorOutput(
            sft_format=prompt,
            input_ids=to_tensor(np.array(built.token_ids, np.int64)),
            pixel_values=to_tensor(pixels),
            num_image_tokens=to_tensor(np.full(len(pixels), self.num_image_tokens, np.int32)),
        )

    def __call__(
        self,
        *,
        prompt: str | None = None,
        conversations: Conversation | None = None,
        images: Sequence[ImageSource] | None = None,
        force_batchify: bool = True,
        mm_processor_kwargs: Overrides = None,
    ) -> VLChatProcessorOutput | BatchedVLChatProcessorOutput:
        output = self.process_one(prompt, conversations, images, mm_processor_kwargs)
        return self.batchify([output]) if force_batchify else output

    def batchify(self, prepare_list: Sequence[VLChatProcessorOutput]) -> BatchedVLChatProcessorOutput:
        """Joins outputs into a batch. Shorter prompts are padded on the left."""
        check_batch(prepare_list, VLChatProcessorOutput)
        ids = pad_and_stack([output.input_ids for output in prepare_list], self.pad_id, left=True)
        pixels = pad_and_stack([output.pixel_values for output in prepare_list], min_length=1)

        lengths = np.array([len(output) for output in prepare_list])
        first_positions = ids.shape[1] - lengths
        is_real_token = np.arange(ids.shape[1]) >= first_positions[:, None]
        image_counts = np.array([len(output.num_image_tokens) for output in prepare_list])
        is_real_image = np.arange(pixels.shape[1]) < image_counts[:, None]
        return BatchedVLChatProcessorOutput(
            sft_format=[output.sft_format for output in prepare_list],
            input_ids=to_tensor(ids),
            pixel_values=to_tensor(pixels),
            attention_mask=to_tensor(is_real_token.astype(np.int64)),
            images_seq_mask=to_tensor(is_real_token & (ids == self.image_id)),
            images_emb_mask=to_tensor(is_real_image[:, :, None].repeat(self.num_image_tokens, axis=2)),
        )

    def _pixel_values(self, prompt: Prompt, options: SquareOptions) -> Array:
        """Returns the authors' pixels: each image's largest square, before a tower's own normalizing."""
        factor, offset = options.scaling()
        side = self._processor.image_size
        pixels = np.empty((len(prompt.images), 3, side, side), FLOAT32)
        for row, image in zip(pixels, prompt.images, strict=True):
            inputs = image.decoded().inputs
            square = inputs.get("high_res_pixels", inputs["pixels"])[0]
            row[:] = (square * factor + offset).transpose(2, 0, 1)
        return pixels
