"""Reads a batch's input file, and checks the form of its lines."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.protocol.body import load_object, too_large
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.server.call import Route

_IMAGE_KEYS = ("url", "image_url", "image", "images", "path")
_NOT_LOCAL = re.compile(r"\s*(data|https?):", re.IGNORECASE)
_ENCODING_MARK_BYTES = 4  # This many bytes at a file's start tell UTF-8, UTF-16 and UTF-32 apart.


def open_input(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_lines(file: io.BufferedReader, max_bytes: int) -> Iterator[bytes]:
    """Yields the lines in UTF-8, however the file was saved.

    An overlong line is cut, but stays above `max_bytes`, so that `load_entry` refuses it.
    """
    try:
        start = file.peek(_ENCODING_MARK_BYTES)[:_ENCODING_MARK_BYTES]
        encoding = json.detect_encoding(start)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        text = io.TextIOWrapper(file, encoding, errors)
        while True:
            line = text.readline(max_bytes + 1)
            if not line:
                return
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(max_bytes)
            yield line.encode(errors="surrogateescape")
    except OSError as error:
        raise InputError(f"cannot read {file.name}: {error.strerror}") from None


def load_entry(line: bytes, max_bytes: int) -> dict[str, Any]:
    """Returns the line's JSON object, which has a `custom_id`."""
    if len(line) > max_bytes:
        raise too_large(max_bytes)
    entry = load_object(line)
    custom_id = entry.get("custom_id")
    if not isinstance(custom_id, str):
        raise InputError(f"custom_id must be a string, not {brief(custom_id)}")
    return entry


def route_of(entry: Mapping[str, Any], routes: Mapping[str, Route]) -> Route:
    """Returns the route that an entry asks for, once its method, URL and body have the right form."""
    method = entry.get("method", "POST")
    if method != "POST":
        raise InputError(f"the method must be POST, not {brief(method)}")
    url = entry.get("url")
    if not isinstance(url, str) or url not in routes:
        raise ApiError(404, f"the url must be one of {', '.join(routes)}, not {brief(url)}")
    body = entry.get("body")
    if not isinstance(body, dict):
        raise InputError(f"the body must be a JSON object, not {brief(body)}")
    return routes[url]


def local_images(value: object, key: str = "") -> Iterator[str]:
    """Yields the paths and file URLs of the images anywhere in a body. `key` is the one that has `value`."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from local_images(member, name)
    elif isinstance(value, list):
        for member in value:
            yield from local_images(member, key)
    elif isinstance(value, str) and key in _IMAGE_KEYS and not _NOT_LOCAL.match(value):
        yield value
