"""Builds a prompt from messages, text or token ids. Its cost is checked before a pixel is decoded.

Each image's placeholder token is replaced with its expansion: all the tokens that the image takes up.
An image comes as a picture, as an `ImageEmbedding`, or as bare features, which are the image encoder's output
without the expansion. A form is one way in which an image can enter a prompt. There can be several, since
some models treat an image differently among many, and bare features may fit more than one grid.
An image's key is the hash under which its features are cached.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.embedding import Expansion, are_features
from fastdeploy_vl.inputs.features import FeatureRules
from fastdeploy_vl.inputs.images import ImageFile
from fastdeploy_vl.inputs.messages import Ending, Messages, Turn, parse_messages
from fastdeploy_vl.inputs.pending import PendingImage
from fastdeploy_vl.inputs.processor import ImagePlan, Options, Processor
from fastdeploy_vl.inputs.prompt import Adapter, Prompt, PromptImage

Overrides: TypeAlias = Mapping[str, Any] | None  # This is a request's `mm_processor_kwargs`.

_END_MARK = "\U0010fffd"  # This private-use character shows where a template has put the end of a text.
_MAX_CHARACTERS_PER_TOKEN = 32  # This is an average over a whole context. Ordinary text has about 4.
_CHARACTERS_ALWAYS_TRIED = 1 << 20  # A text of up to this length is tokenized, however small the context.

# The search for the largest image tries these widths, from 64 to about 10,000 pixels, in these shapes.
_TRIAL_WIDTHS = [round(64 * 1.02**step) for step in range(256)]
_TRIAL_ASPECT_RATIOS = (1, 9)


@dataclass(frozen=True)
class Caller:
    """Holds the limits on a caller's images. The default is for the user's own program, and has none."""

    access: ImageAccess | None = None
    max_image_pixels: int | None = None  # They count after resizing.
    cache_scope: bytes = b""  # Callers share cached work only within one scope.


class _GivenIds:
    """Walks through a caller's token ids, from one image's tokens to the next's."""

    def __init__(self, ids: list[int], placeholder_id: int, num_images: int) -> None:
        self._ids = ids
        self._placeholder_id = placeholder_id
        self._places: list[int] = np.flatnonzero(np.equal(ids, placeholder_id)).tolist()
        self._cursor = 0
        self.num_images = num_images
        self.num_placeholders = len(self._places)
        self.num_placeholders_taken = 0

    @property
    def num_tokens_left(self) -> int:
        return len(self._ids) - self._cursor

    def find(self, expansion: Expansion) -> slice | None:
        """Returns where the next image's tokens lie, or None if they do not fit this expansion."""
        if self.num_placeholders_taken >= self.num_placeholders:
            return None
        # With more placeholders than images, the caller has already expanded each image.
        are_expanded = self.num_placeholders > self.num_images
        expected = expansion.token_ids if are_expanded else [self._placeholder_id]
        next_placeholder = self._places[self.num_placeholders_taken]
        start = next_placeholder - expected.index(self._placeholder_id)
        span = slice(start, start + len(expected))
        if start >= self._cursor and self._ids[span] == expected:
            return span
        return None

    def take_through(self, span: slice) -> list[int]:
        """Moves past an image's tokens, and returns the ids that came before them."""
        before = self._ids[self._cursor : span.start]
        self._cursor = span.stop
        self.num_placeholders_taken += self._ids[span].count(self._placeholder_id)
        return before

    def rest(self) -> list[int]:
        return self._ids[self._cursor :]


