"""Defines the prompt that a processor hands to an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.inputs.embedding import Expansion
from fastdeploy_vl.inputs.pending import PendingImage


class Adapter(NamedTuple):
    """Names a LoRA adapter that an engine has loaded. The defaults stand for the base model."""

    number: int = -1
    digest: str = ""
    tower_digest: str = ""  # This hashes its changes to the image encoder, and is empty if it has none.


@dataclass(frozen=True)
class PromptImage:
    """An image at its place in a prompt."""

    offset: int  # Its expansion begins at this token of the prompt.
    expansion: Expansion
    key: bytes  # This hashes the image, every option that matters, and the caller's cache scope.
    # It has one of the next three.
    inputs: Mapping[str, Array] = field(default_factory=dict)  # These are the image encoder's arguments.
    features: Array | None = None
    pending: PendingImage | None = None
    adapter: int = -1  # This is the number of the adapter that encodes it.

    def decoded(self) -> "PromptImage":
        """Returns the image with the encoder's inputs in place of its pending file."""
        if self.pending is None:
            return self
        return replace(self, inputs=self.pending.take_inputs(), pending=None)

    @cached_property
    def rows(self) -> Array:
        """Returns the ascending places in the prompt that take this image's features, one each."""
        return self.offset + self.expansion.rows

    @property
    def start(self) -> int:
        return int(self.rows[0])

    @property
    def end(self) -> int:
        return int(self.rows[-1]) + 1


@dataclass(frozen=True)
class Prompt:
    """Holds the token ids, with every image expanded, and the images."""

    token_ids: list[int]
    images: tuple[PromptImage, ...] = ()
    cache_scope: bytes = b""  # Prompts share cached work only within one scope.
    adapter: int = -1

    def images_in(self, start: int, end: int) -> list[PromptImage]:
        """Returns the images that overlap this range of tokens."""
        return [image for image in self.images if image.start < end and start < image.end]

    def take_features(self, held: dict[bytes, Any], start: int, end: int) -> list[tuple[Array, Any]]:
        """Returns each image's rows among these tokens, with their features.

        `held` has the features by their images' keys. Those that no later token needs are removed from it.
        """
        taken = []
        for image in self.images_in(start, end):
            first, last = np.searchsorted(image.rows, [start, end]).tolist()
            if first < last:
                taken.append((image.rows[first:last], held[image.key][first:last]))
        still_needed = {image.key for image in self.images if image.end > end}
        for key in held.keys() - still_needed:
            del held[key]
        return taken

    def positions(self, start: int, end: int) -> Array:
        """Returns the rotary positions [3, end - start] of these tokens, also past the prompt's end.

        They count the tokens, except that an image may bring its own; counting resumes above its largest.
        """
        positions = np.arange(start, end)[None].repeat(3, axis=0)
        lag = 0  # The images so far have this many more tokens than positions.
        for image in self.images:
            image_positions = image.expansion.positions
            if image_positions is None:
                continue
            num_tokens = image_positions.shape[1]
            # The image's tokens from `low` to `high` lie within the range. There may be none.
            low = min(max(image.offset, start), end)
            high = min(max(image.offset + num_tokens, start), end)
            in_range = image_positions[:, low - image.offset : high - image.offset]
            positions[:, low - start : high - start] = image.offset - lag + in_range

            num_positions = int(image_positions.max()) + 1
            image_lag = num_tokens - num_positions
            positions[:, high - start :] -= image_lag
            lag += image_lag
        return positions
