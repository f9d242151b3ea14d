"""The rows that images fill in a worker's next step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_array, to_tensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.inputs.prompt import Prompt, PromptImage
from fastdeploy_vl.models.features import ImageFeatures

ImageRows = tuple[Tensor, Tensor]  # which packed rows, and their features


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
    def __init__(self, features: ImageFeatures, rows_at_once: int) -> None:
        """Several requests' images are encoded together, while they fill at most `rows_at_once`."""
        self._features, self._rows_at_once = features, rows_at_once
        self._held: dict[int, dict[bytes, Tensor]] = {}  # by slot: features that later chunks need
        self._pending: dict[int, list[tuple[Array, Tensor]]] = {}  # by slot: the next step's

    def forget(self, slot: int) -> None:
        self._held.pop(slot, None)
        self._pending.pop(slot, None)

    def add(self, chunks: Sequence[Chunk]) -> None:
        for group in self._groups([chunk for chunk in chunks if chunk.images]):
            known = {key: rows for chunk in group for key, rows in self._held.get(chunk.slot, {}).items()}
            images = [image for chunk in group for image in chunk.images]
            self._features.keep(known, self._features.encode(self._features.provide_known(known, images)))
            for chunk in group:
                held = self._held[chunk.slot] = dict(known)  # taking lets go of the others' images
                parts = chunk.prompt.take_features(held, chunk.start, chunk.end)
                # A copy, since after a prefix hit a few rows would keep a whole image's alive.
                self._pending[chunk.slot] = [(rows - chunk.start, part.clone()) for rows, part in parts]

    def features_of(self, images: Sequence[PromptImage]) -> list[Array]:
        """In float32, on the host."""
        known: dict[bytes, Tensor] = {}
        self._features.keep(known, self._features.encode(self._features.provide_known(known, images)))
        return [to_array(known[image.key]).astype(FLOAT32) for image in images]

    def take(self, starts: Tensor) -> ImageRows | None:
        """For one step, given where each slot's tokens begin in it."""
        pending, self._pending = self._pending, {}
        parts = [(slot, *part) for slot, own in pending.items() for part in own]
        if not parts:
            return None
        slots = np.concatenate([np.full(len(rows), slot) for slot, rows, _ in parts])
        rows = np.concatenate([rows for _, rows, _ in parts])
        slots, rows = to_tensor(np.stack([slots, rows]).astype(np.int32), paddle.get_device()).unbind()
        return paddle.gather(starts, slots) + rows, paddle.concat([features for *_, features in parts])

    def _groups(self, chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        group: list[Chunk] = []
        for chunk in chunks:
            images = [image for member in (*group, chunk) for image in member.images]
            if group and sum(len(image.rows) for image in images) > self._rows_at_once:
                yield group
                group = []
            group.append(chunk)
        if group:
            yield group
