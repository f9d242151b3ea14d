"""Defines how a model family makes prompts: its chat format, its image geometry and its options."""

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
from fastdeploy_vl.inputs.embedding import Expansion
from fastdeploy_vl.inputs.messages import Turn
from fastdeploy_vl.inputs.tokenizer import Tokenizer


class Options(BaseModel):
    """A family's `mm_processor_kwargs`. The checkpoint's files give their defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def from_aliases(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Translates other names for the options."""
        return dict(given)

    def merged_with(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values of all options with the overrides applied, not yet checked."""
        return {**self.model_dump(), **overrides}

    def overridden(self: "OptionsT", overrides: Mapping[str, Any] | None) -> "OptionsT":
        """Returns these options with a request's `mm_processor_kwargs` applied and checked."""
        if overrides is None:
            return self
        if not isinstance(overrides, Mapping):
            raise InputError(f"mm_processor_kwargs must be a dict, not {brief(overrides)}")
        merged = self.merged_with(self.from_aliases(overrides))
        return parse(type(self), merged, "mm_processor_kwargs", InputError)

    def for_largest_image(self: "OptionsT", pixels: int) -> "OptionsT":
        """Returns the options that give the encoder most to do in one pass, for images of up to `pixels`."""
        return self


OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class ImagePlan:
    """Says how one image enters a prompt. It follows from the image's size, before any pixel is touched."""

    expansion: Expansion
    inputs: Callable[[Image.Image], dict[str, Array]]  # This makes the encoder's inputs from the image.
    pixels: int  # They count after resizing.


class _GenerationSettings(BaseModel):
    eos_token_id: int | list[int] | None = None


def _declared_eos_ids(checkpoint: Checkpoint) -> list[int]:
    name = "generation_config.json"
    settings = parse(_GenerationSettings, checkpoint.json(name), name, CheckpointError)
    if isinstance(settings.eos_token_id, int):
        return [settings.eos_token_id]
    return settings.eos_token_id or []


class Processor(ABC, Generic[OptionsT]):
    """A family supplies its chat format (`render`) and its image geometry (`plan`)."""

    placeholder: ClassVar[str]  # This token stands for an image until it is expanded.
    marker: ClassVar[str]  # People type this for an image. It contains the placeholder.
    # With at least this many images, `plan` treats each differently.
    many_images: ClassVar[int | None] = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        options: OptionsT,
        *,
        stop_tokens: Sequence[str],
        bos_token: str | None = None,
        markers_kept: Sequence[str] = (),
        grid_unit: int = 0,
    ) -> None:
        """`markers_kept` are special tokens that stay in a reply's text, such as those around a box.

        `grid_unit` converts a grid of `grids` to the height and width in `image_grid_thw`, which are so many
        times as large. It is 0 for a family that ignores `image_grid_thw`.
        """
        self.tokenizer = tokenizer
        self.options = options
        self.grid_unit = grid_unit
        self.placeholder_id = tokenizer.id_of(self.placeholder)
        self.bos_ids = [tokenizer.id_of(bos_token)] if bos_token else []
        self.kept_ids = frozenset(map(tokenizer.id_of, markers_kept))
        self.stop_ids = frozenset([*_declared_eos_ids(checkpoint), *map(tokenizer.id_of, stop_tokens)])
        if not self.stop_ids:
            raise CheckpointError(
                f"{checkpoint.folder} names no token that ends a reply: it lacks an eos_token"
            )

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, name):
            raise AttributeError(f"a processor is shared, so its {name} cannot be changed")
        super().__setattr__(name, value)

    @abstractmethod
    def render(self, turns: Sequence[Turn], *, open_reply: bool = True) -> list[str]:
        """Returns the prompt without BOS and with one marker per image, in pieces to tokenize apart.

        With `open_reply`, it ends with the start of the assistant's turn, like `add_generation_prompt`.
        """

    @abstractmethod
    def plan(self, size: tuple[int, int], options: OptionsT, image_count: int) -> ImagePlan:
        """Plans an image of this (width, height), in a prompt that has `image_count` images in all."""

    def graph_inputs(self, image: Image.Image, options: OptionsT) -> dict[str, Array]:
        """Returns the inputs of an exported encoder, for an image on its own."""
        return self.plan(image.size, options, 1).inputs(image)

    def grids(self, rows: int) -> list[tuple[int, int]]:
        """Returns the (columns, rows) of every grid that gives an image `rows` feature vectors."""
        return [(rows, 1)]

    def expansion(self, grid: tuple[int, int]) -> Expansion:
        """Returns the tokens of an image that has one of `grids`."""
        columns, rows = grid
        count = columns * rows
        return Expansion([self.placeholder_id] * count, np.arange(count), None)

    def hidden_ids(self, skip_special_tokens: bool | None) -> frozenset[int]:
        """Returns the tokens that a reply's text leaves out: by default, special ones not in `kept_ids`."""
        if skip_special_tokens is None:
            return self.tokenizer.special_ids - self.kept_ids
        if skip_special_tokens:
            return self.tokenizer.special_ids
        return frozenset()

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes, which may be part of a character. Ids past the vocabulary have none."""
        if self.tokenizer.backend.id_to_token(token) is None:
            return b""
        vocabulary = self.tokenizer.byte_vocabulary(min(self.stop_ids))
        # llguidance takes the byte 0xFF for a mark of its own, and gives nothing for it.
        return vocabulary.decode_bytes([token]) or b"\xff"


def rectangles(cells: int) -> list[tuple[int, int]]:
    """Returns the (columns, rows) of every grid that has this many cells."""
    return [(columns, cells // columns) for columns in range(1, cells + 1) if cells % columns == 0]


def stored_options(checkpoint: Checkpoint, schema: type[OptionsT], **defaults: Any) -> OptionsT:
    """Reads the options in a checkpoint's processor files, wherever its version of transformers put them."""
    processor_config = checkpoint.json("processor_config.json")
    stored = processor_config | checkpoint.json("preprocessor_config.json")
    nested = processor_config.get("image_processor")
    if isinstance(nested, dict):
        stored |= nested
    stored = schema.from_aliases(stored)
    known = {
        name: value for name, value in stored.items() if name in schema.model_fields and value is not None
    }
    return parse(schema, defaults | known, f"the processor settings of {checkpoint.folder}", CheckpointError)
