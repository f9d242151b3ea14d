"""Tells PaddleOCR-VL's first release from the later ones, which have the same config.json."""

import contextlib
import os
import re
from enum import Enum, auto
from pathlib import Path

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.core.errors import CheckpointError

# A checkpoint's chat template is in the first of these files that has one.
_TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "tokenizer_config.json",
)
# A reply was trained to follow a space in the first release, and a line break in the later ones.
_REPLY_OPENING = re.compile(r"Assistant:(?:(?P<line_break>\\+n|\n)| )")
# This finds the version in names such as PaddleOCR-VL-1.5-0.9B, paddleocr_vl_1_6 and paddleocr-vl:v1.5.
_LATER_NAME = re.compile(r"vl[\W_]?v?1[._-][5-9](?![\db])", re.IGNORECASE)


class Release(Enum):
    FIRST = auto()
    LATER = auto()  # From 1.5 on, the model knows seals and spotting, and its detector is PP-DocLayoutV3.
    UNKNOWN = auto()


def release_of(name: str, folder: Path) -> Release:
    """Goes by the chat template if there is a folder, and else by the name.

    A name without a version proves nothing, since a server keeps its name when it gets newer weights.
    """
    for file in _TEMPLATE_FILES:
        with contextlib.suppress(CheckpointError):
            opening = _REPLY_OPENING.search(read_text(folder / file)) if os.path.isdir(folder) else None
            if opening:
                return Release.LATER if opening["line_break"] else Release.FIRST
    return Release.LATER if _LATER_NAME.search(name) else Release.UNKNOWN
