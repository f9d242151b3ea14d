"""Asks a model for a document's fields: all at once as JSON, or one by itself."""

import contextlib
import json
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pydantic_core
from PIL import Image

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.fields.schema import Field, Schema
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.models.recipe import Answer, Question, Region, scaled, within_limit

_IMAGE_TOKENS = 2200  # A question leaves this much room for a page's image.
_BYTES_PER_TOKEN = 2  # No tokenizer needs more tokens for a text.
_MIN_WINDOW_BYTES = 500
_MAX_WINDOW_BYTES = 24_000
_MAX_REPLY_TOKENS = 2000
_VALUE_TOKENS = 48  # A short value takes at most this many, with its name.
_MAX_ANSWER_LENGTH = 200
_PAGE_MODEL_SIDE = 1024  # Page models take images at full size, and here they have the text anyway.

_PROSE_WORDS = {"summary", "description", "abstract", "note", "notes", "terms", "comment", "comments", "text"}
_MARKER_START = re.compile(r"<(?=[|\w\uff5c/])")
_TOO_LONG = re.compile("too long|context|length")


class Draft(NamedTuple):
    """The model's JSON for one part of the document."""

    values: dict[str, Any]
    is_cut_off: bool


class Questions:
    """A model, and the document that it is asked about."""

    def __init__(
        self, asker: Asker, schema: Schema, texts: Mapping[int, str], upright: Callable[[int], Page] | None
    ) -> None:
        """`texts` has each page's text. With `upright`, which gives a page, the model sees an image too."""
        self._asker = asker
        self._schema = schema
        self._texts = texts
        self._upright = upright
        self._shown: dict[int, Image.Image] = {}
        self._reply_tokens = min(asker.backend.context // 4, _MAX_REPLY_TOKENS)

    @property
    def are_understood(self) -> bool:
        """A page model follows no instructions. Its JSON is a guess, and it answers no question."""
        return self._asker.recipe.follows_instructions

    def drafts(self, members: Sequence[Field]) -> list[Draft]:
        """Has the model fill in some of the schema's own members, for each part of the text in turn."""
        if not members:
            return []
        return [draft for page, text in self._windows() for draft in self._drafts(page, text, members)]

    def short_answer(self, field: Field, page: int) -> str | None:
        """Small models answer a question about an image far better than they fill in JSON."""
        if self._upright is None or not self.are_understood:
            return None
        about = f" ({field.description})" if field.description else ""
        prompt = f"What is the {field.words}{about}? If the document does not give it, answer none."
        answer = self._ask(page, f"{prompt}\nGive a very brief answer.", _VALUE_TOKENS)
        text = answer.text.strip()
        is_short = len(text) <= _MAX_ANSWER_LENGTH and "\n" not in text and "{" not in text
        return text if is_short and not answer.is_unfinished else None

    def forced_value(self, field: Field) -> Any:
        """Asks for a field alone, and does not let the model say that it is absent."""
        page, text = next(self._windows())
        answer = self._ask(page, _prompt(text, [field]), self._reply_tokens, self._schema.strict_for(field))
        return _object_in(answer).get(field.path[-1])

    def _drafts(self, page: int, text: str, members: Sequence[Field]) -> Iterator[Draft]:
        fields = [leaf for member in members for leaf in member.leaves()]
        are_short = all(field.type and field.words.rpartition(" ")[2] not in _PROSE_WORDS for field in fields)
        max_tokens = self._reply_tokens
        if are_short:
            max_tokens = min(max_tokens, _VALUE_TOKENS * (len(fields) + 1))
        try:
            answer = self._ask(page, _prompt(text, fields), max_tokens, self._schema.strict_with(members))
        except InputError as error:
            if len(text) < _MIN_WINDOW_BYTES or not _TOO_LONG.search(str(error)):
                raise
            middle = text.rfind("\n", 0, len(text) // 2) + 1 or len(text) // 2
            yield from self._drafts(page, text[:middle], members)
            yield from self._drafts(page, text[middle:], members)
        else:
            if self._upright is None and "{" not in answer.text:
                raise FastDeployVLError(f"the fields model gave no JSON, but {brief(answer.text)}")
            yield Draft(_object_in(answer), answer.is_unfinished)

    def _windows(self) -> Iterator[tuple[int, str]]:
        """Yields as much of the text as a question has room for, with the page on which it begins."""
        free_tokens = self._asker.backend.context - self._reply_tokens
        if self._upright:
            free_tokens -= _IMAGE_TOKENS
        room = min(max(_BYTES_PER_TOKEN * free_tokens, 2 * _MIN_WINDOW_BYTES), _MAX_WINDOW_BYTES)

        held: list[str] = []
        first_page = size = 0
        for page, text in self._texts.items():
            for line in _short_lines(text):
                if held and size + len(line.encode()) > room:
                    yield first_page, "\n".join(held)
                    held = []
                if not held:
                    first_page = page
                    size = 0
                held.append(line)
                size += len(line.encode()) + 1
        if held:
            yield first_page, "\n".join(held)

    def _ask(
        self, page: int, prompt: str, max_tokens: int, schema: Mapping[str, Any] | None = None
    ) -> Answer:
        image = self._image_of(page)
        size = image.size if image else (0, 0)
        question = Question(
            Region((0, 0, *size), size),
            image,
            _MARKER_START.sub("< ", prompt),  # A document's text must not pass for the model's own markers.
            self._asker.recipe.options if image else {},
            max_tokens=max_tokens,
            schema=schema,
            about_fields=True,
        )
        return self._asker.ask(question)

    def _image_of(self, number: int) -> Image.Image | None:
        if self._upright and number not in self._shown:
            page = self._upright(number)
            size = within_limit(page.image.size)
            if self._asker.recipe.has_layout:
                size = scaled(size, min(_PAGE_MODEL_SIDE / max(size), 1))
            self._shown = {number: page.cut(page.box, size)}
        return self._shown.get(number)


def _short_lines(text: str) -> Iterator[str]:
    for line in text.splitlines():
        yield from textwrap.wrap(line, _MIN_WINDOW_BYTES, expand_tabs=False, replace_whitespace=False) or [""]


def _prompt(text: str, fields: Sequence[Field]) -> str:
    names = [f"{field.name} ({field.description})" if field.description else field.name for field in fields]
    return f"{text}\n\nExtract these fields as JSON, with null for any that is not given: {', '.join(names)}"


def _object_in(answer: Answer) -> dict[str, Any]:
    """Reads a reply. One that is cut off loses its last member, which may be half a number."""
    text = answer.text[max(answer.text.find("{"), 0) :]
    text = text[: max(text.rfind(","), 0)] if answer.is_unfinished else text.rstrip("` \n")
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(text, allow_partial=True, allow_inf_nan=False)
        json.dumps(value, allow_nan=False)  # This refuses a number that is too large for a float.
        return value if isinstance(value, dict) else {}
    return {}
