"""What a processor hands to an engine."""

from collections.abc import Mapping
from dataclasses import dataclass

from fastdeploy_vl.dtypes import Array


@dataclass(frozen=True)
class PromptImage:
    rows: Array  # the ascending places in the prompt that take this image's features, one each
    inputs: Mapping[str, Array]  # the image encoder's arguments
    key: bytes  # a hash of the inputs, so of the pixels and of every option that matters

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

    def images_in(self, start: int, end: int) -> list[PromptImage]:
        return [image for image in self.images if image.start < end and start < image.end]
