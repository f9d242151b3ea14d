"""The arguments, images and conversations that the commands share."""

from typing import Any

import numpy as np
from PIL import Image

Messages = list[Any]


def positive(text: str) -> int:
    value = int(text)
    if value < 1:
        raise ValueError(text)
    return value


def noise_image(width: int, height: int, seed: int = 0) -> Image.Image:
    """Returns grey noise. Each seed gives other pixels, so that no cache helps."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width), dtype=np.uint8)
    return Image.fromarray(pixels)


def ask_about(image: Image.Image | str, question: str) -> Messages:
    """Returns a user's message about an image, which may also be a path or a data URL."""
    parts = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]
