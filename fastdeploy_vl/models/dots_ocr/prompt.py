"""Provides dots.ocr's layout prompt. It belongs to the model, so it is downloaded like the weights."""

import ast
import contextlib
import hashlib

from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.core.files import write_atomically
from fastdeploy_vl.inputs.fetch import fetch

URL = (
    "https://raw.githubusercontent.com/rednote-hilab/dots.ocr/"
    "36d7248878f181c6257dc1cbd799ae940970444f/dots_ocr/utils/prompts.py"
)
SHA256 = "33c5437260e393b7dc04c9f19a6fc19b7cfa00d7c05ff8c6e66b5be28de29ec6"
_KEY = "prompt_layout_all_en"
_MAX_DOWNLOAD_BYTES = 1 << 20
_ADVICE = "save that file and pass it as --prompt-file, or give the text as --prompt"


def layout_prompt() -> str:
    """Returns the layout prompt from the authors' file, which is downloaded unless it is in the cache."""
    cached = host.cache_folder() / "prompts" / f"dots.ocr-{SHA256[:16]}.txt"
    data = b""
    with contextlib.suppress(OSError):
        data = cached.read_bytes()
    if not _is_authentic(data):
        data = _download()
        with contextlib.suppress(OSError):  # A read-only cache only costs another download.
            write_atomically(cached, data)
    prompt = prompt_in(data.decode())
    if prompt is None:
        raise CheckpointError(f"{URL} has no {_KEY}")
    return prompt


def _download() -> bytes:
    try:
        data = fetch(URL, download_bytes=_MAX_DOWNLOAD_BYTES)
    except InputError as error:
        raise CheckpointError(f"dots.ocr's prompt at {URL} {error}; {_ADVICE}") from None
    if not _is_authentic(data):
        raise CheckpointError(f"dots.ocr's prompt at {URL} came with the wrong SHA-256; {_ADVICE}")
    return data


def _is_authentic(data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == SHA256


def prompt_in(source: str) -> str | None:
    """Returns the layout prompt, if `source` is the authors' Python file. It is parsed, and never run."""
    if _KEY not in source:
        return None
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    for node in ast.walk(tree):
        if not isinstance(node, ast.Dict):
            continue
        for pair in zip(node.keys, node.values, strict=True):
            match pair:
                case ast.Constant(value=key), ast.Constant(value=str(prompt)) if key == _KEY:
                    return prompt
    return None
