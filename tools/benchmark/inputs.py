"""The arguments, images and conversations that the commands share."""

from typing import Any

import numpy as np
from PIL import Image

Messages = list[Any]


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError(text)
    return value


def noise_image(width: int, height: int, seed: int = 0) -> Image.Image:
    """Each seed gives other pixels, so that no cache helps."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width), dtype=np.uint8))


def ask_about(image: Image.Image | str, question: str) -> Messages:
    """The image may also be a path or a data URL."""
    parts = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]
