"""What one request, and all of them together, may ask of the server."""

import os
from dataclasses import dataclass

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import whole_number

MAX_JSON_DEPTH = 64
MAX_JSON_COMMAS = 1_000_000  # bounds the number of values, and so the time for which parsing holds the GIL
MAX_CHOICES = 32
MAX_PROMPTS = 1024  # of one completion request, each counted once for each choice
MAX_TOP_LOGPROBS = 20
MAX_TOKENIZED = 1 << 18  # tokens, unless the context is longer: clients count prompts that may not fit
IDLE_SECONDS = 60  # for which a client may take over its headers, stop sending, or stop reading its reply
MIN_BODY_RATE = 500  # bytes a second; a body may fall behind it by IDLE_SECONDS

# The limits that also hold under FastDeploy, whose processes get them as variables.
REQUEST_LIMITS = {
    name: f"FASTDEPLOY_VL_{name.upper()}" for name in ("max_body_bytes", "max_images", "max_image_pixels")
}


@dataclass(frozen=True)
class ServerLimits:
    """Each but `held_bytes` is a flag of `serve`."""

    max_body_bytes: int = 64 << 20
    max_images: int = 32
    max_image_pixels: int = 1 << 24  # after resizing; dots.ocr's own maximum is 11.3 million
    max_concurrency: int = 1024  # choices that are running or waiting
    held_bytes: int = 2 << 30  # for the bodies and image files of all open requests; under FastDeploy, pixels

    @property
    def max_held_bytes(self) -> int:
        return max(self.held_bytes, 2 * self.max_body_bytes)

    def check_image_count(self, count: int) -> None:
        if count > self.max_images:
            raise InputError(f"there are {count} images, and the limit is {self.max_images} (--max-images)")

    @classmethod
    def from_environment(cls) -> "ServerLimits":
        given = {
            name: whole_number(variable, int(text) if text.isdecimal() else text, 1)
            for name, variable in REQUEST_LIMITS.items()
            if (text := os.environ.get(variable))
        }
        return cls(**given)
