"""Conversations in OpenAI's chat format, checked and reduced to text and image places."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeAlias

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, listed
from fastdeploy_vl.inputs.embedding import Base64Embedding, are_features

Messages: TypeAlias = Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Ending(Enum):
    """What follows a conversation's last message."""

    REPLY = "the opening of the assistant's turn"
    CLOSED = "only its own end"
    CONTINUED = "nothing: the reply goes on from its text"


class ImagePlace(Enum):
    ATTACHED = "an image part"
    TYPED = "the family's marker in a text"


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[str | ImagePlace, ...]

    def text(self, marker: str, after_attached: str = "") -> str:
        """The parts joined, with `marker` for each image."""
        written = {ImagePlace.TYPED: marker, ImagePlace.ATTACHED: marker + after_attached}
        return "".join(part if isinstance(part, str) else written[part] for part in self.parts)


def parse_messages(messages: Messages, marker: str) -> tuple[list[Turn], list[Any]]:
    """The turns, with one place per image, and the images in order.

    Where `marker` is typed once for each attached image, it says where that image goes.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            f"messages must be a non-empty list of {{'role': ..., 'content': ...}}, not {brief(messages)}"
        )
    images: list[Any] = []
    turns = [
        _parse_turn(message, f"messages[{index}]", marker, images) for index, message in enumerate(messages)
    ]
    typed = [turn.parts.count(ImagePlace.TYPED) for turn in turns]
    if sum(typed) == len(images):
        return [_without_attached(turn) for turn in turns], images
    for index, (turn, count) in enumerate(zip(turns, typed, strict=True)):
        if count not in (0, attached := turn.parts.count(ImagePlace.ATTACHED)):
            raise InputError(f"messages[{index}] has {count} {marker} placeholder(s) but {attached} image(s)")
    turns = [_without_attached(turn) if ImagePlace.TYPED in turn.parts else turn for turn in turns]
    return turns, images


def refuse_late_system(turns: Sequence[Turn]) -> None:
    """For chat formats that have a place for a system message only at their start."""
    for index, turn in enumerate(turns):
        if index and turn.role == "system":
            raise InputError(f"messages[{index}]: this model takes a system message only at the start")


def _without_attached(turn: Turn) -> Turn:
    return replace(turn, parts=tuple(part for part in turn.parts if part is not ImagePlace.ATTACHED))


def _parse_turn(message: object, where: str, marker: str, images: list[Any]) -> Turn:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} must be a dict with a role and content, not {brief(message)}")
    role, content = message.get("role"), message.get("content")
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
    for index, part in enumerate(content):
        kind, value = _parse_part(part, f"{where}.content[{index}]")
        if role != "user" and (kind != "text" or marker in value):
            raise InputError(f"{where}: only user messages can hold images or the {marker} placeholder")
        if kind == "text":
            for piece in value.split(marker):
                parts += [piece, ImagePlace.TYPED] if piece else [ImagePlace.TYPED]
            parts.pop()
        else:
            parts.append(ImagePlace.ATTACHED)
            images.append(value)
    return Turn(_ROLES[role], tuple(parts))


def _parse_part(part: object, where: str) -> tuple[str, Any]:
    if not isinstance(part, Mapping):
        raise InputError(f"{where} must be a dict with a type, not {brief(part)}")
    kind = part.get("type")
    if kind == "text":
        if not isinstance(text := part.get("text"), str):
            raise InputError(
                f"{where} has no 'text'"
                if text is None
                else f"{where}: text must be a string, not {brief(text)}"
            )
        return kind, text
    if not is_image_part(part):
        raise InputError(
            f"{where}: the type must be text, image_url, image or image_embeds, not {brief(kind)}"
        )
    if (value := image_in(part)) is None:
        raise InputError(f"{where} has no '{'url' if kind == 'image_url' else kind}'")
    if kind == "image_embeds" and not are_features(value):
        raise InputError(
            f"{where}: image_embeds must come from encode_images or /v1/image_embeddings, "
            f"not be {brief(value)}"
        )
    return "image", value


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in (
        "image",
        "image_url",
        "image_pil",
        "image_embeds",
    )


def image_in(part: Mapping[str, Any]) -> Any:
    """What an image part holds, however OpenAI, vLLM or transformers spell it. None if it is empty."""
    kind = part["type"]
    value = part.get(kind)
    if kind == "image_embeds":
        return Base64Embedding(value) if isinstance(value, str) else value
    if kind == "image_url":
        return value.get("url") if isinstance(value, Mapping) else value
    if isinstance(text := part.get("base64"), str) and value is None:
        return text if text.startswith("data:") else f"data:image/png;base64,{text}"
    return next((own for own in (value, part.get("url"), part.get("path")) if own is not None), None)


def with_images(messages: Messages, images: Sequence[Any]) -> Messages:
    """Fills the empty image parts in order, as transformers' processors do."""
    left = list(images)[::-1]

    def filled(part: Any) -> Any:
        empty = is_image_part(part) and image_in(part) is None
        return {"type": "image", "image": left.pop()} if empty and left else part

    result = [
        {**message, "content": list(map(filled, message["content"]))}
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        else message
        for message in listed("messages", messages)
    ]
    if left:
        raise InputError(
            f"there are {len(images)} images but {len(images) - len(left)} parts {{'type': 'image'}} for them"
        )
    return result