@dataclass(frozen=True)
class PromptBuilder:
    """Builds the prompts of one model, for one caller and one adapter."""

    processor: Processor[Any]
    options: Options
    context: int  # A prompt and its reply may have this many tokens together.
    caller: Caller = Caller()
    features: FeatureRules = field(default_factory=FeatureRules)
    adapter: Adapter = field(default_factory=Adapter)

    def overridden(self, overrides: Overrides) -> "PromptBuilder":
        """Returns a builder that has a request's own image options."""
        return replace(self, options=self.options.overridden(overrides))

    def from_messages(self, messages: Messages, ending: Ending = Ending.REPLY) -> Prompt:
        """Builds a prompt from a conversation, in the family's chat format."""
        if isinstance(messages, list | tuple) and len(messages) >= self.context:
            raise self._too_long(f"{len(messages)} messages")
        turns, images = parse_messages(messages, self.processor.marker)
        self._check_characters(_texts_in(turns))
        if ending is Ending.CONTINUED:
            pieces = self._render_to_last_text(turns)
        else:
            pieces = self.processor.render(turns, open_reply=ending is Ending.REPLY)
        return self.from_text(pieces, images)

    def from_text(self, pieces: Sequence[str], images: Sequence[Any], *, add_bos: bool = True) -> Prompt:
        """Builds a prompt from formatted text that has one placeholder for each image."""
        ids = self.text_ids(pieces, add_bos=add_bos)
        num_placeholders = ids.count(self.processor.placeholder_id)
        if num_placeholders != len(images):
            raise self._mismatch(num_placeholders, len(images))
        return self.from_ids(ids, images)

    def text_ids(self, pieces: Sequence[str], *, add_bos: bool = True) -> list[int]:
        """Tokenizes each piece by itself, and joins the ids. A text that has its BOS gets no second one."""
        self._check_characters(pieces)
        tokenizer = self.processor.tokenizer
        ids: list[int] = []
        for piece in pieces:
            if len(ids) > self.context or tokenizer.certainly_exceeds(piece, self.context):
                raise self._too_long(f"over {self.context} tokens")
            ids += tokenizer.encode(piece)
        bos_ids = self.processor.bos_ids
        if add_bos and ids[: len(bos_ids)] != bos_ids:
            return bos_ids + ids
        return ids

    def from_ids(self, ids: list[int], images: Sequence[Any]) -> Prompt:
        """Builds a prompt from ids that have one placeholder for each image, or that are expanded already.

        Without images the ids are taken as they are.
        """
        token_ids, placed = self._expand_images(ids, images)
        if len(token_ids) >= self.context:
            raise self._too_long(f"{len(token_ids)} tokens")
        if not token_ids:
            raise InputError("the prompt is empty")
        cache_scope = self.caller.cache_scope
        if self.adapter.digest:
            cache_scope += f"\0{self.adapter.digest}".encode()
        keyed = tuple(self._with_key(image) for image in placed)
        return Prompt(token_ids, keyed, cache_scope, self.adapter.number)

    def image_forms(self, source: Any, label: str) -> list[PromptImage]:
        """Returns an image as it is by itself and, if that differs, as it is among many."""
        if are_features(source):
            raise InputError(f"{label} is an embedding already")
        image_counts = [1]
        if self.processor.many_images:
            image_counts.append(self.processor.many_images)
        forms = self._file_forms(source, label, image_counts)
        length = len(forms[0].expansion.token_ids)
        if length >= self.context:
            raise self._too_long(f"{length} tokens for {label} alone")
        return [self._with_key(form) for form in forms]

    def largest_image(self, pixels: int) -> PromptImage:
        """Returns about the largest image that a request can bring, with any options, in this many pixels."""
        options = self.options.for_largest_image(pixels)

        def tokens_if_it_fits(size: tuple[int, int]) -> int:
            length = len(self.processor.plan(size, options, 1).expansion.token_ids)
            return length if length < self.context else 0

        sizes = [(width, width // ratio) for width in _TRIAL_WIDTHS for ratio in _TRIAL_ASPECT_RATIOS]
        size = max(sizes, key=tokens_if_it_fits)
        plan = self.processor.plan(size, options, 1)
        return PromptImage(0, plan.expansion, b"", plan.inputs(Image.new("RGB", size)))

    def _render_to_last_text(self, turns: list[Turn]) -> list[str]:
        """Renders a conversation, and cuts off what the template puts after the last message's content."""
        last_turn = turns[-1]
        parts = list(last_turn.parts)
        if parts and isinstance(parts[-1], str):
            parts[-1] += _END_MARK  # As a part of its own, a template might put a space before it.
        else:
            parts.append(_END_MARK)
        marked_turns = [*turns[:-1], replace(last_turn, parts=tuple(parts))]
        *pieces, last_piece = self.processor.render(marked_turns, open_reply=False)
        before_mark, _, _ = last_piece.rpartition(_END_MARK)
        return [*pieces, before_mark]

    def _expand_images(self, ids: list[int], images: Sequence[Any]) -> tuple[list[int], list[PromptImage]]:
        """Returns the ids with every image expanded, and the images with their offsets in those ids."""
        given = _GivenIds(ids, self.processor.placeholder_id, len(images))
        if given.num_placeholders < len(images):
            raise self._mismatch(given.num_placeholders, len(images))

        token_ids: list[int] = []
        placed: list[PromptImage] = []
        for number, source in enumerate(images, 1):
            image, span = self._find_next_image(given, source, f"image {number}")
            token_ids += given.take_through(span)
            offset = len(token_ids)
            token_ids += image.expansion.token_ids
            length = len(token_ids) + given.num_tokens_left
            if length >= self.context:
                at_least = "" if number == len(images) else "at least "
                raise self._too_long(f"{at_least}{length} tokens")
            placed.append(replace(image, offset=offset))

        if images and given.num_placeholders_taken < given.num_placeholders:
            raise self._mismatch(given.num_placeholders, len(images))
        token_ids += given.rest()
        return token_ids, placed

    def _find_next_image(self, given: _GivenIds, source: Any, label: str) -> tuple[PromptImage, slice]:
        """Returns the one form of the image that fits the given ids, and where it lies in them."""
        found = None
        for form in self._possible_forms(source, label, given.num_images):
            span = given.find(form.expansion)
            if span is None:
                continue
            if found is not None:
                raise InputError(
                    f"{label}: bare features do not tell the image's shape, which this model "
                    "needs: pass an ImageEmbedding, or "
                    "{'image_embeds': features, 'image_grid_thw': [1, rows, columns]}"
                )
            found = (form, span)
        if found is None:
            hint = f"; {label} takes 1, or {len(form.rows)} when expanded"
            raise self._mismatch(given.num_placeholders, given.num_images, hint)
        return found

    def _possible_forms(self, source: Any, label: str, image_count: int) -> Iterable[PromptImage]:
        """Returns the image's forms in a prompt of `image_count` images.

        There is just one, except for bare features that several grids would give.
        """
        if are_features(source):
            return self._feature_forms(source, label, image_count)
        return self._file_forms(source, label, [image_count])

    def _file_forms(self, source: Any, label: str, image_counts: Sequence[int]) -> list[PromptImage]:
        """Returns the image as it is in prompts with each of these numbers of images."""
        file = ImageFile(source, label, self.caller.access)
        forms = []
        for image_count in image_counts:
            plan = self.processor.plan(file.size, self.options, image_count)
            forms.append(self._pending_image(file, plan, label))
        return forms

    def _feature_forms(self, source: Any, label: str, image_count: int) -> Iterator[PromptImage]:
        """Yields the features once for each expansion that they may have."""
        many = image_count >= (self.processor.many_images or np.inf)
        try:
            features, expansions = self.features.checked(
                source, self.processor, many=many, max_rows=self.context
            )
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
        features_key = self._cache_key({"features": features})
        for expansion in expansions:
            grid = b""
            if expansion.positions is not None:  # The last token's position tells the grid's shape.
                grid = expansion.positions[:, -1].astype(int).tobytes()
            key = hashlib.sha256(features_key + grid).digest()
            yield PromptImage(0, expansion, key, features=features)

    def _pending_image(self, file: ImageFile, plan: ImagePlan, label: str) -> PromptImage:
        """Returns an image that is not decoded yet. Only a file's bytes give it a key at this point."""
        max_pixels = self.caller.max_image_pixels
        if max_pixels and plan.pixels > max_pixels:
            raise InputError(
                f"{label}: these options resize it to {plan.pixels:,} pixels, "
                f"and the limit is {max_pixels:,} (--max-image-pixels)"
            )
        key = b""
        if isinstance(file.content, bytes):
            settings = f"{self.options!r}{plan.pixels}"
            key = self._cache_key({settings: np.frombuffer(file.content, np.uint8)})
        adapter = self.adapter.number if self.adapter.tower_digest else -1  # -1 is the base encoder.
        return PromptImage(0, plan.expansion, key, pending=PendingImage(file, plan), adapter=adapter)

    def _with_key(self, image: PromptImage) -> PromptImage:
        """Gives a PIL image its key, from its resized pixels.

        Such an image has no file to decode later, and its owner may change it. So it is resized at once.
        """
        if image.key:
            return image
        decoded = image.decoded()
        return replace(decoded, key=self._cache_key(decoded.inputs))

    def _cache_key(self, arrays: Mapping[str, Array]) -> bytes:
        """Hashes named arrays, with the caller's cache scope and the adapter's changes to the encoder."""
        scope_digest = hashlib.sha256(self.caller.cache_scope).digest()
        digest = hashlib.sha256(scope_digest + self.adapter.tower_digest.encode())
        for name, array in arrays.items():
            digest.update(f"{name}{array.shape}{array.dtype}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.digest()

    def _check_characters(self, texts: Sequence[str]) -> None:
        """Rejects texts that are too long to be worth tokenizing."""
        max_characters = max(self.context * _MAX_CHARACTERS_PER_TOKEN, _CHARACTERS_ALWAYS_TRIED)
        characters = sum(map(len, texts))
        if characters > max_characters:
            raise self._too_long(f"{characters} characters")

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"the prompt is too long: it has {size}, and the context (max_model_len) "
            f"holds {self.context} tokens, the reply included"
        )

    def _mismatch(self, placeholders: int, images: int, hint: str = "") -> InputError:
        name = self.processor.placeholder
        return InputError(f"the prompt has {placeholders} {name} placeholder(s) but {images} image(s){hint}")


def _texts_in(turns: Sequence[Turn]) -> list[str]:
    texts: list[str] = []
    for turn in turns:
        texts.extend(part for part in turn.parts if isinstance(part, str))
    return texts
