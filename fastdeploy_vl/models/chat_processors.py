"""Checks conversations and pads outputs for `VLChatProcessor` and `DeepseekVLV2Processor`."""

from collections.abc import Collection, Iterable, KeysView, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from paddle import Tensor
from PIL import Image

from fastdeploy_vl.core.arrays import to_array
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, listed
from fastdeploy_vl.inputs.images import ImageSource, load_image

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
_OutputT = TypeVar("_OutputT", bound="Output")


class Output:
    """A processor's output, whose fields can also be reached with `[]` and `**`."""

    def keys(self) -> KeysView[str]:
        return vars(self).keys()

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def to(self: _OutputT, device: Any, dtype: Any = "bfloat16") -> _OutputT:
        """Moves the tensors, in place. Only the pixels take `dtype`, whose default is the authors'."""
        for name, value in vars(self).items():
            if not isinstance(value, Tensor):
                continue
            moved = value.to(device)
            self[name] = moved.astype(dtype) if value.is_floating_point() else moved
        return self


def load_pil_images(conversations: Conversation) -> list[Image.Image]:
    """Loads the RGB images that the messages name under `images`, in order."""
    check_conversation(conversations)
    return load_numbered_images(named_images(conversations))


def load_numbered_images(sources: Iterable[ImageSource]) -> list[Image.Image]:
    """Loads images, which error messages call "image 1", "image 2" and so on."""
    return [load_image(source, f"image {number}") for number, source in enumerate(sources, 1)]


def named_images(conversations: Conversation) -> list[ImageSource]:
    """Returns what the messages name under `images`, in order."""
    sources: list[ImageSource] = []
    for message in conversations:
        sources.extend(message.get("images") or [])
    return sources


def check_conversation(conversations: object, roles: Collection[str] = ()) -> None:
    """Rejects anything but a list of messages with these roles. If `roles` is empty, any role will do."""
    if not isinstance(conversations, list | tuple) or not conversations:
        raise InputError(f"conversations must be a non-empty list of messages, not {brief(conversations)}")
    for index, message in enumerate(conversations):
        where = f"conversations[{index}]"
        if not isinstance(message, Mapping):
            raise InputError(f"{where} must be a dict with a role and content, not {brief(message)}")
        role = message.get("role")
        if roles and not (isinstance(role, str) and role in roles):
            raise InputError(f"{where}: the role must be {' or '.join(roles)}, not {brief(role)}")
        content = message.get("content")
        if not isinstance(content, str):
            raise InputError(f"{where}: content must be a string, not {brief(content)}")
        images = message.get("images")
        if images is not None:
            listed(f"{where}: images", images)


def check_batch(outputs: object, kind: type[Output]) -> None:
    """Rejects anything but a non-empty list of outputs of this kind."""
    is_batch = isinstance(outputs, list | tuple) and all(isinstance(output, kind) for output in outputs)
    if not is_batch or not outputs:
        raise InputError("batchify takes a non-empty list of what process_one returns")


def pad_and_stack(
    tensors: Sequence[Tensor], pad_value: int = 0, *, left: bool = False, min_length: int = 0
) -> Array:
    """Stacks tensors, after padding the first axis of each to the length of the longest."""
    arrays = [to_array(each.astype("float32") if each.is_floating_point() else each) for each in tensors]
    length = max(min_length, *map(len, arrays))
    shape = (len(arrays), length, *arrays[0].shape[1:])
    stacked = np.full(shape, pad_value, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        start = length - len(array) if left else 0
        row[start : start + len(array)] = array
    return stacked
