"""From messages, text or token ids to a prompt. Its cost is checked before a pixel is decoded."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.embedding import are_features
from fastdeploy_vl.inputs.features import FeatureRules
from fastdeploy_vl.inputs.images import ImageFile
from fastdeploy_vl.inputs.messages import Ending, Messages, parse_messages
from fastdeploy_vl.inputs.pending import PendingImage
from fastdeploy_vl.inputs.processor import ImagePlan, Options, Processor
from fastdeploy_vl.inputs.prompt import Adapter, Prompt, PromptImage

Overrides: TypeAlias = Mapping[str, Any] | None  # mm_processor_kwargs

_END_MARK = "\U0010fffd"  # of private use; it shows where a template has put the end of a text
_MAX_CHARACTERS_PER_TOKEN = 32  # on average over a whole context; ordinary text has about 4
_CHARACTERS_ALWAYS_TRIED = 1 << 20


@dataclass(frozen=True)
class Caller:
    """What someone may bring. The default is a program of the user's own, which may open anything."""

    access: ImageAccess | None = None
    max_image_pixels: int | None = None  # after resizing
    cache_scope: bytes = b""  # callers share cached work only within one


@dataclass(frozen=True)
class PromptBuilder:
    processor: Processor[Any]
    options: Options
    context: int
    caller: Caller = Caller()
    features: FeatureRules = field(default_factory=FeatureRules)
    adapter: Adapter = field(default_factory=Adapter)

    def overridden(self, overrides: Overrides) -> "PromptBuilder":
        return replace(self, options=self.options.overridden(overrides))

    def from_messages(self, messages: Messages, ending: Ending = Ending.REPLY) -> Prompt:
        if isinstance(messages, list | tuple) and len(messages) >= self.context:
            raise self._too_long(f"{len(messages)} messages")
        turns, images = parse_messages(messages, self.processor.marker)
        self._check_characters([part for turn in turns for part in turn.parts if isinstance(part, str)])
        if ending is not Ending.CONTINUED:
            return self.from_text(self.processor.render(turns, open_reply=ending is Ending.REPLY), images)
        *parts, end = turns[-1].parts or ("",)  # a template may put a space between two texts
        marked = (end + _END_MARK,) if isinstance(end, str) else (end, _END_MARK)
        turns[-1] = replace(turns[-1], parts=(*parts, *marked))
        *pieces, last = self.processor.render(turns, open_reply=False)
        return self.from_text([*pieces, last.rpartition(_END_MARK)[0]], images)

    def from_text(self, pieces: Sequence[str], images: Sequence[Any], *, add_bos: bool = True) -> Prompt:
        ids = self.text_ids(pieces, add_bos=add_bos)
        if (count := ids.count(self.processor.placeholder_id)) != len(images):
            raise self._mismatch(count, len(images))
        return self.from_ids(ids, images)

    def text_ids(self, pieces: Sequence[str], *, add_bos: bool = True) -> list[int]:
        self._check_characters(pieces)
        tokenizer, bos, ids = self.processor.tokenizer, self.processor.bos_ids, list[int]()
        for piece in pieces:
            if len(ids) > self.context or tokenizer.certainly_exceeds(piece, self.context):
                raise self._too_long(f"over {self.context} tokens")
            ids += tokenizer.encode(piece)
        return bos + ids if add_bos and ids[: len(bos)] != bos else ids

    def from_ids(self, ids: list[int], images: Sequence[Any]) -> Prompt:
        """`ids` have one placeholder per image, or are expanded. Without images they are taken as is."""
        placeholder = self.processor.placeholder_id
        places = np.flatnonzero(np.equal(ids, placeholder)).tolist()
        if len(places) < len(images):
            raise self._mismatch(len(places), len(images))
        token_ids, placed, cursor, used = list[int](), list[PromptImage](), 0, 0
        for number, source in enumerate(images, 1):
            found = []
            for image in self._possible_forms(source, f"image {number}", len(images)):
                old = image.expansion.token_ids if len(places) > len(images) else [placeholder]
                start = places[used] - old.index(placeholder) if used < len(places) else -1
                found += (
                    [(image, old, start)] if start >= cursor and ids[start : start + len(old)] == old else []
                )
                if len(found) > 1:
                    raise InputError(
                        f"image {number}: bare features do not tell the image's shape, which this model "
                        "needs: pass an ImageEmbedding, or "
                        "{'image_embeds': features, 'image_grid_thw': [1, rows, columns]}"
                    )
            if not found:
                hint = f"; image {number} takes 1, or {len(image.rows)} when expanded"
                raise self._mismatch(len(places), len(images), hint)
            [(image, old, start)] = found
            new = image.expansion.token_ids
            token_ids += ids[cursor:start] + new
            cursor, used = start + len(old), used + old.count(placeholder)
            if (length := len(token_ids) + len(ids) - cursor) >= self.context:
                raise self._too_long(f"{'' if number == len(images) else 'at least '}{length} tokens")
            placed.append(replace(image, offset=len(token_ids) - len(new)))
        if images and used < len(places):
            raise self._mismatch(len(places), len(images))
        token_ids += ids[cursor:]
        if len(token_ids) >= self.context:
            raise self._too_long(f"{len(token_ids)} tokens")
        if not token_ids:
            raise InputError("the prompt is empty")
        scope = self.caller.cache_scope + f"\0{self.adapter.digest}".encode() * bool(self.adapter.digest)
        return Prompt(token_ids, tuple(map(self._keyed, placed)), scope, self.adapter.number)

    def without_prompt(self, source: Any, label: str) -> list[PromptImage]:
        """An image by itself and, if that differs, as it is among many."""
        if are_features(source):
            raise InputError(f"{label} is an embedding already")
        forms = self._forms(source, label, [count for count in (1, self.processor.many_images) if count])
        if (length := len(forms[0].expansion.token_ids)) >= self.context:
            raise self._too_long(f"{length} tokens for {label} alone")
        return list(map(self._keyed, forms))

    def largest_image(self, pixels: int) -> PromptImage:
        """About the largest that a request can bring, with any options, within so many pixels."""
        options = self.options.for_largest_image(pixels)
        sides = [round(64 * 1.02**step) for step in range(256)]  # up to 10,000
        sizes = [(side, side // ratio) for side in sides for ratio in (1, 9)]
        lengths = {size: len(self.processor.plan(size, options, 1).expansion.token_ids) for size in sizes}
        size = max(sizes, key=lambda size: lengths[size] if lengths[size] < self.context else 0)
        plan = self.processor.plan(size, options, 1)
        return PromptImage(0, plan.expansion, b"", plan.inputs(Image.new("RGB", size)))

    def _forms(self, source: Any, label: str, counts: Sequence[int]) -> list[PromptImage]:
        """The image as it is in prompts with each of these numbers of images."""
        file = ImageFile(source, label, self.caller.access)
        return [
            self._planned(file, self.processor.plan(file.size, self.options, count), label)
            for count in counts
        ]

    def _possible_forms(self, source: Any, label: str, count: int) -> Iterator[PromptImage]:
        """One, except for bare features that several grids would give. The prompt has `count` images."""
        if not are_features(source):
            return iter(self._forms(source, label, [count]))
        many = count >= (self.processor.many_images or np.inf)
        try:
            features, expansions = self.features.checked(
                source, self.processor, many=many, max_rows=self.context
            )
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
        key = self._key({"features": features})
        grids = (
            (own, b"" if own.positions is None else own.positions[:, -1].astype(int).tobytes())
            for own in expansions
        )
        return (
            PromptImage(0, own, hashlib.sha256(key + grid).digest(), features=features) for own, grid in grids
        )

    def _planned(self, file: ImageFile, plan: ImagePlan, label: str) -> PromptImage:
        if (most := self.caller.max_image_pixels) and plan.pixels > most:
            raise InputError(
                f"{label}: these options resize it to {plan.pixels:,} pixels, "
                f"and the limit is {most:,} (--max-image-pixels)"
            )
        key = b""
        if isinstance(file.content, bytes):
            key = self._key({f"{self.options!r}{plan.pixels}": np.frombuffer(file.content, np.uint8)})
        adapter = self.adapter.number if self.adapter.tower_digest else -1
        return PromptImage(0, plan.expansion, key, pending=PendingImage(file, plan), adapter=adapter)

    def _keyed(self, image: PromptImage) -> PromptImage:
        """A PIL image has no file to wait as, and its owner may change it. So it is resized at once."""
        return image if image.key else replace(done := image.decoded(), key=self._key(done.inputs))

    def _key(self, arrays: Mapping[str, Array]) -> bytes:
        digest = hashlib.sha256(
            hashlib.sha256(self.caller.cache_scope).digest() + self.adapter.tower_digest.encode()
        )
        for name, array in arrays.items():
            digest.update(f"{name}{array.shape}{array.dtype}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.digest()

    def _check_characters(self, texts: Sequence[str]) -> None:
        most = max(self.context * _MAX_CHARACTERS_PER_TOKEN, _CHARACTERS_ALWAYS_TRIED)
        if (characters := sum(map(len, texts))) > most:
            raise self._too_long(f"{characters} characters")

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"the prompt is too long: it has {size}, and the context (max_model_len) "
            f"holds {self.context} tokens, the reply included"
        )

    def _mismatch(self, placeholders: int, images: int, hint: str = "") -> InputError:
        name = self.processor.placeholder
        return InputError(f"the prompt has {placeholders} {name} placeholder(s) but {images} image(s){hint}")
