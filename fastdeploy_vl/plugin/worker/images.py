"""Encodes images, and keeps the rows that they fill in a worker's next step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_array, to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.inputs.prompt import Prompt, PromptImage
from fastdeploy_vl.models.features import ImageFeatures

ImageRows = tuple[Tensor, Tensor]  # These are the indices of rows in the packed step, and their features.


@dataclass(frozen=True)
class Chunk:
    """The part of a prompt that a slot reads next."""

    slot: int
    prompt: Prompt
    start: int
    end: int

    @property
    def images(self) -> list[PromptImage]:
        return self.prompt.images_in(self.start, self.end)


class StepImages:
    """The image features of each slot, from their encoding until the step that reads them."""

    def __init__(self, features: ImageFeatures, max_group_rows: int) -> None:
        """Several requests' images are encoded together, while they fill at most `max_group_rows`."""
        self._features = features
        self._max_group_rows = max_group_rows
        # This has the features that a slot's later chunks need, by the images' keys.
        self._held: dict[int, dict[bytes, Tensor]] = {}
        # This has a slot's part of the next step: rows counted from the chunk's start, and their features.
        self._pending: dict[int, list[tuple[Array, Tensor]]] = {}

    def forget(self, slot: int) -> None:
        self._held.pop(slot, None)
        self._pending.pop(slot, None)

    def add(self, chunks: Sequence[Chunk]) -> None:
        """Encodes the chunks' images, and sets aside their rows for the next step."""
        with_images = [chunk for chunk in chunks if chunk.images]
        for group in self._groups(with_images):
            known: dict[bytes, Tensor] = {}
            for chunk in group:
                known.update(self._held.get(chunk.slot, {}))
            self._encode_missing(known, _images_of(group))
            for chunk in group:
                # Each slot starts with all of the group's features. Taking its own lets go of the others'.
                held = dict(known)
                self._held[chunk.slot] = held
                parts = chunk.prompt.take_features(held, chunk.start, chunk.end)
                # They are copied, since after a prefix hit a few rows would keep a whole image's alive.
                self._pending[chunk.slot] = [(rows - chunk.start, part.clone()) for rows, part in parts]

    def features_of(self, images: Sequence[PromptImage]) -> list[Array]:
        """Returns the images' features in float32, on the host."""
        known: dict[bytes, Tensor] = {}
        self._encode_missing(known, images)
        return [to_array(known[image.key]).astype(FLOAT32) for image in images]

    def take(self, starts: Tensor) -> ImageRows | None:
        """Hands over the next step's rows. `starts` says where each slot's tokens begin in that step."""
        pending = self._pending
        self._pending = {}
        slots = []
        rows = []
        features = []
        for slot, parts in pending.items():
            for part_rows, part_features in parts:
                slots.append(np.full(len(part_rows), slot))
                rows.append(part_rows)
                features.append(part_features)
        if not features:
            return None
        indices = np.stack([np.concatenate(slots), np.concatenate(rows)]).astype(np.int32)
        slot_of_row, row_in_chunk = to_tensor(indices, paddle.get_device()).unbind()
        return paddle.gather(starts, slot_of_row) + row_in_chunk, paddle.concat(features)

    def _encode_missing(self, known: dict[bytes, Tensor], images: Sequence[PromptImage]) -> None:
        """Adds the images' features to `known`. It encodes only those that are not at hand."""
        missing = self._features.take_cached(known, images)
        encoded = self._features.encode(missing)
        self._features.keep(known, encoded)

    def _groups(self, chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        """Yields runs of chunks whose images are encoded together."""
        group: list[Chunk] = []
        for chunk in chunks:
            rows = sum(len(image.rows) for image in _images_of([*group, chunk]))
            if group and rows > self._max_group_rows:
                yield group
                group = []
            group.append(chunk)
        if group:
            yield group


def _images_of(chunks: Sequence[Chunk]) -> list[PromptImage]:
    return [image for chunk in chunks for image in chunk.images]
