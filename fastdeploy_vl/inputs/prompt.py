"""What a processor hands to an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.inputs.embedding import Expansion
from fastdeploy_vl.inputs.pending import PendingImage


class Adapter(NamedTuple):
    """One that an engine has loaded. The defaults are the base model."""

    number: int = -1
    digest: str = ""
    tower_digest: str = ""  # empty if it leaves the image encoder alone


@dataclass(frozen=True)
class PromptImage:
    offset: int  # where its expansion begins in the prompt
    expansion: Expansion
    key: bytes  # a hash of the image, of every option that matters, and of the caller's cache scope
    # One of these three:
    inputs: Mapping[str, Array] = field(default_factory=dict)  # the image encoder's arguments
    features: Array | None = None
    pending: PendingImage | None = None
    adapter: int = -1  # that encodes it

    def decoded(self) -> "PromptImage":
        return replace(self, inputs=self.pending.take_inputs(), pending=None) if self.pending else self

    @cached_property
    def rows(self) -> Array:
        """The ascending places in the prompt that take this image's features, one each."""
        return self.offset + self.expansion.rows

    @property
    def start(self) -> int:
        return int(self.rows[0])

    @property
    def end(self) -> int:
        return int(self.rows[-1]) + 1


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    images: tuple[PromptImage, ...] = ()
    cache_scope: bytes = b""  # prompts share cached work only within one
    adapter: int = -1

    def images_in(self, start: int, end: int) -> list[PromptImage]:
        return [image for image in self.images if image.start < end and start < image.end]

    def take_features(self, held: dict[bytes, Any], start: int, end: int) -> list[tuple[Array, Any]]:
        """The image rows among these tokens, each run with its features. Lets go of images that are past."""
        taken = []
        for image in self.images_in(start, end):
            first, last = np.searchsorted(image.rows, [start, end]).tolist()
            if first < last:
                taken.append((image.rows[first:last], held[image.key][first:last]))
        for key in held.keys() - {image.key for image in self.images if image.end > end}:
            del held[key]
        return taken

    def positions(self, start: int, end: int) -> Array:
        """[3, end - start] rotary positions, also past the prompt's end.

        They count the tokens, except that an image may bring its own; counting resumes above its largest.
        """
        positions, shift = np.arange(start, end)[None].repeat(3, axis=0), 0
        for image in self.images:
            if (own := image.expansion.positions) is not None:
                first, last = image.offset, image.offset + own.shape[1]
                low, high = (min(max(edge, start), end) for edge in (first, last))
                positions[:, low - start : high - start] = first + shift + own[:, low - first : high - first]
                saved = own.shape[1] - int(own.max()) - 1
                positions[:, high - start :] -= saved
                shift -= saved
        return positions
