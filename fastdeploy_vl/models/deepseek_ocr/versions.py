"""Tells DeepSeek-OCR from DeepSeek-OCR-2, which share a recipe."""

import contextlib
import os
import re
from pathlib import Path

from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core.errors import CheckpointError

VERSIONS = {"DeepseekOCR": 1, "DeepseekOCR2": 2}  # The keys are values of `Checkpoint.model_type`.

_AUTHORS_MODEL_TYPE = "deepseek_vl_v2"
# This finds names such as DeepSeek-OCR-2, deepseek_ocr2 and deepseek-ocr:3b.
_NAME = re.compile(r"deepseek[\W_]?ocr(?P<second>[\W_]?v?2(?![\db]))?", re.IGNORECASE)


def version_of(name: str, folder: Path) -> int | None:
    """Goes by the config if there is a folder, and else by the name. Gives None if neither tells."""
    if os.path.isdir(folder):
        with contextlib.suppress(CheckpointError):
            checkpoint = open_checkpoint(folder, (_AUTHORS_MODEL_TYPE, *VERSIONS), weights=False)
            return VERSIONS.get(checkpoint.model_type)
    named = _NAME.search(name)
    if named is None:
        return None
    return 2 if named["second"] else 1
