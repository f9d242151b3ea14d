"""The part of prompt building that all families share."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.core.validation import brief, parse
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.embedding import Expansion, ImageEmbedding
from fastdeploy_vl.inputs.images import load_image
from fastdeploy_vl.inputs.messages import Messages, Turn, parse_messages
from fastdeploy_vl.inputs.prompt import Prompt, PromptImage
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.inputs.workers import on_image_thread

_MAX_CHARACTERS_PER_TOKEN = 256  # text beyond this cannot fit, and is refused without tokenizing it


class Options(BaseModel):
    """A family's `mm_processor_kwargs`. The checkpoint's files give their defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def respelled(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Translates other names for the options."""
        return dict(given)

    def merged_with(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.model_dump(), **overrides}

    def widened(self: "OptionsT", pixels: int) -> "OptionsT":
        """The options that give the encoder most to do in one pass, for images of at most `pixels`."""
        return self


OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class ImagePlan:
    """How one image enters a prompt. It follows from the image's size, before any pixel is touched."""

    token_ids: list[int]  # what its placeholder expands to
    inputs: Callable[[Image.Image], dict[str, Array]]
    rows: Array | None = None  # which of the tokens take features; None for all
    positions: Array | None = None  # as in `Expansion`
    pixels: int = 0  # after resizing

    def expansion(self) -> Expansion:
        rows = np.arange(len(self.token_ids)) if self.rows is None else self.rows
        return Expansion(self.token_ids, rows, self.positions)

    def place(self, image: Image.Image, offset: int = 0) -> PromptImage:
        inputs = on_image_thread(lambda: self.inputs(image))
        return PromptImage(offset, self.expansion(), _digest(inputs), inputs)


class _GenerationSettings(BaseModel):
    eos_token_id: int | list[int] | None = None


class Processor(ABC, Generic[OptionsT]):
    """A family supplies its chat format (`render`) and its image geometry (`plan`)."""

    placeholder: ClassVar[str]  # the token that stands for an image until it is expanded
    marker: ClassVar[str]  # what people type for an image; it contains the placeholder
    markers_kept: ClassVar[Sequence[str]] = ()  # special tokens that are part of an answer
    crowd: ClassVar[int | None] = (
        None  # if `plan` heeds the number of images: the count from which it differs
    )

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        options: OptionsT,
        *,
        stop_tokens: Sequence[str],
        bos_token: str | None = None,
    ) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.access: ImageAccess | None = None  # a server's limits; without them anything is opened
        self._max_pixels: int | None = None
        self.encoder_fingerprint = b""  # of the encoder whose embeddings are accepted
        self.placeholder_id = tokenizer.id_of(self.placeholder)
        self.bos_ids = [tokenizer.id_of(bos_token)] if bos_token else []
        self.kept_ids = frozenset(map(tokenizer.id_of, self.markers_kept))
        name = "generation_config.json"
        stops = parse(_GenerationSettings, checkpoint.json(name), name, CheckpointError).eos_token_id
        declared = [stops] if isinstance(stops, int) else stops or []
        self.stop_ids = frozenset([*declared, *map(tokenizer.id_of, stop_tokens)])

    @abstractmethod
    def render(self, turns: Sequence[Turn]) -> list[str]:
        """The prompt without BOS and with one marker per image, in pieces that are tokenized apart."""

    @abstractmethod
    def plan(self, size: tuple[int, int], options: OptionsT, image_count: int) -> ImagePlan:
        """For an image of this (width, height), in a prompt that has `image_count` in all."""

    def hidden_ids(self, skip_special_tokens: bool | None) -> frozenset[int]:
        """The tokens that a reply's text leaves out. By default the special ones, but for markers."""
        special = self.tokenizer.special_ids
        return {None: special - self.kept_ids, True: special, False: frozenset[int]()}[skip_special_tokens]

    def limit_pixels(self, most: int) -> None:
        """From now on, refuses an image that the options would resize to more."""
        self._max_pixels = most

    def with_overrides(self, overrides: Mapping[str, Any] | None) -> OptionsT:
        if overrides is None:
            return self.options
        if not isinstance(overrides, Mapping):
            raise InputError(f"mm_processor_kwargs must be a dict, not {brief(overrides)}")
        merged = self.options.merged_with(self.options.respelled(overrides))
        return parse(type(self.options), merged, "mm_processor_kwargs", InputError)

    def from_messages(self, messages: Messages, overrides: Mapping[str, Any] | None, context: int) -> Prompt:
        turns, images = parse_messages(messages, self.marker)
        return self.from_text(self.render(turns), images, overrides, context)

    def from_text(
        self, pieces: Sequence[str], images: Sequence[Any], overrides: Mapping[str, Any] | None, context: int
    ) -> Prompt:
        if (characters := sum(map(len, pieces))) > context * _MAX_CHARACTERS_PER_TOKEN:
            raise _too_long(f"{characters} characters", context)
        ids = [token for piece in pieces for token in self.tokenizer.encode(piece)]
        if ids[: len(self.bos_ids)] != self.bos_ids:
            ids = self.bos_ids + ids
        if (count := ids.count(self.placeholder_id)) != len(images):
            raise self._mismatch(count, len(images))
        return self.from_ids(ids, images, overrides, context)

    def from_ids(
        self, ids: list[int], images: Sequence[Any], overrides: Mapping[str, Any] | None, context: int
    ) -> Prompt:
        """`ids` have one placeholder per image, or are expanded. Without images they are taken as is."""
        options = self.with_overrides(overrides)
        count = ids.count(self.placeholder_id)
        if count < len(images):
            raise self._mismatch(count, len(images))
        expanded = count > len(images)
        token_ids: list[int] = []
        placed = []
        cursor = 0
        for number, source in enumerate(images, 1):  # one at a time, so that only one is ever decoded
            expansion, place = self._prepare(source, f"image {number}", options, len(images))
            old = expansion.token_ids if expanded else [self.placeholder_id]
            rest = ids[cursor:]
            start = (
                rest.index(self.placeholder_id) - old.index(self.placeholder_id)
                if self.placeholder_id in rest
                else -1
            )
            if start < 0 or rest[start : start + len(old)] != old:
                hint = f"; image {number} takes 1, or {len(expansion.rows)} when expanded"
                raise self._mismatch(count, len(images), hint)
            token_ids += rest[:start] + expansion.token_ids
            cursor += start + len(old)
            if (length := len(token_ids) + len(ids) - cursor) >= context:
                raise _too_long(f"{'' if number == len(images) else 'at least '}{length} tokens", context)
            placed.append(place(len(token_ids) - len(expansion.token_ids)))
        if images and self.placeholder_id in ids[cursor:]:
            raise self._mismatch(count, len(images))
        token_ids += ids[cursor:]
        if len(token_ids) >= context:
            raise _too_long(f"{len(token_ids)} tokens", context)
        if not token_ids:
            raise InputError("the prompt is empty")
        return Prompt(token_ids, tuple(placed))

    def alone(self, source: Any, label: str, options: OptionsT, context: int) -> list[PromptImage]:
        """An image outside any prompt: as it is alone and, if that differs, as it is in a crowd."""
        image = load_image(source, label, self.access)
        plans = [self.plan(image.size, options, count) for count in (1, self.crowd) if count]
        if (length := len(plans[0].token_ids)) >= context:
            raise _too_long(f"{length} tokens for {label} alone", context)
        return [plan.place(image) for plan in plans]

    def largest_image(self, context: int, pixels: int) -> PromptImage:
        """About the largest that a request can bring, with any options, within these limits."""
        options = self.options.widened(pixels)
        sides = [round(64 * 1.02**step) for step in range(256)]  # up to 10,000
        plans = {
            (side, side // ratio): self.plan((side, side // ratio), options, 1)
            for side in sides
            for ratio in (1, 9)
        }
        size = max(plans, key=lambda size: length if (length := len(plans[size].token_ids)) < context else 0)
        return plans[size].place(Image.new("RGB", size))

    def _prepare(
        self, source: Any, label: str, options: OptionsT, count: int
    ) -> tuple[Expansion, Callable[[int], PromptImage]]:
        """An image's tokens, and the costly rest as a function of their offset."""
        if not isinstance(source, ImageEmbedding):
            image = load_image(source, label, self.access)
            plan = self.plan(image.size, options, count)
            if self._max_pixels and plan.pixels > self._max_pixels:
                raise InputError(
                    f"{label}: these options resize it to {plan.pixels:,} pixels, "
                    f"and the limit is {self._max_pixels:,} (--max-image-pixels)"
                )
            return plan.expansion(), functools.partial(plan.place, image)
        embedding = source._crowded if source._crowded and self.crowd and count >= self.crowd else source
        features, expansion = (
            embedding.checked_features(label, self.encoder_fingerprint),
            embedding._expansion,
        )
        grid = {} if expansion.positions is None else {"positions": expansion.positions}
        key = _digest({"features": features, **grid})
        return expansion, lambda offset: PromptImage(offset, expansion, key, {}, features)

    def _mismatch(self, placeholders: int, images: int, hint: str = "") -> InputError:
        return InputError(
            f"the prompt has {placeholders} {self.placeholder} placeholder(s) but {images} image(s){hint}"
        )


def stored_options(checkpoint: Checkpoint, schema: type[OptionsT], **defaults: Any) -> OptionsT:
    """The options in the checkpoint's processor files, wherever its version of transformers put them."""
    processor = checkpoint.json("processor_config.json")
    nested = processor.get("image_processor")
    stored = (
        processor | checkpoint.json("preprocessor_config.json") | (nested if isinstance(nested, dict) else {})
    )
    stored = schema.respelled(stored)
    known = {
        name: value for name, value in stored.items() if name in schema.model_fields and value is not None
    }
    return parse(schema, defaults | known, f"the processor settings of {checkpoint.folder}", CheckpointError)


def _too_long(size: str, context: int) -> InputError:
    return InputError(
        f"the prompt is too long: it has {size}, and the context (max_model_len) "
        f"holds {context} tokens, the reply included"
    )


def _digest(inputs: Mapping[str, Array]) -> bytes:
    digest = hashlib.sha256()
    for name, array in inputs.items():
        digest.update(f"{name}{array.shape}{array.dtype}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
