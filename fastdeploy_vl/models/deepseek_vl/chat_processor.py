"""The DeepSeek-VL authors' `VLChatProcessor` workflow, on Paddle tensors."""

import os
from collections.abc import Iterable, KeysView, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import paddle
from paddle import Tensor
from PIL import Image

from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, listed
from fastdeploy_vl.inputs.builder import Overrides, PromptBuilder
from fastdeploy_vl.inputs.images import ImageSource, load_image
from fastdeploy_vl.models.deepseek_vl.config import Settings
from fastdeploy_vl.models.deepseek_vl.processor import SYSTEM_PROMPT, DeepseekVlProcessor

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
_OutputT = TypeVar("_OutputT", bound="_Output")


class _Output:
    """Fields can also be reached with `[]` and `**`."""

    pixel_values: Tensor

    def keys(self) -> KeysView[str]:
        return vars(self).keys()

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def to(self: _OutputT, device: Any, dtype: Any = "bfloat16") -> _OutputT:
        """Moves the tensors, in place. Only the pixels take `dtype`, whose default is the authors'."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                self[name] = value.to(device)
        self.pixel_values = self.pixel_values.astype(dtype)
        return self


@dataclass(eq=False)
class VLChatProcessorOutput(_Output):
    sft_format: str
    input_ids: Tensor  # int64 [tokens]
    pixel_values: Tensor  # float32 [images, 3, size, size]
    num_image_tokens: Tensor  # int32 [images]

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(eq=False)
class BatchedVLChatProcessorOutput(_Output):
    sft_format: list[str]
    input_ids: Tensor  # int64 [batch, tokens], padded on the left
    pixel_values: Tensor  # float32 [batch, images, 3, size, size], padded with zeros to at least one image
    attention_mask: Tensor  # int64 [batch, tokens]
    images_seq_mask: Tensor  # bool [batch, tokens]: the places that take an image's features
    images_emb_mask: Tensor  # bool [batch, images, tokens per image]: the features that are not padding


class ChatTokenizer:
    """The part of transformers' tokenizer that the authors' examples use."""

    def __init__(self, processor: DeepseekVlProcessor) -> None:
        self._tokenizer = processor.tokenizer
        (self.bos_token_id,), self.eos_token_id = processor.bos_ids, processor.tokenizer.id_of(processor.eos)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return [self.bos_token_id] * add_special_tokens + self._tokenizer.encode(text)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        hidden = self._tokenizer.special_ids if skip_special_tokens else frozenset()
        return self._tokenizer.decode([token for token in map(int, token_ids) if token not in hidden])


class VLChatProcessor:
    """Turns conversations of `User` and `Assistant` messages into token ids, pixels and masks."""

    system_prompt = SYSTEM_PROMPT
    sft_format = "deepseek"
    image_tag = DeepseekVlProcessor.placeholder

    def __init__(self, processor: DeepseekVlProcessor, context: int, overrides: Overrides = None) -> None:
        self._processor, self._context = processor, context
        self._options = processor.options.overridden(overrides)
        self.tokenizer = ChatTokenizer(processor)
        self.image_id = processor.placeholder_id
        self.pad_id = processor.tokenizer.id_of(processor.tokenizer.roles.get("pad_token", processor.eos))
        self.num_image_tokens = processor.tokens_per_image

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], mm_processor_kwargs: Overrides = None
    ) -> "VLChatProcessor":
        """From a folder or a hub id in the authors' layout. No weights are read or downloaded."""
        checkpoint = open_checkpoint(model, ["multi_modality"], weights=False)
        settings = checkpoint.settings(Settings)
        context = settings.language_config.max_position_embeddings
        return cls(DeepseekVlProcessor(checkpoint, settings), context, mm_processor_kwargs)

    def apply_sft_template_for_multi_turn_prompts(
        self, conversations: Conversation, sft_format: str = "deepseek", system_prompt: str = ""
    ) -> str:
        """The prompt's text. To ask for a reply, end with an empty `Assistant` message."""
        if sft_format != "deepseek":
            raise InputError(f"sft_format must be deepseek, not {brief(sft_format)}")
        _check_conversation(conversations)
        turns = [(message["role"], message["content"]) for message in conversations]
        return self._processor.transcript(system_prompt, turns)

    def process_one(
        self,
        prompt: str | None = None,
        conversations: Conversation | None = None,
        images: Sequence[ImageSource] | None = None,
        mm_processor_kwargs: Overrides = None,
    ) -> VLChatProcessorOutput:
        """Takes a formatted prompt or a conversation. Without `images`, loads those that the latter names."""
        if conversations is not None and prompt is None:
            prompt = self.apply_sft_template_for_multi_turn_prompts(
                conversations, self.sft_format, self.system_prompt
            )
            images = _named_images(conversations) if images is None else images
        elif conversations is not None or not isinstance(prompt, str):
            raise InputError("give either prompt, as a string, or conversations")
        images = [] if images is None else listed("images", images)
        options = self._options.overridden(mm_processor_kwargs)
        built = PromptBuilder(self._processor, options, self._context).from_text([prompt], images)

        # The authors' pixels are the largest square, before any normalizing of the towers' own.
        factor, offset = options.scaling()
        side = self._processor.image_size
        pixels = np.empty((len(built.images), 3, side, side), FLOAT32)
        for row, image in zip(pixels, built.images, strict=True):
            inputs = image.decoded().inputs
            square = inputs.get("high_res_pixels", inputs["pixels"])[0]
            row[:] = (square * factor + offset).transpose(2, 0, 1)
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
        if not (
            isinstance(prepare_list, list | tuple)
            and prepare_list
            and all(isinstance(output, VLChatProcessorOutput) for output in prepare_list)
        ):
            raise InputError("batchify takes a non-empty list of what process_one returns")
        lengths = np.array([len(output) for output in prepare_list])
        counts = np.array([len(output.num_image_tokens) for output in prepare_list])
        attended = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
        present = np.arange(max(counts.max(), 1)) < counts[:, None]

        ids = np.full(attended.shape, self.pad_id, np.int64)
        ids[attended] = np.concatenate([output.input_ids.numpy() for output in prepare_list])
        side = self._processor.image_size
        pixels = np.zeros((*present.shape, 3, side, side), FLOAT32)
        for row, count, output in zip(pixels, counts, prepare_list, strict=True):
            if count:
                row[:count] = output.pixel_values.astype(paddle.float32).numpy()
        return BatchedVLChatProcessorOutput(
            sft_format=[output.sft_format for output in prepare_list],
            input_ids=to_tensor(ids),
            pixel_values=to_tensor(pixels),
            attention_mask=to_tensor(attended.astype(np.int64)),
            images_seq_mask=to_tensor(attended & (ids == self.image_id)),
            images_emb_mask=to_tensor(present[:, :, None].repeat(self.num_image_tokens, axis=2)),
        )


def load_pil_images(conversations: Conversation) -> list[Image.Image]:
    """The RGB images that the messages name under `images`, in order."""
    _check_conversation(conversations)
    return [
        load_image(source, f"image {number}") for number, source in enumerate(_named_images(conversations), 1)
    ]


def _named_images(conversations: Conversation) -> list[ImageSource]:
    return [source for message in conversations for source in message.get("images") or []]


def _check_conversation(conversations: object) -> None:
    if not isinstance(conversations, list | tuple) or not conversations:
        raise InputError(f"conversations must be a non-empty list of messages, not {brief(conversations)}")
    for index, message in enumerate(conversations):
        where = f"conversations[{index}]"
        if not isinstance(message, Mapping):
            raise InputError(f"{where} must be a dict with a role and content, not {brief(message)}")
        if (role := message.get("role")) not in ("User", "Assistant"):
            raise InputError(f"{where}: the role must be User or Assistant, not {brief(role)}")
        if not isinstance(content := message.get("content"), str):
            raise InputError(f"{where}: content must be a string, not {brief(content)}")
        if (images := message.get("images")) is not None:
            listed(f"{where}: images", images)
