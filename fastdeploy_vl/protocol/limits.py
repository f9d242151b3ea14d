"""Limits what one request, and all of them together, may ask of the server."""

import os
from dataclasses import dataclass

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import whole_number

MAX_JSON_DEPTH = 64
MAX_JSON_COMMAS = 1_000_000  # This bounds the number of values, and so how long parsing holds the GIL.
MAX_CHOICES = 32
MAX_PROMPTS = 1024  # In one completion request, each prompt counts once for each choice.
MAX_TOP_LOGPROBS = 20
# The tokenizer's routes take this many tokens, or the context if that is longer. Clients count prompts that
# may not fit.
MAX_TOKENIZED = 1 << 18
IDLE_SECONDS = 60  # A client may take so long over its headers, stop sending, or stop reading its reply.
MIN_BODY_RATE = 500  # This is in bytes a second. A body may fall behind it by IDLE_SECONDS.

# These limits also hold under FastDeploy, whose processes get them as environment variables.
REQUEST_LIMITS = {
    "max_body_bytes": "FASTDEPLOY_VL_MAX_BODY_BYTES",
    "max_images": "FASTDEPLOY_VL_MAX_IMAGES",
    "max_image_pixels": "FASTDEPLOY_VL_MAX_IMAGE_PIXELS",
}


@dataclass(frozen=True)
class ServerLimits:
    """The limits of one server. Each but `held_bytes` is a flag of `serve`."""

    max_body_bytes: int = 64 << 20
    max_images: int = 32
    max_image_pixels: int = 1 << 24  # They count after resizing. dots.ocr's own maximum is 11.3 million.
    max_concurrency: int = 1024  # This counts the choices that are running or waiting.
    # This bounds the bodies and image files of all open requests. Under FastDeploy it bounds their pixels.
    held_bytes: int = 2 << 30

    @property
    def max_held_bytes(self) -> int:
        return max(self.held_bytes, 2 * self.max_body_bytes)

    def check_image_count(self, count: int) -> None:
        if count > self.max_images:
            raise InputError(f"there are {count} images, and the limit is {self.max_images} (--max-images)")

    @classmethod
    def from_environment(cls) -> "ServerLimits":
        given = {}
        for name, variable in REQUEST_LIMITS.items():
            text = os.environ.get(variable)
            if text:
                value = int(text) if text.isdecimal() else text
                given[name] = whole_number(variable, value, 1)
        return cls(**given)
