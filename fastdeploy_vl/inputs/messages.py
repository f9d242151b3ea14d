"""Checks conversations in OpenAI's chat format, and reduces them to text and the places of images."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeAlias

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, listed
from fastdeploy_vl.inputs.embedding import Base64Embedding, are_features

Messages: TypeAlias = Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_IMAGE_PART_TYPES = ("image", "image_url", "image_pil", "image_embeds")


class Ending(Enum):
    """Says what follows a conversation's last message."""

    REPLY = "the opening of the assistant's turn"
    CLOSED = "only its own end"
    CONTINUED = "nothing: the reply goes on from its text"


class ImagePlace(Enum):
    """Says how a message shows where an image goes."""

    ATTACHED = "an image part"
    TYPED = "the family's marker in a text"


@dataclass(frozen=True)
class Turn:
    """A message that has been checked."""

    role: str
    parts: tuple[str | ImagePlace, ...]

    def text(self, marker: str, after_attached: str = "") -> str:
        """Joins the parts, with `marker` for each image."""
        written = {ImagePlace.TYPED: marker, ImagePlace.ATTACHED: marker + after_attached}
        return "".join(part if isinstance(part, str) else written[part] for part in self.parts)


def parse_messages(messages: Messages, marker: str) -> tuple[list[Turn], list[Any]]:
    """Returns the turns, which have one place for each image, and the images in order.

    Where `marker` is typed once for each attached image, it says where that image goes.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            f"messages must be a non-empty list of {{'role': ..., 'content': ...}}, not {brief(messages)}"
        )
    turns = []
    images = []
    for index, message in enumerate(messages):
        turn, turn_images = _parse_turn(message, f"messages[{index}]", marker)
        turns.append(turn)
        images.extend(turn_images)

    typed_in_all = sum(turn.parts.count(ImagePlace.TYPED) for turn in turns)
    if typed_in_all == len(images):
        return [_without_attached(turn) for turn in turns], images

    # Otherwise each message types a marker for all of its own images, or for none.
    for index, turn in enumerate(turns):
        typed = turn.parts.count(ImagePlace.TYPED)
        if typed == 0:
            continue
        attached = turn.parts.count(ImagePlace.ATTACHED)
        if typed != attached:
            raise InputError(f"messages[{index}] has {typed} {marker} placeholder(s) but {attached} image(s)")
        turns[index] = _without_attached(turn)
    return turns, images


def refuse_late_system(turns: Sequence[Turn]) -> None:
    """Rejects a system message after the first turn, for chat formats that have no place for one."""
    for index, turn in enumerate(turns):
        if index > 0 and turn.role == "system":
            raise InputError(f"messages[{index}]: this model takes a system message only at the start")


def _without_attached(turn: Turn) -> Turn:
    return replace(turn, parts=tuple(part for part in turn.parts if part is not ImagePlace.ATTACHED))


def _parse_turn(message: object, where: str, marker: str) -> tuple[Turn, list[Any]]:
    """Returns a message's turn and its images. `where` names the message in errors."""
    if not isinstance(message, Mapping):
        raise InputError(f"{where} must be a dict with a role and content, not {brief(message)}")
    role = message.get("role")
    content = message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{where}: the role must be system, user or assistant, not {brief(role)}")
    for key in ("images", "tool_calls"):
        if message.get(key):
            raise InputError(f"{where}: '{key}' is unsupported; put text and image parts in 'content'")
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple) or not content:
        raise InputError(
            f"{where}: content must be a string or a non-empty list of parts, not {brief(content)}"
        )

    parts: list[str | ImagePlace] = []
    images = []
    for index, part in enumerate(content):
        kind, value = _parse_part(part, f"{where}.content[{index}]")
        if role != "user" and (kind != "text" or marker in value):
            raise InputError(f"{where}: only user messages can hold images or the {marker} placeholder")
        if kind == "text":
            parts.extend(_split_at_markers(value, marker))
        else:
            parts.append(ImagePlace.ATTACHED)
            images.append(value)
    return Turn(_ROLES[role], tuple(parts)), images


def _split_at_markers(text: str, marker: str) -> list[str | ImagePlace]:
    parts: list[str | ImagePlace] = []
    for index, piece in enumerate(text.split(marker)):
        if index > 0:
            parts.append(ImagePlace.TYPED)
        if piece:
            parts.append(piece)
    return parts


def _parse_part(part: object, where: str) -> tuple[str, Any]:
    """Returns "text" and the text, or "image" and what the part holds."""
    if not isinstance(part, Mapping):
        raise InputError(f"{where} must be a dict with a type, not {brief(part)}")
    kind = part.get("type")
    if kind == "text":
        text = part.get("text")
        if text is None:
            raise InputError(f"{where} has no 'text'")
        if not isinstance(text, str):
            raise InputError(f"{where}: text must be a string, not {brief(text)}")
        return kind, text
    if not is_image_part(part):
        raise InputError(
            f"{where}: the type must be text, image_url, image or image_embeds, not {brief(kind)}"
        )
    value = image_in(part)
    if value is None:
        missing_key = "url" if kind == "image_url" else kind
        raise InputError(f"{where} has no '{missing_key}'")
    if kind == "image_embeds" and not are_features(value):
        raise InputError(
            f"{where}: image_embeds must come from encode_images or /v1/image_embeddings, "
            f"not be {brief(value)}"
        )
    return "image", value


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PART_TYPES


def image_in(part: Mapping[str, Any]) -> Any:
    """Returns what an image part holds, however OpenAI, vLLM or transformers spell it, or else None."""
    kind = part["type"]
    value = part.get(kind)
    if kind == "image_embeds":
        return Base64Embedding(value) if isinstance(value, str) else value
    if kind == "image_url":
        return value.get("url") if isinstance(value, Mapping) else value
    if value is not None:
        return value
    encoded = part.get("base64")
    if isinstance(encoded, str):
        return encoded if encoded.startswith("data:") else f"data:image/png;base64,{encoded}"
    if part.get("url") is not None:
        return part["url"]
    return part.get("path")


def with_images(messages: Messages, images: Sequence[Any]) -> Messages:
    """Fills the empty image parts in order, as transformers' processors do."""
    unused = deque(images)

    def fill(part: Any) -> Any:
        is_empty = is_image_part(part) and image_in(part) is None
        if is_empty and unused:
            return {"type": "image", "image": unused.popleft()}
        return part

    filled_messages = []
    for message in listed("messages", messages):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            content = [fill(part) for part in message["content"]]
            message = {**message, "content": content}
        filled_messages.append(message)
    if unused:
        num_parts = len(images) - len(unused)
        raise InputError(f"there are {len(images)} images but {num_parts} parts {{'type': 'image'}} for them")
    return filled_messages
