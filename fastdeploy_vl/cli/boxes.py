"""Checks and writes the picture of `chat --draw`."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from fastdeploy_vl.cli.terminal import print_note
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.export.drawing import draw_boxes
from fastdeploy_vl.models.deepseek_vl2.grounding import find_boxes

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_QUALITY = 92  # This applies to JPEG and WebP, on Pillow's scale up to 100.


def check_drawing(path: Path, inputs: Sequence[str]) -> None:
    """Rejects a path that cannot take the picture. This runs before the model loads, and writes nothing."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--draw {path}: the name must end in one of {', '.join(_FORMATS)}")
    if not os.path.isdir(path.parent):
        raise InputError(f"--draw {path}: there is no folder {path.parent}")
    if os.path.isdir(path):
        raise InputError(f"--draw {path}: it is a folder")
    exists = os.path.exists(path)
    if not os.access(path if exists else path.parent, os.W_OK):
        raise InputError(f"--draw {path}: it cannot be written")
    if exists and any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise InputError(f"--draw {path}: it would overwrite an input image")


def save_drawing(path: Path, image: Image.Image, reply: str) -> None:
    """Saves the image with the reply's boxes on it.

    The image is saved even if there are no boxes, so that an older picture cannot pass for this reply's.
    """
    found = find_boxes(reply, image.size)
    for problem in found.problems:
        print_note(f"warning: {problem}")
    encoded = io.BytesIO()
    try:
        picture = draw_boxes(image, found.boxes)
        picture.save(encoded, _FORMATS[path.suffix.lower()], quality=_QUALITY)
        path.write_bytes(encoded.getvalue())
    except (OSError, ValueError) as error:
        raise InputError(f"--draw {path}: {error}") from None
    count = "1 box" if len(found.boxes) == 1 else f"{len(found.boxes)} boxes"
    print_note(f"(drew {count} in {path})")
