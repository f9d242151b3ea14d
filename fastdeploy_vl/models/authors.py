"""What the stand-ins for DeepSeek's two processors share: conversations, outputs and padding."""

from collections.abc import Collection, KeysView, Mapping, Sequence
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
    """Fields can also be reached with `[]` and `**`."""

    def keys(self) -> KeysView[str]:
        return vars(self).keys()

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def to(self: _OutputT, device: Any, dtype: Any = "bfloat16") -> _OutputT:
        """Moves the tensors, in place. Only the pixels take `dtype`, whose default is the authors'."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                self[name] = value.to(device).astype(dtype) if value.is_floating_point() else value.to(device)
        return self


def load_pil_images(conversations: Conversation) -> list[Image.Image]:
    """The RGB images that the messages name under `images`, in order."""
    check_conversation(conversations)
    return [
        load_image(source, f"image {number}") for number, source in enumerate(named_images(conversations), 1)
    ]


def named_images(conversations: Conversation) -> list[ImageSource]:
    return [source for message in conversations for source in message.get("images") or []]


def check_conversation(conversations: object, roles: Collection[str] = ()) -> None:
    """Without `roles`, any will do."""
    if not isinstance(conversations, list | tuple) or not conversations:
        raise InputError(f"conversations must be a non-empty list of messages, not {brief(conversations)}")
    for index, message in enumerate(conversations):
        where = f"conversations[{index}]"
        if not isinstance(message, Mapping):
            raise InputError(f"{where} must be a dict with a role and content, not {brief(message)}")
        if roles and not (isinstance(role := message.get("role"), str) and role in roles):
            raise InputError(f"{where}: the role must be {' or '.join(roles)}, not {brief(role)}")
        if not isinstance(content := message.get("content"), str):
            raise InputError(f"{where}: content must be a string, not {brief(content)}")
        if (images := message.get("images")) is not None:
            listed(f"{where}: images", images)


def check_batch(outputs: object, kind: type[Output]) -> None:
    if not (
        isinstance(outputs, list | tuple) and outputs and all(isinstance(each, kind) for each in outputs)
    ):
        raise InputError("batchify takes a non-empty list of what process_one returns")


def padded(tensors: Sequence[Tensor], value: int = 0, *, left: bool = False, least: int = 0) -> Array:
    """Stacks them, with their first axes filled up to the longest."""
    arrays = [to_array(each.astype("float32") if each.is_floating_point() else each) for each in tensors]
    length = max(least, *map(len, arrays))
    stacked = np.full((len(arrays), length, *arrays[0].shape[1:]), value, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[slice(length - len(array), None) if left else slice(len(array))] = array
    return stacked
